"""Working out which folder a patch's paths start from: the repository's root, or somewhere inside."""

import posixpath
from collections.abc import Callable
from typing import NamedTuple

from builder.patches.hunks import HunkMismatch, apply_hunks
from builder.patches.model import Commit, FileChange, Patch
from builder.patches.reach import is_known_outside_package
from builder.recipe.sources.tree import FileState, SourceTree
from builder.support.errors import BadInput
from builder.support.files import stays_inside

_EXISTS = 2
_KNOWN_OUTSIDE = 3
_APPLIES = 4
_MOST_STRIPPED = 4


class Anchor(NamedTuple):
    strip: int
    prefix: str

    def path(self, spelled: str) -> str | None:
        parts = [part for part in spelled.split("/") if part][self.strip :]
        return self.prefix + "/".join(part for part in parts if part != ".") if parts else None

    def paths(self, change: FileChange) -> tuple[str | None, str | None]:
        old, new = (self.path(side) if side else None for side in (change.old_path, change.new_path))
        if old and new and not change.is_git:  # `diff -u x.py.orig x.py` and `diff -u x.py x.py.new` are no renames
            old = new = old if new.startswith(old) else new
        return old, new


def refuse_escapes(patch: Patch) -> None:
    for commit in patch.commits:
        for change in commit.changes:
            for spelled in filter(None, (change.old_path, change.new_path)):
                if spelled.startswith("/") or not stays_inside(
                    "/".join(p for p in spelled.split("/") if p not in ("", "."))
                ):
                    raise BadInput(
                        f"{patch.path} names {spelled!r}, which leaves the source tree",
                        hint="make the patch from the repository's root, with relative paths",
                    )


def _possible_anchors(patch: Patch, commit: Commit, tree: SourceTree) -> list[Anchor]:
    """git's own reading comes first."""
    folders = tree.upstream.package.split("/")
    prefixes = ["".join(f"{folder}/" for folder in folders[:depth]) for depth in range(len(folders) + 1)]
    if tree.upstream.marker:
        prefixes.append(f"{tree.upstream.package}/{tree.upstream.marker}/")
    spelled = [side for change in commit.changes for side in (change.old_path, change.new_path) if side]
    if patch.strip is not None:
        strips = [patch.strip]
    elif all(change.is_git for change in commit.changes) and all(side[:2] in ("a/", "b/") for side in spelled):
        strips = [1]
    else:
        strips = [1, 0, *range(2, _MOST_STRIPPED + 1)]
    anchors = [Anchor(strip, prefix) for strip in strips for prefix in prefixes]
    return [anchor for anchor in anchors if all(map(anchor.path, spelled))]


def _fit(
    anchor: Anchor, change: FileChange, patch: Patch, tree: SourceTree, read: Callable[[str], FileState | None]
) -> float:
    """How well a change fits the tree under this anchor, from 0 to _APPLIES."""
    old, new = anchor.paths(change)
    path = old or new or ""
    if not tree.can_hold(path):
        # Any path at all lies outside the package once `python/` is put before it, so that proves nothing.
        return _KNOWN_OUTSIDE if is_known_outside_package(path) and not anchor.prefix else 0
    if old and (state := read(old)):
        try:
            apply_hunks(state.data, change.hunks, patch_had_crlf=patch.had_crlf)
        except HunkMismatch:
            return _EXISTS
        return _APPLIES
    # A new file belongs where the most of its own folders already exist.
    folder = posixpath.dirname(path)
    while folder and not tree.locate(f"{folder}/").is_dir():
        folder = posixpath.dirname(folder)
    own_depth = folder.count("/") + bool(folder) - anchor.prefix.count("/")
    if own_depth <= 0:
        return 0.1
    return (0.5 if old else 1) + min(own_depth, 9) / 10


def find_anchor(patch: Patch, commit: Commit, tree: SourceTree, read: Callable[[str], FileState | None]) -> Anchor:
    """The reading of the paths that fits the tree best; git's own reading wins a tie."""
    anchors = _possible_anchors(patch, commit, tree)
    if not anchors:
        raise BadInput(f"{patch.path}: -p{patch.strip} leaves nothing of its paths", hint="correct the series file")
    best = anchors[0]
    best_fit = -1.0
    for anchor in anchors:
        total = sum(_fit(anchor, change, patch, tree, read) for change in commit.changes)
        if total > best_fit:
            best = anchor
            best_fit = total
        if total == _APPLIES * len(commit.changes):
            break
    return best
