"""dayzero deletes only what it made."""

import re
from pathlib import Path

import pytest

from tests.helpers.bisecting import NO_FAULT, bisect, grow
from tests.helpers.cli import dayzero
from tests.helpers.repos import Repo, read_files, write_files
from tests.helpers.toy import MODEL, PATCHED_MODEL, SGLANG


def test_clean_leaves_the_users_files_in_a_folder_that_is_also_the_cache(toy):
    cache = toy.folder / "cache"
    theirs = {"images/cat.png": b"cat", "tools/run.sh": b"run", "kernels/gemm.cu": b"gemm", "scratch/notes": b"notes"}
    theirs |= {name: data for name, data in read_files(toy.folder / "base").items() if name.startswith("blobs/")}
    write_files(cache, theirs)
    layout = Path(toy.build().layout)
    write_files(cache, later := {"trees/oak.txt": b"oak", f"images/{'0' * 64}/dog.png": b"dog"})
    assert dayzero("clean", "--json").json["removed"] == 0
    assert "left alone" in dayzero("clean", "--all").err
    left = read_files(cache)
    assert {name: data for name, data in left.items() if not name.startswith(("builds/", "locks/"))} == theirs | later
    assert not layout.exists()


def test_in_the_default_cache_clean_also_takes_what_an_earlier_release_left(tmp_path, monkeypatch):
    monkeypatch.delenv("DAYZERO_CACHE")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    write_files(tmp_path, {"dayzero/trees/git-0123/file": "", "dayzero/work/state.json": ""})
    dayzero("clean", "--all")
    assert list(read_files(tmp_path / "dayzero")) == ["work/state.json"]


def put_work_aside(repo):
    repo.git("branch", "idea", repo.git("commit-tree", "HEAD^{tree}", "-p", "HEAD", "-m", "An idea"))
    write_files(repo.path, {"python/sglang/launch_server.py": "stashed"})
    repo.git("stash")
    write_files(repo.path, {"notes.orig": "ignored by git"})


def assert_it_is_there(repo):
    assert repo.git("show", "stash:python/sglang/launch_server.py") == "stashed"
    assert repo.git("log", "-1", "--format=%s", "idea") == "An idea" and (repo.path / "notes.orig").exists()


@pytest.fixture
def edited(toy):
    """An edit repository, whose series has gained a patch since."""
    repo = Repo(toy.run("patch", "edit", "--json").json["path"])
    toy.sglang.patch(toy.patches / "0002-later.patch", {"python/sglang/later.py": "x = 1\n"}, "Later")
    return repo


def test_patch_edit_follows_the_series_and_keeps_stashes_branches_and_ignored_files(toy, edited):
    put_work_aside(edited)
    toy.run("patch", "edit")
    assert edited.git("log", "--format=%s", "upstream..").splitlines() == ["Later", "Fix the model"]
    assert_it_is_there(edited)
    assert {patch["action"] for patch in toy.run("patch", "save", "--json").json["patches"]} == {"unchanged"}


def test_patch_edit_with_force_sets_unsaved_work_aside(toy, edited):
    unsaved = edited.commit({"python/sglang/mine.py": ""}, "Mine")
    write_files(edited.path, {"python/sglang/untracked.py": "untracked"})
    toy.run("patch", "edit", code=2)
    toy.run("patch", "edit", "--force")
    assert not edited.git("status", "--porcelain") and not (edited.path / "python/sglang/mine.py").exists()
    assert edited.git("rev-parse", f"earlier-{unsaved[:12]}") == unsaved
    assert edited.git("show", "stash:python/sglang/untracked.py") == "untracked"


@pytest.mark.parametrize("ending", ["--continue", "--skip", "--abort"])
def test_the_end_of_a_rebase_keeps_a_work_tree_that_holds_the_users_own_work(toy, ending):
    toy.sglang.commit({MODEL: SGLANG["srt/model.py"].replace("line_10 = 10", "line_10 = 'theirs'")})
    repo = Repo(toy.run("rebase", "--sglang", "main", "--json", code=1).json["work_tree"])
    repo.commit({MODEL: PATCHED_MODEL})
    put_work_aside(repo)
    assert_it_is_there(Repo(re.search(r"it is kept as (.*)", toy.run("rebase", ending).err)[1]))


def test_a_second_bisection_into_one_folder_keeps_the_first_ones_workspaces(toy):
    commits = grow(toy.sglang, 2, culprit=2)
    options = [commits[0], commits[2], "--no-image", "--run", NO_FAULT, "--out", "out"]
    bisect(toy, *options)
    write_files("out", {"nearest-bad/notes": "mine"})
    bisect(toy, *options)
    assert Path("out/nearest-bad.1/notes").read_text() == "mine" and Path("out/nearest-bad/manifests").is_dir()
