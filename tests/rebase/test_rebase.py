import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from builder.patches.patched_tree import apply_series
from builder.patches.series import load_series
from builder.recipe.manifest import SeriesChoice
from builder.recipe.sources.tree import folder_tree
from builder.recipe.upstreams import SGLANG as UPSTREAM
from tests.helpers import tables
from tests.helpers.cli import COMMAND
from tests.helpers.images import make_layout, under
from tests.helpers.repos import IDENTITY, Repo, read_files, write_files
from tests.helpers.toy import AITER, MODEL, PATCHED_MODEL, SGLANG, base_layer

STOCK = SGLANG["srt/model.py"]
SRT = "python/sglang/srt"
CLASHING = STOCK.replace("line_10 = 10", "line_10 = 100")
PROOF = {"patches/proofs/0001-fix.py": "from sglang.srt.model import line_10\nassert line_10 == 'patched'\n"}


def states(report):
    return [patch["state"] for patch in report["patches"]]


def rebase(toy, *options, code=0):
    return toy.run("rebase", *(options or ["--sglang", "main"]), "--json", code=code).json


def result_of(toy, path=MODEL):
    return (
        apply_series(folder_tree(UPSTREAM, toy.sglang.path), load_series(SeriesChoice(toy.patches)).patches)
        .read(path)
        .data.decode()
    )


def test_a_patch_that_still_applies_is_left_byte_for_byte(toy):
    before = read_files(toy.patches)
    head = toy.sglang.commit({MODEL: "# a new first line\n" + STOCK})
    assert states(rebase(toy)) == ["applies"]
    assert read_files(toy.patches) == before
    assert head in toy.manifest.read_text() and head in toy.lock.read_text()
    assert rebase(toy)["changed"] == []


def test_a_refresh_changes_only_what_it_must(toy):
    patch = toy.sglang.patch(
        toy.patches / "0001-fix.patch",
        {MODEL: PATCHED_MODEL, f"{SRT}/new.py": "x = 1\n"},
        "Fix\n\nWhy: é.\n\nSigned-off-by: A <a@localhost>",
    )
    before = patch.read_text().splitlines()
    toy.sglang.commit({MODEL: STOCK.replace("line_8 = 8", "line_8 = 80")})
    assert states(rebase(toy)) == ["rebased"]
    changed = [new for old, new in zip(before, patch.read_text().splitlines(), strict=True) if old != new]
    assert [line[:6] for line in changed] == ["index ", " line_"]


def test_moved_folders_take_changed_and_new_files_along(toy):
    toy.sglang.patch(toy.patches / "0002-kernel.patch", {"python/sglang/jit_kernel/csrc/mine.cuh": "// mine\n"})
    toy.sglang.git("mv", "python/sglang/jit_kernel", "python/sglang/kernels")
    toy.sglang.git("mv", MODEL, f"{SRT}/renamed.py")
    toy.sglang.commit({})
    assert states(rebase(toy)) == ["rebased", "rebased"]
    assert result_of(toy, f"{SRT}/renamed.py") == PATCHED_MODEL
    assert result_of(toy, "python/sglang/kernels/csrc/mine.cuh") == "// mine\n"


def test_the_two_common_conflicts_are_merged_and_marked_for_review(toy):
    function = "def area(a, b):\n    width = abs(a)\n    height = abs(b)\n    return width * height\n"
    old = {f"{SRT}/imports.py": "import os\n", f"{SRT}/big.py": f"{STOCK}\n\n{function}"}
    toy.recipe["sglang"]["commit"] = toy.sglang.commit(old)
    toy.set()
    toy.sglang.patch(toy.patches / "0002-import.patch", {f"{SRT}/imports.py": "import os\nimport re\n"})
    toy.sglang.patch(
        toy.patches / "0003-area.patch", {f"{SRT}/big.py": old[f"{SRT}/big.py"].replace("* height", "* height or 1")}
    )
    toy.sglang.commit(
        {f"{SRT}/imports.py": "import os\nimport sys\n", f"{SRT}/big.py": STOCK, f"{SRT}/geometry.py": function}
    )
    report = rebase(toy)
    assert [bool(patch["review"]) for patch in report["patches"]] == [False, True, True]
    assert result_of(toy, f"{SRT}/imports.py") == "import os\nimport sys\nimport re\n"
    assert "height or 1" in result_of(toy, f"{SRT}/geometry.py")
    assert "## To review" in Path(report["summary"]).read_text()


@pytest.mark.parametrize(
    ("upstream", "proof", "evidence"),
    [(PATCHED_MODEL, {}, "same change"), (STOCK.replace("line_10 = 10", "line_10 = 'pat' + 'ched'"), PROOF, "proof")],
)
def test_what_upstream_contains_is_retired_with_the_evidence(toy, upstream, proof, evidence):
    write_files(toy.root, proof)
    toy.sglang.commit({MODEL: upstream})
    assert states(rebase(toy)) == ["upstream"]
    assert not list(toy.patches.glob("*.patch"))
    assert evidence in (toy.patches / "retired/0001-fix.patch").read_text().splitlines()[0]


