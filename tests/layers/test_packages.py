import json
import os

import pytest

from tests.helpers.python_base import SITE, flattened, inside, layer_check, stage, write_wheel
from tests.helpers.repos import Repo, write_files
from tests.helpers.tools import PROJECT

WORDS = "".join(f"line_{number} = {number}\n" for number in range(20))
PATCH = """Subject: [PATCH] Mend words

diff --git a/src/words/core.py b/src/words/core.py
--- a/src/words/core.py
+++ b/src/words/core.py
@@ -7,7 +7,7 @@
 line_6 = 6
 line_7 = 7
 line_8 = 8
-line_9 = 9
+line_9 = 'mended'
 line_10 = 10
 line_11 = 11
 line_12 = 12
diff --git a/src/words/added.py b/src/words/added.py
new file mode 100644
--- /dev/null
+++ b/src/words/added.py
@@ -0,0 +1 @@
+added = True
"""
PROOF = """import os, pathlib
from builder.proofs.kit import FAULT_PRESENT
raise SystemExit(0 if "mended" in pathlib.Path(os.environ["DAYZERO_PACKAGE_DIR"], "core.py").read_text() else FAULT_PRESENT)
"""


def ask(toy, *packages, **more):
    toy.set(python={"packages": list(packages), **more})


def locked(toy):
    return [wheel["filename"] for wheel in json.loads(toy.lock.read_text())["python"]["wheels"]]


def test_an_upgrade_leaves_nothing_of_the_old_version_and_has_scripts_and_a_record(toy, index):
    write_wheel(index, "words", "2.0", scripts="say = words:main")
    ask(toy, "words==2.0")
    built = toy.build()
    files = flattened(built)
    assert inside(files, f"{SITE}/words") == {"__init__.py": "version = '2.0'\n"}
    assert "opt/venv/bin/old-words" not in files and not inside(files, f"{SITE}/words-1.0.dist-info")
    assert files["opt/venv/bin/say"].startswith("#!/opt/venv/bin/python3\n")
    listed = {
        os.path.normpath(f"{SITE}/{row.split(',')[0]}") for row in files[f"{SITE}/words-2.0.dist-info/RECORD"].split()
    }
    assert listed == {path for path in files if "words" in path.removeprefix(SITE) or path.endswith("/say")}
    assert "reader 1.0 requires words<2, and gets 2.0" in stage(built, "packages")
    assert len(built.manifest["layers"]) == 2 + 2


def test_it_is_resolved_for_the_bases_python_against_what_the_base_has(toy, index):
    needs = ["helper>=1", "torch>=2", "triton", 'old; python_version < "3.11"', 'new; python_version >= "3.11"']
    write_wheel(index, "app", "1.0", requires=[*needs, 'fast; extra == "speed"'])
    write_wheel(index, "app", "2.0", requires=["torch==2.11.0"])
    for name in ("helper", "torch", "triton", "old", "new"):
        write_wheel(index, name, "9.0")
    for tag in (
        "cp310-cp310-manylinux_2_28_x86_64",
        "cp310-cp310-manylinux_2_39_x86_64",
        "cp311-cp311-manylinux_2_28_x86_64",
    ):
        write_wheel(index, "fast", "1.0", tag=tag)
    ask(toy, "app[speed]")
    toy.build()
    assert locked(toy) == [
        "app-1.0-py3-none-any.whl",
        "fast-1.0-cp310-cp310-manylinux_2_28_x86_64.whl",
        "old-9.0-py3-none-any.whl",
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("app", "in the place of the base's ROCm build"),
        ("torch==2.11.0", "replaces-rocm"),
        ("sneak", "would write into the package triton"),
        ("nothing", "no wheel of nothing fits, for Python 3.10"),
    ],
)
def test_what_would_harm_the_base_or_does_not_exist_is_refused(toy, index, line, words):
    write_wheel(index, "app", "1.0", requires=["torch==2.11.0"])
    write_wheel(index, "torch", "2.11.0")
    write_wheel(index, "sneak", "1.0", {"triton/__init__.py": "other"})
    ask(toy, line)
    assert words in toy.run("build", code=1).err


