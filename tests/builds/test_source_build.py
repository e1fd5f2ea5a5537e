import hashlib
import json
import re
import signal
import subprocess
import sys

import pytest

from builder.image.layer_files import ContentItem, FileSwap
from builder.image.source_context import ExtraContents, write_context
from builder.image.survey import SurveyQuery, assumed_survey
from builder.recipe.constraints import Constraints
from builder.recipe.sources.tree import FileState
from tests.helpers import tables
from tests.helpers.cli import COMMAND
from tests.helpers.images import AITER_AT
from tests.helpers.python_base import SITE, installed, write_wheel
from tests.helpers.registry import PASSWORD, USER, real_registry
from tests.helpers.repos import Repo, write_files
from tests.helpers.rocm_base import rocm_like_base
from tests.helpers.scripted_image import runnable_layout
from tests.helpers.tools import eventually

# Upstream's build entry points, doing in miniature what the real ones do with a compiler.
KERNEL_SETUP = """import os, sys
assert sys.argv[1:] == ["install"] and "rocm" in open("pyproject.toml").read()
open("/compiled", "w").write(os.environ["AMDGPU_TARGET"] + " " + open("csrc/moe.cu").read())
"""
AITER_SETUP = """import os, sys
from setuptools import setup
if "build_ext" in sys.argv and os.environ.get("PREBUILD_KERNELS"):
    open("/prebuilt", "w").write(os.environ["GPU_ARCHS"] + " " + open("3rdparty/ck/ck.h").read())
setup(name="amd-aiter", version="1", packages=["aiter"])
"""
SGLANG_PROJECT = """[project]
name = "sglang"
version = "1"
optional-dependencies = { srt_hip = ["needed"] }
[tool.setuptools]
packages = ["sglang"]
"""
# As the pinned aiter is imported: it refuses an old Triton, and asks it for the GPU.
AITER_INIT = """import triton
if triton.__version__ < "3.6":
    raise RuntimeError("aiter gluon kernels require triton>=3.6.0")
arch = triton.runtime.driver.active.get_current_target().arch
"""
# As fast_hadamard_transform's wheel command fails on ROCm.
HADAMARD_SETUP = """import os, setuptools
assert os.environ.get("FAST_HADAMARD_TRANSFORM_FORCE_BUILD") == "TRUE", "torch.version.cuda is None"
setuptools.setup(name="fast_hadamard_transform", version="1")
"""
AWKWARD = 'a "quoted" $HOME \\ value'


@pytest.fixture
def source_toy(toy):
    files = {
        "sgl-kernel/setup_rocm.py": KERNEL_SETUP,
        "sgl-kernel/pyproject_rocm.toml": "# rocm\n",
        "sgl-kernel/csrc/moe.cu": "stock\n",
    }
    toy.sglang.commit({**files, "python/pyproject_other.toml": SGLANG_PROJECT})
    toy.sglang.patch(toy.patches / "0002-kernel.patch", {"sgl-kernel/csrc/moe.cu": "patched\n"})
    submodule = Repo(toy.folder / "ck", {"ck.h": "composable"})
    toy.aiter.git("submodule", "add", "../ck", "3rdparty/ck")
    toy.aiter.commit({"setup.py": AITER_SETUP, "requirements.txt": "", "aiter/__init__.py": AITER_INIT})
    submodule.commit({"ck.h": "later than the pin"})
    toy.recipe["sglang"]["commit"], toy.recipe["aiter"]["commit"] = toy.sglang.head, toy.aiter.head
    toy.set(source_build={"base": toy.base}, env={"AWKWARD": AWKWARD})
    return toy


def own_dockerfile(toy, *steps):
    write_files(toy.root, {"dockerfiles/source.Dockerfile": "\n".join(["ARG BASE", "FROM ${BASE}", *steps])})


def stage(result, name):
    return next(stage for stage in result.json["stages"] if stage["name"] == name)


