"""Fewer hands, and all that moves with the patches."""

import json
import shutil
from pathlib import Path

import pytest
import tomlkit

from builder.rebase.flags import _by_advice, _options
from builder.rebase.state import PendingRebase
from builder.recipe.manifest_writer import edited_manifest
from builder.recipe.sources.tree import FileState
from builder.support.files import content_key, sha256
from tests.helpers import checkpoints, dry_runs
from tests.helpers.cli import dayzero
from tests.helpers.repos import Repo, read_files, write_files
from tests.helpers.toy import MODEL, PATCHED_MODEL, SGLANG
from tests.rebase.test_rebase import CLASHING, SRT, STOCK, rebase, result_of, states

OTHER = f"{SRT}/other.py"


def status(toy, *options, code=1):
    return toy.run("patch", "status", "--sglang", "main", *options, "--json", code=code).json


@pytest.fixture
def large(toy):
    """One patch to three files, of which upstream has changed the same lines in two."""
    toy.recipe["sglang"]["commit"] = toy.sglang.commit({OTHER: "a = 1\n", f"{SRT}/imports.py": "import os\n"})
    toy.set()
    changes = {MODEL: PATCHED_MODEL, OTHER: "a = 2\n", f"{SRT}/imports.py": "import os\nimport re\n"}
    toy.sglang.patch(toy.patches / "0001-fix.patch", changes)
    toy.sglang.commit({MODEL: CLASHING, OTHER: "a = 3\n", f"{SRT}/imports.py": "import os\nimport sys\n"})
    return toy


def test_a_large_patch_is_reported_file_by_file_and_keeps_its_review_marks(large):
    (patch,) = (report := rebase(large, code=1))["patches"]
    assert [each["state"] for each in patch["files"]] == ["review", "conflict", "conflict"] and patch["review"]
    write_files(report["work_tree"], {OTHER: "a = 5\n"})
    assert "in 1 of 2 files" in large.run("rebase", "--continue", code=1).err
    write_files(report["work_tree"], {MODEL: PATCHED_MODEL})
    (patch,) = rebase(large, "--continue")["patches"]
    assert patch["evidence"] == "resolved by hand" and any("imports.py" in line for line in patch["review"])


def test_a_resolution_is_remembered_for_the_next_attempt_another_source_and_bisect(large):
    start = large.recipe["sglang"]["commit"]
    write_files(rebase(large, code=1)["work_tree"], {OTHER: "a = 5\n"})
    large.run("rebase", "--abort")
    report, before = rebase(large, code=1), read_files(large.root)
    assert report["patches"][0]["conflicts"] == [MODEL]
    write_files(report["work_tree"], {MODEL: PATCHED_MODEL, f"{SRT}/extra.py": "b = 1\n"})
    rebase(large, "--continue")

    write_files(large.root, before)
    bad = large.sglang.commit({MODEL: "# later\n" + CLASHING})
    check = f'! grep -q later "$DAYZERO_SGLANG_DIR/{MODEL}"'
    assert large.run("bisect", "--good", start, "--bad", bad, "--no-image", "--run", check, "--json").json["first_bad"]
    (patch,) = rebase(large)["patches"]
    assert sum("as a person resolved" in line for line in patch["review"]) == 2
    assert [result_of(large, path) for path in (MODEL, OTHER, f"{SRT}/extra.py")] == [
        "# later\n" + PATCHED_MODEL,
        "a = 5\n",
        "b = 1\n",
    ]
    write_files(large.root, before)
    assert large.run("rebase", "--forget", "--json").json["forgotten"] == 2
    assert states(status(large)) == ["conflict"]


def test_a_later_patch_is_not_blocked_by_a_conflict_in_other_lines(large):
    large.sglang.git("checkout", "-q", large.recipe["sglang"]["commit"])
    large.sglang.commit({MODEL: PATCHED_MODEL, f"{SRT}/imports.py": "import os\nimport re\n"})
    later = {
        MODEL: PATCHED_MODEL.replace("_25 = 25", "_25 = 0"),
        f"{SRT}/imports.py": "import os\nimport re\n\nre.purge()\n",
    }
    large.sglang.patch(large.patches / "0002-later.patch", later)
    assert states(status(large)) == ["conflict", "rebased"]


def test_a_clean_merge_that_uses_a_name_which_upstream_removed_is_a_conflict(toy):
    toy.sglang.patch(toy.patches / "0001-fix.patch", {MODEL: STOCK + "print(line_2)\n"})
    toy.sglang.commit({MODEL: STOCK.replace("line_2 = 2\n", "")})
    report = rebase(toy, code=1)
    assert "it uses line_2, which nothing defines" in report["patches"][0]["files"][0]["why"]
    assert states(rebase(toy, "--continue", code=1)) == ["conflict"]
    write_files(report["work_tree"], {MODEL: STOCK.replace("line_2 = 2\n", "") + "print(2)\n"})
    assert states(rebase(toy, "--continue")) == ["rebased"]