@pytest.mark.parametrize("proof", ["pass", "import missing"])
def test_a_proof_that_never_failed_retires_nothing(toy, proof):
    write_files(toy.root, {"patches/proofs/0001-fix.py": proof})
    toy.sglang.commit({"README": "new"})
    assert states(rebase(toy)) == ["applies"]


def test_a_clean_merge_whose_proof_fails_is_a_conflict_that_can_be_mended(toy):
    write_files(toy.root, PROOF)
    toy.sglang.commit({MODEL: STOCK + "line_10 = 'overridden'\n"})
    report = rebase(toy, code=1)
    assert states(report) == ["conflict"]
    assert states(rebase(toy, "--continue", code=1)) == ["conflict"]
    write_files(report["work_tree"], {MODEL: PATCHED_MODEL})
    assert states(rebase(toy, "--continue")) == ["rebased"]
    assert result_of(toy) == PATCHED_MODEL


@pytest.fixture
def stopped(toy):
    toy.sglang.patch(toy.patches / "0003-apart.patch", {f"{SRT}/apart.py": "x = 1\n"})
    toy.sglang.commit({MODEL: PATCHED_MODEL})
    toy.sglang.patch(toy.patches / "0002-on-top.patch", {MODEL: PATCHED_MODEL.replace("'patched'", "'twice'")})
    toy.sglang.commit({MODEL: CLASHING})
    before = read_files(toy.root)
    report = rebase(toy, code=1)
    assert states(report) == ["conflict", "blocked", "applies"]
    assert read_files(toy.root) == before
    return Repo(report["work_tree"])


@pytest.mark.parametrize("finish_with_git", [False, True])
def test_a_conflict_is_an_ordinary_work_tree(toy, stopped, finish_with_git):
    assert stopped.git("status", "--porcelain") == f"UU {MODEL}"
    assert "conflict markers" in toy.run("rebase", "--continue", code=1).err
    assert "already in progress" in toy.run("rebase", "--sglang", "main", code=2).err
    write_files(stopped.path, {MODEL: PATCHED_MODEL})
    if finish_with_git:
        stopped.git("add", "-A")
        stopped.git("-c", "core.editor=true", "cherry-pick", "--continue")
    assert states(rebase(toy, "--continue")) == ["rebased", "applies", "applies"]
    assert "'twice'" in result_of(toy)
    assert "From: Test <test@localhost>" in (toy.patches / "0001-fix.patch").read_text()


def test_abort_forgets_and_only_skip_drops(toy, stopped):
    before = read_files(toy.root)
    stopped.git("cherry-pick", "--abort")
    assert "--skip" in toy.run("rebase", "--continue", code=1).err
    assert states(rebase(toy, "--skip", code=1))[:2] == ["upstream", "conflict"]
    toy.run("rebase", "--abort")
    assert read_files(toy.root) == before and not stopped.path.exists()
    toy.run("rebase", "--continue", code=2)


def test_kill_9_leaves_the_old_workspace_or_the_whole_new_one(toy):
    toy.sglang.commit({MODEL: STOCK.replace("line_8 = 8", "line_8 = 80")})
    old, started = read_files(toy.root), time.monotonic()
    command = [*COMMAND, "rebase", "--sglang", "main", "--workspace", toy.root]
    subprocess.run(command, check=True, capture_output=True)
    new, duration, rng = read_files(toy.root), time.monotonic() - started, random.Random(0)
    for _ in range(12):
        shutil.rmtree(toy.root)
        write_files(toy.root, old)
        run = subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
        time.sleep(rng.uniform(0.3, 1) * duration)
        os.killpg(run.pid, signal.SIGKILL)
        run.wait()
        if list((toy.folder / "cache/work").glob("journal-*")):  # it had succeeded, and the write goes on without it
            toy.run("patch", "status")
        assert read_files(toy.root) in (old, new)
        rebase(toy)
        assert read_files(toy.root) == new


def test_other_manifests_keep_their_series(toy):
    shutil.copy(toy.manifest, toy.root / "manifests/old.toml")
    toy.sglang.commit({MODEL: STOCK.replace("line_8 = 8", "line_8 = 80")})
    rebase(toy, "toy", "--sglang", "main")
    for name in ("old", "toy"):
        assert len(toy.build(name, "--layer-only").report["patches"]) == 1


