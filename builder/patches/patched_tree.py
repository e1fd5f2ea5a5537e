"""Applying a series in memory, exactly or not at all. The source tree is never written to."""

import posixpath
import tempfile
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from builder.patches.hunks import HunkMismatch, apply_hunks
from builder.patches.model import Commit, FileChange, Patch
from builder.patches.path_anchor import Anchor, find_anchor, refuse_escapes
from builder.recipe.sources.repos import git_in
from builder.recipe.sources.tree import EXECUTABLE, REGULAR, SYMLINK, FileState, SourceTree
from builder.support.errors import BadInput, CheckFailed
from builder.support.files import content_key, sha256, stays_inside

Changes = Mapping[str, FileState | None]


class DoesNotApply(CheckFailed):
    pass


@dataclass(frozen=True)
class AppliedCommit:
    commit: Commit
    anchor: Anchor
    changes: Changes
    absent: tuple[str, ...]  # paths that this kind of source cannot hold, such as a wheel's tests


class AppliedPatch(NamedTuple):
    patch: Patch
    commits: tuple[AppliedCommit, ...]

    @property
    def absent(self) -> list[str]:
        return sorted({path for commit in self.commits for path in commit.absent})

    @property
    def paths(self) -> list[str]:
        return sorted({path for commit in self.commits for path in (*commit.changes, *commit.absent)})


@dataclass(frozen=True)
class PatchedTree:
    tree: SourceTree
    applied: tuple[AppliedPatch, ...] = ()
    changes: Changes = field(default_factory=dict)

    def read(self, path: str) -> FileState | None:
        return self.changes[path] if path in self.changes else self.tree.read(path)

    @property
    def identity(self) -> str | None:
        states = {path: state and (sha256(state.data), state.mode) for path, state in self.changes.items()}
        return content_key(self.tree.identity, states) if self.tree.identity else None

    def changed(self, changes: Changes) -> "PatchedTree":
        return PatchedTree(self.tree, self.applied, {**self.changes, **changes})

    def with_patch(self, patch: Patch) -> "PatchedTree":
        refuse_escapes(patch)
        state = self
        commits = []
        for commit in patch.commits:
            commits.append(_apply_commit(state, patch, commit))
            state = state.changed(commits[-1].changes)
        return PatchedTree(self.tree, (*self.applied, AppliedPatch(patch, tuple(commits))), state.changes)

    def with_patches(self, patches: Iterable[Patch]) -> "PatchedTree":
        patched = self
        for patch in patches:
            patched = patched.with_patch(patch)
        return patched


def apply_series(tree: SourceTree, patches: Iterable[Patch]) -> PatchedTree:
    return PatchedTree(tree).with_patches(patches)


def _source_of(
    change: FileChange,
    old: str | None,
    new: str | None,
    before: PatchedTree,
    written: Mapping[str, FileState | None],
    vacated: Collection[str | None],
) -> FileState | None:
    """What a change starts from. Raises if its paths do not fit the tree."""
    tree = before.tree
    if not all(tree.can_hold(path) for path in (old, new) if path):
        raise HunkMismatch(f"it moves to or from outside the package, which this {tree.kind} lacks; use --source git")
    source = None
    if old is not None:
        # git's renames and copies read the tree as it was, so that two files can swap names.
        source = written[old] if old == new and old in written else before.read(old)
        if source is None and not _creates_silently(change):
            raise HunkMismatch(_where_did_it_go(tree, old))
    if new and new != old and (written.get(new) or (new not in vacated and before.read(new))):
        raise HunkMismatch("the patch creates it, and it already exists")
    return source