def test_a_rocm_build_is_replaced_when_the_recipe_names_it_and_says_why(toy, index):
    write_wheel(index, "triton", "3.6.0")
    ask(toy, "triton==3.6.0")
    toy.set(accept={"findings": [{"kind": "replaces-rocm", "match": "triton", "reason": "aiter needs 3.6"}]})
    files = flattened(toy.build())
    assert "3.6.0" in files[f"{SITE}/triton/__init__.py"] and not any("pytorch_triton" in path for path in files)


@pytest.mark.parametrize("line", ["sglang==0.5.15", "two words", "x @ file:///x.whl", "--pre"])
def test_a_line_that_cannot_be_followed_names_the_manifest(toy, line):
    ask(toy, line)
    assert toy.manifest.name in toy.run("build", code=2).err


def test_the_lock_holds_a_version_and_its_hash(toy, index, tmp_path, monkeypatch):
    write_wheel(index, "words", "2.0")
    ask(toy, "words>=2")
    first = toy.build()
    write_wheel(index, "words", "3.0")
    monkeypatch.setenv("DAYZERO_CACHE", str(tmp_path / "second"))
    assert toy.build("--locked").digest == first.digest
    assert "python.words: 2.0" in toy.run("lock", "--check", code=1).out
    write_wheel(index, "words", "2.0", {"words/__init__.py": "swapped"})
    monkeypatch.setenv("DAYZERO_CACHE", str(tmp_path / "third"))
    assert "no longer the locked" in toy.run("build", code=1).err


def backend(tag):
    """A build backend with no requirements, so that nothing is downloaded."""
    return f"""
import sys
sys.path.insert(0, {str(PROJECT)!r})
def build_wheel(folder, *_, **__):
    import pathlib
    from tests.helpers.python_base import write_wheel
    return write_wheel(pathlib.Path(folder), "tool", "1.0", {{"tool.py": open("tool.py").read()}}, tag={tag!r}).name
"""


def git_project(folder, tag):
    settings = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    return Repo(folder, {"pyproject.toml": settings, "backend.py": backend(tag), "tool.py": "first"})


def test_a_pure_git_url_is_locked_by_commit_and_a_compiled_one_is_refused(toy, tmp_path, monkeypatch):
    repo = git_project(tmp_path / "tool", "py3-none-any")
    ask(toy, f"tool @ git+file://{repo.path}")
    first, commit = toy.build(), repo.head
    repo.commit({"tool.py": "second"})
    monkeypatch.setenv("DAYZERO_CACHE", str(tmp_path / "second"))
    files = flattened(again := toy.build())
    assert again.digest == first.digest and files[f"{SITE}/tool.py"] == "first"
    assert commit in files[f"{SITE}/tool-1.0.dist-info/direct_url.json"]
    compiled = git_project(tmp_path / "compiled", "cp311-cp311-linux_x86_64")
    ask(toy, f"tool @ git+file://{compiled.path}")
    assert "--method source" in toy.run("build", code=2).err


@pytest.fixture
def patched(toy, index):
    write_wheel(index, "words", "2.0", {"words/__init__.py": "", "words/core.py": WORDS})
    write_files(toy.root / "patches", {"words/0001-mend.patch": PATCH, "proofs/words/0001-mend.py": PROOF})
    ask(toy, "words==2.0")
    return toy


def test_a_patch_to_a_package_is_proved_recorded_and_moves_only_the_top_layer(patched):
    built = patched.build()
    files = flattened(built)
    assert "mended" in files[f"{SITE}/words/core.py"]
    assert "words/added.py,sha256=" in files[f"{SITE}/words-2.0.dist-info/RECORD"]
    assert [(p["upstream"], p["before"], p["after"]) for p in patched.run("prove", "--json").json["proofs"]] == [
        ("words", "fail", "pass")
    ]
    assert layer_check(patched, built).startswith("pass")
    write_files(patched.root, {"patches/words/0001-mend.patch": PATCH.replace("added = True", "added = 1")})
    assert patched.build().manifest["layers"][:-1] == built.manifest["layers"][:-1]


