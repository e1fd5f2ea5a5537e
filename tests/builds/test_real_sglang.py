"""The shipped recipe on real sglang 0.5.14, checked by tools that we did not write."""

import json
import os
import shutil
import sys

import pytest

from tests.helpers import tables
from tests.helpers.cli import dayzero, dayzero_process
from tests.helpers.images import SGLANG_AT, Built, make_layout
from tests.helpers.real_base import JIT_BUILD, KERNEL, SETTINGS, sglang_layer
from tests.helpers.releases import WHEELS, sglang_tree
from tests.helpers.repos import Repo, write_files
from tests.helpers.tools import PROJECT, amd_data, sh, skopeo

pytestmark = pytest.mark.upstream

OWN_TABLE = """extends = "glm-5.2-mi355x"
[moe]
tables = [{ file = "own.csv" }]
require = { single-stream = [], throughput = [16] }
"""
# Imports the draft model through Python's own machinery, so a stale .pyc would win; all that it imports is empty.
IMPORT_DRAFT_MODEL = """
import glob, importlib.abc, importlib.machinery, importlib.util, json, os, sys
package = os.path.dirname(importlib.util.find_spec("sglang").origin)
class Anything(type):
    def __getattr__(cls, name): return cls
    def __call__(cls, *args, **kwargs): return args[0] if args and callable(args[0]) else cls
class Empty(importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name == "sglang.srt.models.deepseek_nextn":
            return importlib.machinery.PathFinder.find_spec(name, [package + "/srt/models"])
        if name.split(".")[0] not in sys.stdlib_module_names:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
    def exec_module(self, module): module.__getattr__ = lambda name: Anything(name, (), {})
configs = os.path.dirname(importlib.util.find_spec("aiter").origin) + "/configs/model_configs"
sys.meta_path.insert(0, Empty())
from sglang.srt.models.deepseek_nextn import DeepseekV3ForCausalLMNextN as draft
merged = [open(path).read() for path in glob.glob(configs + "/*tuned_fmoe*.csv") if "untuned" not in path]
print(json.dumps({"patched": "QuarkMtpConfig" in draft.__init__.__code__.co_names, "tables": merged}))
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory, python_rootfs):
    folder = tmp_path_factory.mktemp("base")
    return make_layout(folder / "layout", [python_rootfs, sglang_layer(folder / "root")], settings=SETTINGS)


@pytest.fixture
def recipe(shipped):
    write_files(shipped, {"manifests/mine.toml": OWN_TABLE, "manifests/own.csv": tables.table(tables.row())})
    return shipped / "manifests/mine.toml"


def assert_runs_our_code(run):
    found = json.loads(run("python3", "-c", IMPORT_DRAFT_MODEL))
    assert found["patched"]
    assert tables.table(tables.row()) in found["tables"] and len(found["tables"]) == 2
    assert "#ifdef USE_ROCM" in run("cat", f"/{SGLANG_AT}/{KERNEL}")
    assert "--tp-size 8" in run("/dayzero/serve", "--print", "single-stream")
    assert run("/dayzero/overlay", "check").startswith("7 patched and baked files")


def test_on_a_layout_the_images_python_imports_the_patched_code(recipe, base, buildah):
    assert not json.loads(buildah.container(base)("python3", "-c", IMPORT_DRAFT_MODEL))["patched"]
    report = dayzero("build", "mine", "--base", base, "--out", "out", "--json").json
    inspected = json.loads(skopeo("inspect", "oci:out"))
    assert inspected["Digest"] == report["digest"]
    assert inspected["Labels"]["dayzero.sglang.commit"] == "49e384ce9d304648e9959666ecb8ce8cd98d0deb"
    run = buildah.container("oci:out")
    assert_runs_our_code(run)
    assert run("stat", "-c", "%a", "/root", f"/{SGLANG_AT}/srt").split() == ["700", "775"]
    assert run("sh", "-c", f"ls -A /{JIT_BUILD}; echo emptied $FROM_BASE") == "emptied yes"


@pytest.mark.parametrize("family", ["oci", "v2s2"])
def test_on_a_registry_only_the_top_layer_is_read_and_the_pushed_image_runs(recipe, base, registry, buildah, family):
    name = registry.upload(base, "rocm/base:1", f"--format={family}")
    bottom = registry.inspect("rocm/base:1")["Layers"][0]
    seen = len(registry.log)
    report = dayzero("build", "mine", "--base", name, "--push", f"{registry.host}/team/glm:1", "--json").json
    assert f"GET /v2/rocm/base/blobs/{bottom}" not in registry.log[seen:]
    assert len(os.listdir(f"{report['layout']}/blobs/sha256")) == 3
    assert registry.inspect("team/glm:1")["Digest"] == report["digest"]
    assert_runs_our_code(buildah.container(f"docker://{registry.host}/team/glm:1"))


def test_the_layer_only_image_goes_on_a_base_through_the_dockerfile(recipe, base, buildah):
    dayzero("build", "mine", "--layer-only", "--out", "layer")
    buildah("tag", buildah("pull", "-q", "oci:layer"), "localhost/layer")
    buildah("tag", buildah("pull", "-q", base), "localhost/base")
    arguments = ["--build-arg=BASE=localhost/base", "--build-arg=LAYER=localhost/layer", "--pull=never"]
    buildah("build", "-f", "dockerfiles/layer.Dockerfile", *arguments, "-t", "whole", "dockerfiles")
    assert_runs_our_code(buildah.container("localhost/whole"))


def test_a_base_with_another_sglang_is_refused(recipe, tmp_path):
    other = make_layout(tmp_path / "other", [sglang_layer(tmp_path / "root", "0.5.15")])
    error = dayzero("build", "mine", "--partial", "--base", other, code=1).err
    assert "the base has sglang 0.5.15" in error
    assert "fused_metadata_copy.cuh: expected" in error


def test_the_digest_depends_on_nothing_of_the_machine(recipe, base, shipped, tmp_path):
    checkout = Repo(tmp_path / "upstream")
    shutil.copytree(sglang_tree().package_folder, checkout.path / "python/sglang")
    commit = checkout.commit({"README.md": "not in the wheel"})
    recipe.write_text(f'{OWN_TABLE}[sglang]\ngit = "{checkout.path}"\ncommit = "{commit}"\nrelease = "0.5.14"\n')
    first = dayzero("build", "mine", "--base", base, "--source", "wheel", "--json").json

    elsewhere = tmp_path / "else where"
    shutil.copytree(shipped, elsewhere)
    for path in elsewhere.rglob("*"):
        os.utime(path, (10**9, 10**9))
    # Another clock for all of Python; and, where we may, another user once the interpreter has loaded its modules.
    write_files(
        tmp_path, {"site/sitecustomize.py": "import time\nreal = time.time\ntime.time = lambda: real() + 9e7\n"}
    )
    env = {
        "DAYZERO_CACHE": str(elsewhere / "cache"),
        "TZ": "Asia/Kathmandu",
        "LC_ALL": "C",
        "USER": "other",
        "PYTHONPATH": str(tmp_path / "site"),
        "PYTHONHASHSEED": "7",
        "SOURCE_DATE_EPOCH": "5",
    }
    arguments = ["build", "mine", "--base", base, "--source", "git", "--json"]
    second = dayzero_process(*arguments, env=env, cwd=elsewhere, umask=0o077).json
    assert (first["sources"]["sglang"]["used"], second["sources"]["sglang"]["used"]) == ("wheel", "git")
    assert second["digest"] == first["digest"]


def test_the_digest_does_not_depend_on_the_user(recipe, base, tmp_path):
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("changing user needs root and setpriv")
    arguments = ["build", "mine", "--base", base, "--json", "--offline"]
    # The other user keeps the right to read and write our files, so that it can run this interpreter.
    rights = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    command = ["setpriv", "--reuid=4321", "--regid=4321", "--clear-groups", *rights, sys.executable, "-m", "builder"]
    other = json.loads(sh(*command, *arguments, env={**os.environ, "DAYZERO_CACHE": str(tmp_path / "theirs")}))
    assert (tmp_path / "theirs").stat().st_uid == 4321
    assert dayzero(*arguments).json["digest"] == other["digest"]


def test_amds_table_bakes_to_the_rows_that_the_pinned_aiter_can_run(shipped, monkeypatch):
    monkeypatch.setenv("DAYZERO_MIRROR", f"{os.environ['DAYZERO_MIRROR']}{os.pathsep}{amd_data('mirror')}")
    moe = dayzero("build", "--layer-only", "--offline", "--json").json["moe"]
    kinds = [row["kind"] for row in moe["left_out"]]
    assert (moe["rows"], kinds.count("unknown-kernel"), kinds.count("tagged")) == (50, 14, 64)
    assert moe["untuned"] == {"throughput": [1, 2], "single-stream": [1, 2, 4, 8, 32, 128, 256, 512]}


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, shipped, way):
    source = Repo(tmp_path / "checkout")
    for name in sh("git", "ls-files", "-co", "--exclude-standard", cwd=PROJECT).splitlines():
        if (PROJECT / name).is_file():
            write_files(source.path, {name: (PROJECT / name).read_bytes()})
    source.commit({})
    wanted = f"git+file://{source.path}"
    if way == "wheel":
        sh(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path / "dist", source.path)
        (wanted,) = (tmp_path / "dist").iterdir()
    sh(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    sh(sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install", "-q", "--no-compile", wanted)
    shutil.rmtree(source.path)
    (tmp_path / "empty").mkdir()
    report = json.loads(
        sh(tmp_path / "venv/bin/dayzero", "build", "--partial", "--offline", "--json", cwd=tmp_path / "empty")
    )
    assert b"USE_ROCM" in Built(report["layout"]).read(f"{SGLANG_AT}/{KERNEL}")
    assert report["digest"] == dayzero("build", "--partial", "--offline", "--json").json["digest"]
    assert not any((tmp_path / "empty").iterdir())


def test_the_wheel_comes_from_the_package_index_and_must_have_the_locked_hash(shipped, monkeypatch):
    monkeypatch.delenv("DAYZERO_MIRROR")
    (shipped / "manifests/bare.toml").write_text(
        'extends = "glm-5.2-mi355x"\n[moe]\ntables = []\nrequire = {single-stream = [], throughput = []}'
    )
    dayzero("build", "bare", "--layer-only", "--offline", code=3)
    assert dayzero("build", "bare", "--layer-only", "--json").json["sources"]["sglang"]["used"] == "wheel"
    dayzero("build", "bare", "--layer-only", "--offline")
    lock = shipped / "manifests/glm-5.2-mi355x.lock.json"
    lock.write_text(lock.read_text().replace(WHEELS["0.5.14"].sha256, "0" * 64))
    assert "not the pinned wheel" in dayzero("build", "bare", "--layer-only", code=1).err