def test_a_patch_that_only_seems_to_be_upstream_is_not_dropped(toy):
    toy.sglang.commit({MODEL: STOCK.replace("line_10 = 10", 'line_10 = "patched"  # ours')})
    assert "--skip" in rebase(toy, code=1)["patches"][0]["evidence"]
    assert states(rebase(toy, "--skip")) == ["upstream"]


def test_a_conflict_says_when_a_proof_that_could_not_run_might_settle_it(toy):
    write_files(toy.root, {"patches/proofs/0001-fix.py": "import missing"})
    toy.sglang.commit({MODEL: CLASHING})
    assert "dayzero prove" in status(toy)["patches"][0]["evidence"]


def test_a_patch_for_files_that_the_source_lacks_is_unknown(toy):
    toy.sglang.patch(toy.patches / "0001-fix.patch", {"test/test_it.py": "x = 1\n"})
    write_files("wheel/sglang", SGLANG)
    assert states(toy.run("patch", "status", "--sglang", Path("wheel").resolve(), "--json", code=3).json) == ["unknown"]


def test_a_child_may_skip_a_patch_that_was_retired(toy):
    write_files(toy.root, {"manifests/child.toml": 'extends = "toy"\nsglang.skip_patches = ["0001"]\n'})
    toy.sglang.commit({MODEL: PATCHED_MODEL})
    assert states(rebase(toy, "toy", "--sglang", "main")) == ["upstream"]
    assert "0001" not in toy.run("build", "child", "--layer-only").out


def test_all_moves_every_manifest_and_their_one_series_or_none(toy):
    shutil.copy(toy.manifest, toy.root / "manifests/twin.toml")
    write_files(toy.root, {"manifests/child.toml": 'extends = "toy"\n'})
    head, before = toy.sglang.commit({MODEL: CLASHING}), read_files(toy.root)
    report = rebase(toy, "toy", "--all", "--sglang", "main", code=1)
    assert read_files(toy.root) == before
    write_files(report["work_tree"], {MODEL: PATCHED_MODEL.replace("patched", "both")})
    assert [each["manifest"] for each in rebase(toy, "toy", "--continue")["patches"]] == ["toy", "twin", "child"]
    after = read_files(toy.root)
    assert all(head.encode() in after[f"manifests/{name}.lock.json"] for name in ("toy", "twin", "child"))
    assert after["manifests/child.toml"] == before["manifests/child.toml"]
    assert [name for name in after if name.endswith(".patch")] == ["patches/sglang/0001-fix.patch"]


def test_a_table_that_upstream_has_caught_up_with_is_named(toy):
    own = next(toy.root.glob("manifests/**/*.csv")).read_text()
    toy.aiter.commit({"aiter/configs/model_configs/theirs_tuned_fmoe.csv": own})
    toy.set(base={"image": "oci:/no/such/base"})
    assert any("its entry can go" in note for note in rebase(toy, "--aiter", "main")["notes"])


@pytest.mark.upstream
def test_the_base_is_found_in_another_repository_or_an_overlay_is_offered(shipped, real_releases, registry, toy):
    def moved(*options, code):
        return dayzero("rebase", "--sglang", "0.5.17", "--no-dry-run", *options, code=code)

    old = "lmsysorg/sglang:v0.5.14-rocm720-mi35x"
    for name in (old, "lmsysorg/sglang:v0.5.17-rocm720-mi30x", "rocm/sgl-dev:v0.5.17-rocm720-mi35x-20260901"):
        registry.upload(toy.base, name)
    (manifest := shipped / "manifests/glm-5.2-mi355x.toml").write_text(
        manifest.read_text().replace(old, f"{registry.host}/{old}")
    )
    said = moved(code=3).err
    assert "no base image of sglang 0.5.17 for mi35x yet" in said and "--overlay" in said
    assert f"--sglang image:{registry.host}/rocm/sgl-dev:v0.5.17-rocm720-mi35x-20260901" in said
    registry.upload(toy.base, "lmsysorg/sglang-rocm:v0.5.17-rocm724-mi35x")
    before = read_files(shipped)
    assert f"base: {registry.host}/lmsysorg/sglang-rocm:v0.5.17-rocm724-mi35x" in moved(code=0).out
    write_files(shipped, before)
    moved("--overlay", "--offline", code=0)
    found = tomlkit.parse(manifest.read_text())
    assert (found["sglang"]["overlay"], found["sglang"]["release"]) == (True, "0.5.17") and old in found["base"][
        "image"
    ]