@pytest.mark.long
@pytest.mark.upstream
def test_the_dockerfile_runs_under_buildah(source_toy, python_rootfs, buildah, registry):
    base = rocm_like_base(source_toy.folder / "rocm", python_rootfs, {})
    source_toy.set(source_build={"base": registry.upload(base, "rocm/pytorch:1")})
    write_files(source_toy.root, {"chat.jinja": "template"})
    source_toy.set(python={"packages": ["needed==1"]}, files=[{"from": "chat.jinja", "to": "/templates/"}])
    options = ["--method", "source", "--out", "out", "--push", f"{registry.host}/team/source:1", "--json"]
    result = source_toy.run("build", *options)
    assert "using buildah" in result.err and "STEP" in result.err
    assert stage(result, "packages")["summary"] == "not pinned: there is no toy.constraints.txt"
    assert registry.inspect("team/source:1")["Labels"]["dayzero.method"] == "source"
    assert json.loads(source_toy.lock.read_text())["images"]["source_base"]["digest"] == result.json["base"]["digest"]
    run = buildah.container("oci:out")
    assert run("cat", "/compiled", "/prebuilt") == "gfx950 patched\ngfx950 composable"
    assert run("python3", "-Ic", "import sglang.srt.model as model; print(model.line_10)") == "patched"
    assert run("sh", "-c", 'printf %s "$AWKWARD"') == AWKWARD
    assert tables.KERNEL1 in run("cat", f"/{AITER_AT}/configs/model_configs/dayzero_tuned_fmoe.csv")
    assert "toy/model" in run("/dayzero/serve", "fast")
    assert "needed==1 --hash=" in run("cat", "/dayzero/constraints.txt")  # sglang's own install took 2
    assert run("cat", "/templates/chat.jinja") == "template"


def test_the_source_method_patches_a_package_only_where_it_is_what_was_patched(tmp_path):
    write_files(
        tmp_path / "site", {name.partition(SITE)[2][1:]: text for name, text in installed("words", "1.0").items()}
    )
    before = hashlib.sha256(b"version = '1.0'\n").hexdigest()
    swaps = [FileSwap("words/__init__.py", before, FileState(b"new")), FileSwap("words/more.py", None, FileState(b""))]
    (dockerfile := tmp_path / "Dockerfile").write_text("FROM scratch")
    survey = assumed_survey(SurveyQuery(tuple(swap.name for swap in swaps), {}, 256))
    item = ContentItem(swaps, trees={"words": None})
    write_context(tmp_path / "context", dockerfile, [item], survey, packages=(), env={}, labels={})
    step = [sys.executable, tmp_path / "context/steps.py", "install-extras", tmp_path / "context/extras"]
    first, again = (
        subprocess.run(step, capture_output=True, env={"PYTHONPATH": str(tmp_path / "site")}) for _ in range(2)
    )
    assert first.returncode == 0 and (tmp_path / "site/words/__init__.py").read_text() == "new"
    assert "words/more.py,," in (tmp_path / "site/words-1.0.dist-info/RECORD").read_text()
    assert b"not the file that the patches were made against" in again.stderr


@pytest.mark.upstream
@pytest.mark.long
def test_docker_builds_the_dockerfile_with_its_pins_and_refuses_a_package_that_cannot_be_imported(
    source_toy, docker, python_in_docker
):
    toy, constraints = source_toy, source_toy.manifest.with_suffix(".constraints.txt")
    extra = {"opt/hadamard/setup.py": HADAMARD_SETUP}
    base = docker.load(rocm_like_base(toy.folder / "rocm", python_in_docker, docker.labels, extra))
    toy.set(
        source_build={"base": f"docker-daemon:{base}", "packages": ["fast_hadamard_transform @ file:///opt/hadamard"]}
    )
    constraints.write_text("needed==1\n")
    result = toy.run("build", "--method", "source", "--json")
    assert "Step 1/" in result.err and "aiter imports, with Triton 3.6.0" in result.err
    name = result.json["loaded"]
    assert docker.run(name, "cat", "/compiled", "/prebuilt") == "gfx950 patched\ngfx950 composable"
    assert docker.run(name, "sh", "-c", 'printf %s "$AWKWARD $ROCM_QUICK_REDUCE_QUANTIZATION"') == f"{AWKWARD} INT8"
    assert docker.run(name, "python3", "-m", "pip", "check") == "No broken requirements found.\n"
    listed = docker.run(name, "cat", "/dayzero/constraints.txt")
    assert f"# sglang: {toy.sglang.head}\n" in listed
    assert {"amdsmi==26", "torch==2.9.1+rocm"} <= set(listed.splitlines())
    assert len(re.findall(r"^(needed==1|z3-solver==4.15.4.0|triton==3.6.0) --hash=sha256:\w{64}$", listed, re.M)) == 3

    toy.sglang.patch(toy.patches / "0003-break.patch", {"python/sglang/__init__.py": "import not_on_rocm\n"})
    failed = toy.run("build", "--method", "source", code=1).err
    assert "No module named 'not_on_rocm'" in failed and "\n\n ---> Running" not in failed


