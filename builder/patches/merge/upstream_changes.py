"""What upstream changed between two sources. Each answer is worked out only when a patch needs it."""

import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from builder.patches.patched_tree import PatchedTree
from builder.patches.work_repo import WorkRepo
from builder.recipe.sources.tree import FileState, SourceTree
from builder.support.context import Context
from builder.support.files import content_key

Reader = Callable[[str], bytes | None]


class OtherFiles(NamedTuple):
    """The other files of a merge."""

    changed: Callable[[], Sequence[str]]  # those that upstream added or changed
    old: Reader
    new: Reader


def reader_of(tree: PatchedTree) -> Reader:
    return lambda path: state.data if (state := tree.read(path)) else None


def find_renames(gone: Mapping[str, FileState], added: Mapping[str, FileState], context: Context) -> dict[str, str]:
    """As git finds them."""
    # git pairs files that are half alike, which needs sizes within a factor of two.
    sizes = {len(state.data) for state in gone.values()}
    added = {p: new for p, new in added.items() if any(size / 2 <= len(new.data) <= size * 2 for size in sizes)}
    if not (gone and added):
        return {}
    with context.cache.scratch() as folder:
        repo = WorkRepo.create(folder)
        commits = repo.add_commits("", [(gone, "", None, None), ({**dict.fromkeys(gone), **added}, "", None, None)])
        fields = repo.git.diff_tree("-r", "-z", "-M", "-l0", "--name-status", "--diff-filter=R", *commits).split("\0")
    return dict(zip(fields[1::3], fields[2::3], strict=True))


class UpstreamChanges:
    def __init__(self, old: SourceTree, new: SourceTree, wanted: Collection[str], context: Context) -> None:
        """`wanted` are the paths that the series touches."""
        self.old = old
        self.new = new
        self._wanted = wanted
        self._context = context
        self.identity: str | None
        if old.identity and new.identity:
            self.identity = content_key(old.identity, new.identity, old.package_only)
        else:
            self.identity = None

    def _files(self, tree: SourceTree) -> list[str]:
        return sorted(tree.paths(self.old.package_only))

    @cached_property
    def changed(self) -> list[str]:
        """The Python files that are new or different."""
        return [p for p in self._files(self.new) if p.endswith(".py") and self.old.read(p) != self.new.read(p)]

    def _vanished_folder(self, path: str) -> str | None:
        folder = posixpath.dirname(path)
        while folder and not self.old.locate(f"{folder}/").is_dir():
            folder = posixpath.dirname(folder)
        return folder if folder and not self.new.locate(f"{folder}/").is_dir() else None

    @cached_property
    def _renames(self) -> dict[str, str]:
        gone = {path for path in self._wanted if self.old.read(path) and not self.new.read(path)}
        folders = {self._vanished_folder(path) for path in self._wanted if not self.old.read(path)}
        prefixes = tuple(sorted(f"{folder}/" for folder in folders if folder))
        key = content_key(self.identity, sorted(gone), prefixes)
        cache = self._context.cache
        if self.identity and (known := cache.recall("renames", key)) is not None:
            return dict(known)
        before = self._files(self.old)
        gone |= {path for path in before if path.startswith(prefixes)}
        sides = ((self.old, gone), (self.new, set(self._files(self.new)) - set(before)))
        states = [{path: state for path in sorted(paths) if (state := tree.read(path))} for tree, paths in sides]
        found = find_renames(states[0], states[1], self._context)
        if self.identity:
            cache.remember("renames", key, found)
        return found

    def home_of(self, path: str) -> str:
        """Where that file now is, or where a new file of that folder now belongs."""
        if self.old.read(path):
            return path if self.new.read(path) else self._renames.get(path, path)
        if not (folder := self._vanished_folder(path)):
            return path
        inside = {old.removeprefix(folder): new for old, new in self._renames.items() if old.startswith(f"{folder}/")}
        homes = (
            new.removesuffix(rest) if new.endswith(rest) else posixpath.dirname(new) for rest, new in inside.items()
        )
        votes = [*Counter(homes).most_common(2), ("", 0), ("", 0)]
        return votes[0][0] + path.removeprefix(folder) if votes[0][1] > votes[1][1] else path