def test_aiter_follows_the_new_base_and_the_tables_are_checked_against_it(toy):
    toy.aiter.patch(toy.root / "patches/aiter/0001-a.patch", {"aiter/mine.py": "x = 1\n"})
    toy.sglang.commit({"README": "new"})
    good = toy.aiter.commit({"README": "new"})
    toy.aiter.commit({"aiter/ops/flydsl/moe_kernels.py": tables.REGISTRY_SOURCE.replace("_w2", "_w9")})
    before = read_files(toy.root)
    assert "no kernel" in toy.run("rebase", "--aiter", "main", code=1).err
    assert read_files(toy.root) == before
    base = make_layout(toy.folder / "newer", [{**base_layer(aiter=AITER), "sgl-workspace/aiter/.git/HEAD": good}])
    report = rebase(toy, "--sglang", "main", "--base", base)
    assert [(patch["upstream"], patch["state"]) for patch in report["patches"]] == [
        ("sglang", "applies"),
        ("aiter", "applies"),
    ]
    assert toy.build("--locked").labels["dayzero.aiter.commit"] == good


def test_a_foreign_quilt_series_keeps_its_style(toy, tmp_path):
    text = (toy.patches / "0001-fix.patch").read_text()
    plain = "Prose.\n\n" + text[text.index("--- a/") : text.index("\n-- \n") + 1].replace(
        "a/python/sglang/", ""
    ).replace("b/python/sglang/", "")
    gone = toy.sglang.patch(tmp_path / "x", {f"{SRT}/gone.py": "x\n"}).read_text()
    files = {
        "series": "fix.diff -p0\ngone.patch\n",
        "fix.diff": plain.replace("\n", "\r\n"),
        "gone.patch": gone,
        "parked.patch.disabled": "?",
    }
    write_files(tmp_path / "theirs", files)
    toy.sglang.commit({MODEL: STOCK.replace("line_8 = 8", "line_8 = 80"), f"{SRT}/gone.py": "x\n"})
    before = read_files(toy.root)
    assert states(rebase(toy, "--sglang", "main", "--patches", "theirs")) == ["rebased", "upstream"]
    after = read_files(tmp_path / "theirs")
    assert after["series"] == b"fix.diff -p0\n" and after["parked.patch.disabled"] == b"?"
    assert after["fix.diff"].startswith(b"Prose.\r\n") and b"\r\n+++ srt/model.py\r\n" in after["fix.diff"]
    assert read_files(toy.root) == before


def test_from_names_the_merge_base_of_patches_made_for_another_version(toy):
    made_for = toy.sglang.commit({MODEL: STOCK.replace("line_8 = 8", "line_8 = 80")})
    toy.sglang.patch(toy.folder / "theirs/1-x.diff", {MODEL: PATCHED_MODEL.replace("line_8 = 8", "line_8 = 80")})
    assert "--from" in toy.run("patch", "status", "--patches", "theirs", code=1).out
    assert states(toy.run("patch", "status", "--patches", "theirs", "--from", made_for, "--json").json) == ["rebased"]


@pytest.mark.parametrize("seed", range(25))
def test_where_git_rebase_carries_a_series_we_give_its_tree(toy, seed):
    rng, repo = random.Random(seed), toy.sglang
    start = repo.commit(
        under(SRT, {f"d{n % 2}/f{n}.txt": "".join(f"{n} line {i}\n" for i in range(40)) for n in range(5)})
    )

    def edit():
        path = rng.choice(sorted((repo.path / SRT).glob("d*/*.txt")))
        lines, action, word = path.read_text().splitlines(keepends=True), rng.random(), f"new{rng.random()}"
        if action < 0.15:
            path.rename(path.with_name(f"{word}.txt"))
        elif action < 0.25:
            path.with_name(f"{word}.txt").write_text(f"{word}\n")
        else:
            place = rng.randrange(len(lines) + 1)
            lines[place : place + rng.randint(0, 2)] = [f"{word}\n"] * rng.randint(1, 2)
            path.write_text("".join(lines))

    (toy.patches / "0001-fix.patch").unlink()
    repo.git("checkout", "-q", "-b", "ours")
    for number in range(1, 5):
        edit()
        repo.commit({}, f"Change {number}")
        repo.export(toy.patches / f"{number}.patch")
    repo.git("checkout", "-q", "main")
    for _ in range(4):
        edit()
    repo.commit({})
    shutil.copytree(repo.path, toy.folder / "upstream")
    by_git = subprocess.run(
        ["git", "rebase", "main", "ours"], cwd=repo.path, env={**os.environ, **IDENTITY}, capture_output=True
    )
    toy.set(sglang={"git": str(repo.path), "commit": start})
    rebase(toy, code=1 if by_git.returncode else 0)
    if by_git.returncode == 0:
        ours = apply_series(
            folder_tree(UPSTREAM, toy.folder / "upstream"), load_series(SeriesChoice(toy.patches)).patches
        )
        ours.tree.copy_to(toy.folder / "result", ours.changes)
        assert read_files(toy.folder / "result") == read_files(repo.path)