@pytest.mark.parametrize("pinned_by", ["constraints", "lock"])
def test_a_download_with_another_hash_than_the_pinned_one_stops_the_build(tmp_path, pinned_by):
    wheel = write_wheel(tmp_path / "index", "Some_Words", "1.0")
    (dockerfile := tmp_path / "Dockerfile").write_text("FROM scratch")
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheel.parent), "PIP_DRY_RUN": "1"}

    def install(sha256):
        pins, folder = {"some-words==1.0": sha256}, tmp_path / sha256
        constraints = Constraints(hashes={pin: [sha256] for pin in pins if pinned_by == "constraints"})
        extras, survey = (
            ExtraContents(["some.words"], hashes=pins if pinned_by == "lock" else {}),
            assumed_survey(SurveyQuery((), {}, 1)),
        )
        write_context(
            folder, dockerfile, [], survey, packages=(), env={}, labels={}, constraints=constraints, extras=extras
        )
        step = [sys.executable, folder / "steps.py", "install-extras", folder / "extras"]
        return subprocess.run(step, capture_output=True, text=True, env=env)

    assert install(hashlib.sha256(wheel.read_bytes()).hexdigest()).returncode == 0
    refused = install("0" * 64)
    assert refused.returncode == 1 and "which is not the pinned one" in refused.stderr


def test_the_engine_pulls_and_pushes_with_the_login_that_dayzero_has(source_toy, docker, tmp_path, monkeypatch):
    own_dockerfile(source_toy, "COPY sglang /sglang")
    with real_registry(tmp_path / "registry", "basic") as registry:
        for name, value in {"": registry.host, "_USER": USER, "_PASSWORD": PASSWORD}.items():
            monkeypatch.setenv(f"DAYZERO_REGISTRY{name}", value)
        source_toy.set(source_build={"base": registry.upload(source_toy.base, "base:1")})
        result = source_toy.run("build", "--method", "source", "--push", f"{registry.host}/team/image:1", "--json")
        assert registry.inspect("team/image:1")["Digest"] == result.json["digest"]
        assert PASSWORD not in result.out + result.err
    assert "does not read the constraints" in stage(result, "packages")["summary"]
    refused = source_toy.run("build", "--method", "source", "--push", f"{registry.host}/team/image:2", code=3).err
    assert "cannot tell whether" in refused and "could not push" in refused


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_build_leaves_no_container(source_toy, docker, python_in_docker, how):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    own_dockerfile(source_toy, "RUN sleep 600")
    source_toy.set(
        source_build={"base": runnable_layout(source_toy.folder / "os", python_in_docker, [], docker.labels)}
    )
    running = subprocess.Popen([*COMMAND, "build", "--method", "source", "--workspace", source_toy.root])
    eventually(lambda: any(container["State"] == "running" for container in docker.containers()))
    running.send_signal(how)
    running.wait()
    eventually(lambda: not docker.containers())


def test_without_an_engine_the_source_method_is_unavailable(source_toy):
    source_toy.run("build", "--method", "source", "--engine", "docker", code=3)