def test_a_patch_to_the_bases_own_package_and_a_folder_that_is_no_package(toy):
    toy.on({f"{SITE}/words/core.py": WORDS})
    write_files(toy.root / "patches", {"words/0001-mend.patch": PATCH, "parked/junk.patch": "not a patch"})
    built = toy.build()
    assert "mended" in flattened(built)[f"{SITE}/words/core.py"] and len(built.manifest["layers"]) == 3 + 1
    assert "patches/parked is not applied" in stage(built, "patches")
    assert layer_check(toy, built).startswith("pass")
    ask(toy, patches={"parked": "patches/words"})
    assert "has no package parked" in toy.run("build", code=2).err
    ask(toy, patches={})
    assert "mended" not in flattened(toy.build())[f"{SITE}/words/core.py"]


def test_rebase_moves_the_package_and_carries_its_patch(patched, index):
    write_wheel(
        index,
        "words",
        "3.0",
        {"words/__init__.py": "", "words/core.py": "first = 0\n" + WORDS.replace("= 12", "= 0xC")},
    )
    status = patched.run("patch", "status", "--package", "words==3.0", "--json").json
    assert status["matrix"] == {"words 3.0": {"0001-mend.patch": "rebased"}}
    patched.run("rebase", "--package", "words==3.0")
    assert "words==3.0" in patched.manifest.read_text() and locked(patched) == ["words-3.0-py3-none-any.whl"]
    assert "'mended'\nline_10 = 10\nline_11 = 11\nline_12 = 0xC" in flattened(patched.build())[f"{SITE}/words/core.py"]


def test_a_first_patch_to_a_package_is_written_with_patch_edit(toy, tmp_path):
    toy.run("patch", "edit", "--upstream", "words", "--dir", tmp_path / "edit")
    Repo(tmp_path / "edit").commit({"src/words/__init__.py": "edited = True\n"}, "Edit words")
    toy.run("patch", "save", "--upstream", "words")
    assert flattened(toy.build())[f"{SITE}/words/__init__.py"] == "edited = True\n"


@pytest.mark.parametrize("ends", ["manifests", "images"])
def test_bisect_blames_the_package_that_only_came_along(patched, index, ends, tmp_path):
    write_wheel(index, "app", "1.0")
    write_wheel(index, "app", "2.0", requires=["culprit", "innocent"])
    for name in ("culprit", "innocent"):
        write_wheel(index, name, "1.0")
    names = {}
    for side, version in (("good", "1.0"), ("bad", "2.0")):
        text = f'extends = "toy"\npython.packages = ["words==2.0", "app=={version}"]\n'
        write_files(patched.root, {f"manifests/{side}.toml": text})
        names[side] = side if ends == "manifests" else f"oci:{patched.build(side).layout}"
    test = 'image="${DAYZERO_IMAGE#oci:}"; ! grep -rqa "culprit-1.0.dist-info/METADATA" "${image%%:*}"'
    report = patched.run(
        "bisect", "--good", names["good"], "--bad", names["bad"], "--run", test, "-m", "toy", "--json"
    ).json
    assert [(each["kind"], each["id"]) for each in report["culprits"]] == [("package", "culprit")]


def test_packages_out_of_reach_are_named_and_never_give_a_whole_image(toy):
    ask(toy, "words==2.0")
    assert "no wheel of words in DAYZERO_MIRROR" in toy.run("build", "--offline", code=3).err
    built = toy.build("--offline", "--partial")
    assert built.report["kind"] == "layer-only" and "the layer of python" in built.labels["dayzero.missing"]