@pytest.mark.parametrize(
    ("words", "advice", "now"),
    [
        ("--old 8 --x", "use --new", "--new 8 --x"),
        ("--old=8", "use --new", "--new 8"),
        ("--old", "use --a --b", "--a --b"),
        ("--old", "use --mode pil", "--mode pil"),
        ("--old --x", "--old was removed; it had no effect, drop it", "--x"),
        ("--old --dp-size 4", "use --attn-dp-size <N> instead of --dp-size <N> --old", "--attn-dp-size 4"),
        ("--old msa", "use --amd instead of --old amd, and --nvidia instead of --old msa", "--nvidia"),
        ("--old", "use --attn-dp-size <N> instead of --dp-size <N> --old", None),
        ("--old 8", "use --mode pil", None),
        ("--old", "see the manual", None),
    ],
)
def test_flags_are_rewritten_only_as_sglang_says(words, advice, now):
    found = _by_advice(_options(words.split()), 0, advice)
    assert (found and " ".join(word for option in found for word in option)) == now


def test_rewritten_flags_keep_their_lines_and_comments():
    text = '[profiles.a]\nargs = [\n    "--old", "8",  # why\n    "--gone",\n    "--kept",\n]\n'
    write_files(".", {"m.toml": text})
    edited = edited_manifest(
        Path("m.toml"), {"profiles": {"a": {"args": ("--new", "8", "--kept", "--x", "1")}}}
    ).decode()
    assert tomlkit.parse(edited)["profiles"]["a"]["args"] == ["--new", "8", "--kept", "--x", "1"]
    assert '"--new", "8",  # why\n' in edited


@pytest.fixture
def with_dry_runs(shipped, tmp_path, monkeypatch):
    for name, value in dry_runs.settings_for(tmp_path / "wheels", "0.5.14", "1.0.1").items():
        monkeypatch.setenv(name, value)
    for release in ("0.5.14", "1.0.1"):
        dry_runs.make_environment(release)
    shutil.rmtree(shipped / "patches/sglang")
    return shipped


@pytest.mark.long
@pytest.mark.upstream
def test_from_0_5_14_to_1_0_1_the_flags_are_carried_or_named(with_dry_runs, tmp_path):
    args = ["--enable-dp-attention", "--cuda-graph-max-bs", "64", "--triton-attention-reduce-in-fp32"]
    recipe = f"""extends = "glm-5.2-mi355x"
        env = {{ SGLANG_ENABLE_SPEC_V2 = "1" }}
        profiles.throughput = {{ tp = 8, dp = 8, args = {json.dumps(args)} }}
        profiles.odd = {{ tp = 8, args = ["--enable-dp-attention"] }}"""
    write_files(with_dry_runs, {"manifests/own.toml": recipe})
    model = checkpoints.write_glm(tmp_path / "glm")
    report = dayzero("rebase", "own", "--sglang", "1.0.1", "--model-path", model, "--offline", "--json", code=1).json
    print(Path(report["summary"]).read_text())
    profile = tomlkit.parse((with_dry_runs / "manifests/own.toml").read_text())["profiles"]["throughput"]
    assert profile == {"tp": 8, "dp": 1, "args": ["--cuda-graph-max-bs-decode", "64", "--attn-dp-size", "8"]}
    assert [line[:40] for line in report["review"] if "not carried" in line] == [
        "odd: not carried, so its server will not"
    ]
    assert any(line.startswith("new launch-args: odd") for line in report["behaviour"])
    assert not any(line.startswith("new launch-args: throughput (") for line in report["behaviour"])


@pytest.mark.long
@pytest.mark.upstream
def test_a_file_that_merges_and_no_longer_imports_stops_the_rebase(with_dry_runs):
    line = "from sglang.jit_kernel.utils import load_jit"  # that package is gone from 1.0.1
    patch = f"--- /dev/null\n+++ b/python/sglang/srt/ours.py\n@@ -0,0 +1 @@\n+{line}\n"
    write_files(with_dry_runs, {"patches/sglang/0001-ours.patch": patch})
    report = dayzero("rebase", "--sglang", "1.0.1", "--offline", "--json", code=1).json
    assert "ours.py no longer imports: ModuleNotFoundError" in report["patches"][0]["evidence"]
    write_files(report["work_tree"], {"python/sglang/srt/ours.py": "import json\n"})
    report = dayzero("rebase", "--continue", "--offline", "--json").json
    assert states(report) == ["rebased"] and any("the default of" in line for line in report["behaviour"])


def test_a_resolution_that_the_first_release_filed_under_gits_tree_is_found(toy):
    toy.sglang.commit({MODEL: CLASHING})
    tree = Repo(rebase(toy, code=1)["work_tree"]).git("rev-parse", "HEAD^{tree}")
    pending = PendingRebase.load(next(toy.folder.glob("cache/work/toy-*/rebase")))
    step = content_key(sha256((toy.patches / "0001-fix.patch").read_bytes()), 0, tree)
    pending.resolutions, pending.stop = {step: {MODEL: FileState(PATCHED_MODEL.encode())}}, None
    pending.save()
    assert states(rebase(toy, "--continue")) == ["rebased"]
