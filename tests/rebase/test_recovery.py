"""A change to the workspace that a full disk or `kill -9` cuts short."""

import json
import os
import signal

import pytest

from builder.support.journal import _staged
from tests.helpers.cli import dayzero_process
from tests.helpers.repos import Repo, read_files, write_files
from tests.helpers.toy import MODEL, SGLANG

# Kills the process that writes the workspace, and the command above it, after so many files.
KILLER = """
import os, signal, sys
if "builder.support.journal" in sys.orig_argv:
    replace, done = os.replace, []
    def counted(*paths):
        if len(done) == int(os.environ["FILES"]):
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        done.append(replace(*paths))
    os.replace = counted
"""
EDIT = b"# my own words\n"


@pytest.fixture
def moved(toy):
    """The workspace's files before and after a rebase that changes the manifest, the lock and a patch."""
    toy.sglang.commit({MODEL: SGLANG["srt/model.py"].replace("line_8 = 8", "line_8 = 80")})
    toy.run("lock")
    old = read_files(toy.root)
    toy.run("rebase", "--sglang", "main")
    new = read_files(toy.root)
    write_files(toy.root, old)
    assert sum(old[name] != new[name] for name in old) == 3
    return old, new


def killed(toy, files, *command):
    write_files(toy.folder, {"killer/sitecustomize.py": KILLER})
    path = os.pathsep.join(filter(None, [str(toy.folder / "killer"), os.environ.get("PYTHONPATH")]))
    env = {"PYTHONPATH": path, "FILES": str(files)}
    dayzero_process(*command, "--workspace", toy.root, env=env, code=-signal.SIGKILL)


def cut_short(toy, how):
    if how != "full disk":
        return killed(toy, how, "rebase", "--sglang", "main")
    _staged(toy.lock).symlink_to("/dev/full")
    said = toy.run("rebase", "--sglang", "main", code=3).err
    assert f"{toy.lock}: No space left on device" in said


WAYS = pytest.mark.parametrize("how", ["full disk", 0, 1, 2])


@WAYS
def test_the_next_command_finishes_the_change(toy, moved, how):
    cut_short(toy, how)
    assert how != "full disk" or read_files(toy.root) == moved[0]
    assert "finished a change" in toy.run("patch", "status").err
    assert read_files(toy.root) == moved[1]
    toy.run("rebase", "--continue", code=2)


@WAYS
@pytest.mark.parametrize("way_out", ["--undo", "--finish"])
def test_a_file_that_was_edited_since_is_never_overwritten(toy, moved, how, way_out):
    cut_short(toy, how)
    toy.manifest.write_bytes(mine := toy.manifest.read_bytes() + EDIT)
    untouched = read_files(toy.root)
    said = toy.run("build", code=1).err
    assert f"changed since: {toy.manifest}" in said and "dayzero recover --undo" in said
    assert read_files(toy.root) == untouched
    toy.run("recover", way_out)
    aside = {"manifests/toy.toml.dayzero-new": moved[1]["manifests/toy.toml"]} if way_out == "--finish" else {}
    assert read_files(toy.root) == {**moved[way_out == "--finish"], "manifests/toy.toml": mine, **aside}
    assert "no change" in toy.run("recover", way_out).out


def test_a_journal_of_the_first_release_is_finished_only_if_nothing_changed_since(toy, moved):
    cut_short(toy, "full disk")
    (journal,) = toy.folder.glob("cache/work/journal-*")
    first_form = json.dumps({"format": 1, "files": json.loads(journal.read_text())["files"]})
    journal.write_text(first_form)
    toy.manifest.write_bytes(toy.manifest.read_bytes() + EDIT)
    assert "changed since" in toy.run("patch", "status", code=1).err
    toy.manifest.write_bytes(moved[0]["manifests/toy.toml"])
    os.utime(journal, (later := toy.manifest.stat().st_ctime + 1, later))
    toy.run("patch", "status")
    assert read_files(toy.root) == moved[1]


@pytest.mark.parametrize("files", [0, 1])
def test_a_save_that_was_killed_does_not_block_the_next(toy, files):
    repo = Repo(toy.run("patch", "edit", "--json").json["path"])
    repo.commit({"python/sglang/a.py": "a = 1\n"}, "Add a")
    killed(toy, files, "patch", "save")
    repo.commit({"python/sglang/b.py": "b = 1\n"}, "Add b")
    saved = toy.run("patch", "save", "--json").json["patches"]
    assert [patch["action"] for patch in saved] == ["unchanged", "unchanged", "new"]
