import json

import pytest

from tests.helpers import tables
from tests.helpers.images import AITER_AT, make_layout
from tests.helpers.repos import Repo
from tests.helpers.toy import MODEL, PATCHED_MODEL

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
optional-dependencies = { srt_hip = [] }
[tool.setuptools]
packages = ["sglang"]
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
    toy.aiter.commit({"setup.py": AITER_SETUP, "requirements.txt": ""})
    submodule.commit({"ck.h": "later than the pin"})
    toy.recipe["sglang"]["commit"], toy.recipe["aiter"]["commit"] = toy.sglang.head, toy.aiter.head
    toy.set(source_build={"base": toy.base}, env={"AWKWARD": AWKWARD})
    return toy


@pytest.fixture
def runnable_base(tmp_path, python_rootfs):
    env = ["PATH=/usr/bin:/bin", "PIP_NO_INDEX=1", "PIP_NO_BUILD_ISOLATION=0"]  # pip reads this 0 as "no isolation"
    return make_layout(tmp_path / "rocm", [python_rootfs], settings={"Env": env})


def test_the_dockerfile_runs_under_buildah(source_toy, runnable_base, buildah, registry):
    source_toy.set(source_build={"base": registry.upload(runnable_base, "rocm/pytorch:1")})
    options = ["--method", "source", "--out", "out", "--push", f"{registry.host}/team/source:1", "--json"]
    result = source_toy.run("build", *options)
    assert "using buildah" in result.err and "STEP" in result.err
    assert registry.inspect("team/source:1")["Labels"]["dayzero.method"] == "source"
    assert json.loads(source_toy.lock.read_text())["images"]["source_base"]["digest"] == result.json["base"]["digest"]
    run = buildah.container("oci:out")
    assert run("cat", "/compiled", "/prebuilt") == "gfx950 patched\ngfx950 composable"
    assert run("python3", "-Ic", "import sglang.srt.model as model; print(model.line_10)") == "patched"
    assert run("sh", "-c", 'printf %s "$AWKWARD"') == AWKWARD
    assert tables.KERNEL1 in run("cat", f"/{AITER_AT}/configs/model_configs/dayzero_tuned_fmoe.csv")
    assert "toy/model" in run("/dayzero/serve", "fast")


def test_the_docker_sdk_sends_the_patched_trees_and_streams_the_log(source_toy, engine):
    result = source_toy.run("build", "--method", "source", "--push", "127.0.0.1:1/team/image:1", "--json")
    assert {stage["name"]: stage["status"] for stage in result.json["stages"]}["tag"] == "not-run"
    (build,) = engine.builds
    assert build["files"][f"sglang/{MODEL}"].decode() == PATCHED_MODEL
    assert build["files"]["aiter/3rdparty/ck/ck.h"] == b"composable"
    assert build["arguments"]["GPU_ARCH"] == "gfx950"
    assert build["arguments"]["BASE"] in engine.images
    assert "Step 1/9 : compiling" in result.err
    assert engine.pushes == [result.json["pushed"]] == ["127.0.0.1:1/team/image:1"]


def test_a_failure_inside_the_engines_stream_fails_the_build(source_toy, engine):
    engine.build_error = "hipcc returned a non-zero code: 1"
    assert engine.build_error in source_toy.run("build", "--method", "source", code=1).err


def test_without_an_engine_the_source_method_is_unavailable(source_toy):
    source_toy.run("build", "--method", "source", "--engine", "docker", code=3)


@pytest.mark.engine
def test_a_real_engine_builds_from_source(source_toy, runnable_base, real_engine):
    name = source_toy.run("build", "--method", "source", "--base", runnable_base, "--json").json["loaded"]
    assert real_engine.containers.run(name, ["cat", "/compiled"], remove=True) == b"gfx950 patched\n"
