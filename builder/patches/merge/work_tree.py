"""Where a conflict waits for a person: an ordinary git work tree, as `git cherry-pick` would leave it."""

import os
import re
import shutil
from pathlib import Path

import msgspec
from msgspec import Struct

from builder.patches.merge.commit_merge import MergedCommit, identity_of
from builder.patches.merge.resolutions import Resolution, ResolutionStore
from builder.patches.patched_tree import AppliedCommit, Changes, PatchedTree
from builder.patches.work_repo import BRANCH, WorkRepo
from builder.recipe.sources.tree import REGULAR, FileState, write_state
from builder.support.context import Context
from builder.support.files import readable_json, write_atomic
from builder.support.formats import read_stored

MARKER = re.compile(rb"^(<{7}|>{7}) ", re.MULTILINE)
_RECORD = ".git/dayzero-conflicts.json"


class _Open(Struct):
    key: str
    text: bytes
    upstream: bytes | None


class _Record(Struct):
    format: int
    patch: str
    merged: str  # the tree with all that did merge
    files: dict[str, _Open]
    settled: list[str]  # those of them that no person was asked about


def commit_of(repo: WorkRepo, tree: PatchedTree, package_only: bool, context: Context) -> str:
    start = repo.add_tree(tree.tree, package_only, context)
    return repo.add_commits(start, [(tree.changes, "Earlier patches", None, None)])[0] if tree.changes else start


def _leave_unmerged(repo: WorkRepo, merged: MergedCommit) -> None:
    lines = []
    for path, conflict in merged.conflicts.items():
        kept = conflict.sides.upstream or conflict.sides.patch
        write_state(repo.path / path, FileState(conflict.text or b"", kept.mode if kept else REGULAR))
        lines.append(f"0 {'0' * 40}\t{path}")
        for stage, state in enumerate(conflict.sides, 1):
            if state:
                (blob := repo.path / ".git" / "blob").write_bytes(state.data)
                lines.append(f"{state.mode:o} {repo.git.hash_object('-w', '--no-filters', blob)} {stage}\t{path}")
    (entries := repo.path / ".git" / "entries").write_bytes("\0".join([*lines, ""]).encode(errors="surrogateescape"))
    with entries.open("rb") as stream:
        repo.git.update_index("-z", "--index-info", istream=stream)


def make_work_tree(
    folder: Path, old: PatchedTree, commit: AppliedCommit, before: PatchedTree, merged: MergedCommit, context: Context
) -> str:
    """`old` is what the commit was made on, and `before` what it is to go on. Returns the commit of `before`."""
    repo = WorkRepo.create(folder)
    about = commit.commit
    repo.check_out(parent := commit_of(repo, before, old.tree.package_only, context))
    for path, state in sorted(merged.changes.items(), key=lambda change: change[1] is not None):
        write_state(folder / path, state)
    if merged.changes:
        repo.git.update_index("--add", "--remove", "--", *merged.changes)
    tree = repo.git.write_tree()
    if merged.conflicts:
        _leave_unmerged(repo, merged)
        made_on = ({path: old.read(path) for path in commit.changes}, "What the patch was made on", None, None)
        picked = repo.add_commits("", [made_on, (commit.changes, about.message, about.author, about.date)])[1]
        (folder / ".git" / "CHERRY_PICK_HEAD").write_text(f"{picked}\n")
        (folder / ".git" / "MERGE_MSG").write_bytes(f"{about.message}\n".encode(errors="replace"))
    files = {
        path: _Open(each.key, each.text or b"", each.sides.upstream and each.sides.upstream.data)
        for path, each in {**merged.settled, **merged.conflicts}.items()
    }
    write_atomic(
        folder / _RECORD,
        readable_json(msgspec.to_builtins(_Record(1, identity_of(commit), tree, files, list(merged.settled)))),
    )
    repo.close()
    return parent


def _holds_own_work(folder: Path, is_resolved: bool) -> bool:
    """Whether a person has put more into it than the resolution: a stash, a branch, a tag, a commit or a new file."""
    from git import GitCommandError

    git = WorkRepo(folder).git
    try:
        refs = git.for_each_ref("--format=%(refname)").split()
        untracked = git.ls_files("--others", "--exclude=__pycache__/").splitlines()
        has_commits = not is_resolved and "commit" in git.reflog("--format=%gs")
    except GitCommandError:
        return True
    has_refs = any(ref != f"refs/heads/{BRANCH}" and not ref.startswith("refs/dayzero/") for ref in refs)
    return has_refs or has_commits or bool(untracked) or (folder / ".git" / "worktrees").exists()


def remove_work_tree(folder: Path, context: Context, *, is_resolved: bool) -> None:
    """One that holds somebody's own work is moved aside instead."""
    if (folder / _RECORD).is_file() and _holds_own_work(folder, is_resolved):
        kept = context.cache.root / "work" / "kept" / f"{folder.name}-{os.urandom(4).hex()}"
        kept.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(kept)
        context.progress.say(f"the work tree holds stashes, branches, commits or files of yours; it is kept as {kept}")
    else:
        shutil.rmtree(folder, ignore_errors=True)


def learn(folder: Path, remembered: ResolutionStore, *, is_finished: bool) -> None:
    """From work that is not finished, only the files whose markers a person has plainly replaced."""
    if not (folder / _RECORD).is_file():
        return
    record = read_stored(folder / _RECORD, _Record, newest=1, hint="remove it")
    repo = WorkRepo(folder)
    edited: Changes = {}
    before: Changes = {}
    if is_finished:
        tree = repo.git.write_tree()
        edited = repo.changes_between(record.merged, tree)
        before = repo.changes_between(tree, record.merged)
    repo.close()
    others = {
        p: ((was := before[p]) and was.data, now and now.data) for p, now in edited.items() if p not in record.files
    }
    for path, conflict in record.files.items():
        resolved = (folder / path).read_bytes() if (folder / path).is_file() else None
        was_left_open = bool(MARKER.search(conflict.text)) and resolved not in (None, conflict.upstream)
        is_by_hand = path in edited if path in record.settled else is_finished or was_left_open
        if is_by_hand and not MARKER.search(resolved or b""):
            remembered.keep(conflict.key, Resolution(conflict.text, resolved, others, record.patch))