def _apply_commit(before: PatchedTree, patch: Patch, commit: Commit) -> AppliedCommit:
    tree = before.tree
    anchor = find_anchor(patch, commit, tree, before.read)
    written: dict[str, FileState | None] = {}
    removed: set[str] = set()
    absent: list[str] = []
    pairs = [(change, *anchor.paths(change)) for change in commit.changes]
    vacated = {old for change, old, new in pairs if old != new and not change.is_copy}
    for change, old, new in pairs:
        paths = list(dict.fromkeys(filter(None, (old, new))))
        if not any(map(tree.can_hold, paths)):
            absent += paths
            continue
        for path in paths:
            _refuse_links_above(before, written, patch, path)
        try:
            source = _source_of(change, old, new, before, written, vacated)
            result = _apply_change(source, change, patch)
        except HunkMismatch as mismatch:
            raise DoesNotApply(
                f"{patch.path} does not apply to {tree.upstream.name} {tree.label}",
                details=[f"{paths[0]}: {mismatch.details[0]}", *mismatch.details[1:]],
                hint="pin the source that it was made for, then move on with: dayzero rebase",
            ) from None
        if old and old != new and not change.is_copy:
            removed.add(old)
        if new:
            _refuse_escaping_link(patch, new, result)
            written[new] = result
    return AppliedCommit(commit, anchor, {**dict.fromkeys(sorted(removed)), **written}, tuple(absent))


def _creates_silently(change: FileChange) -> bool:
    """`diff -N` may name both sides of a new file."""
    return not change.is_git and all(hunk.old_start == 0 for hunk in change.hunks)


def _apply_change(source: FileState | None, change: FileChange, patch: Patch) -> FileState:
    data = source.data if source else b""
    had_crlf = patch.had_crlf
    data = _apply_binary(source, change) if change.binary else apply_hunks(data, change.hunks, patch_had_crlf=had_crlf)
    if change.new_path is None and data:
        raise HunkMismatch("the patch deletes it, and it holds more than the patch expects")
    mode = change.new_mode or (source.mode if source else REGULAR)
    return FileState(data, mode if mode == SYMLINK else EXECUTABLE if mode & 0o100 else REGULAR)


def _apply_binary(source: FileState | None, change: FileChange) -> bytes:
    if source is None:
        kind = b"new file mode 100644\n"
    elif change.new_path:
        kind = b""
    else:
        kind = b"deleted file mode 100644\n"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        git = git_in(folder)
        git.init("--quiet", "--template=")  # or git would look for a repository above the folder
        if source:
            (folder / "file").write_bytes(source.data)
        (folder / "patch").write_bytes(b"diff --git a/file b/file\n" + kind + (change.binary or b"") + b"\n")
        status, _, complaint = git.apply("patch", with_extended_output=True, with_exceptions=False)
        if status:
            raise HunkMismatch("the binary change is not for this content", complaint.splitlines()[:1])
        return (folder / "file").read_bytes() if change.new_path else b""


def _refuse_links_above(before: PatchedTree, written: Changes, patch: Patch, path: str) -> None:
    folder = posixpath.dirname(path)
    while folder:
        state = written.get(folder) or before.read(folder)
        if state and state.mode == SYMLINK:
            raise BadInput(
                f"{patch.path} reaches {path} through the symlink {folder}, which may leave the source tree",
                hint="name the file by its real path",
            )
        folder = posixpath.dirname(folder)


def _refuse_escaping_link(patch: Patch, path: str, state: FileState) -> None:
    target = state.data.decode(errors="replace") if state.mode == SYMLINK else None
    if target is not None and not stays_inside(posixpath.normpath(posixpath.join(posixpath.dirname(path), target))):
        raise BadInput(
            f"{patch.path} makes {path} a symlink to {target!r}, which leaves the source tree",
            hint="link inside the tree",
        )


def _where_did_it_go(tree: SourceTree, path: str) -> str:
    name = posixpath.basename(path)
    namesakes = [file for file in tree.package_folder.rglob("*") if file.name == name]
    if len(namesakes) == 1:
        return f"there is no such file; it may have moved to {namesakes[0].parent.relative_to(tree.package_folder)}/"
    return "there is no such file"
