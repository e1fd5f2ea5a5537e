"""How a source of sglang or aiter differs from what a base holds."""

import hashlib
import io
import os
import posixpath
import re
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from builder.oci.filesystem import FileNode, LayerStack
from builder.patches.reach import is_aiter_kernel, reach_of
from builder.recipe.sources.tree import REGULAR, SYMLINK, FileState, SourceTree
from builder.support.files import sha256

_BINARY = re.compile(r".*\.(so(\.\d+)*|o|a|pyd|dylib)")
# What a build leaves among the sources. Where the base is a git checkout, anything that it does not track is, too.
_GENERATED = re.compile(r".*/(_version\.py|\w+_pb2\w*\.pyi?)|aiter/(install_mode|jit/(build|flydsl_cache)/.*)")
_FOR_A_COMPILER = re.compile(
    r".*\.(cuh?|h|hpp|c|cc|cpp|hip|inl|rs|proto|cmake)|.*/(CMakeLists\.txt|Cargo\.\w+)|sgl-kernel/.*\.py"
)
_NEVER_SOURCE = ("__pycache__", ".git", ".DS_Store", ".mypy_cache", ".ruff_cache", ".pytest_cache")
_BUILT_OR_FOREIGN = ("build", "target", "node_modules", "3rdparty", "aiter_meta", "site-packages")
_KERNEL_FOLDERS = ("csrc", "hsa", "gradlib")


def _files_under(folder: Path, prefix: str, enters: Callable[[str], bool]) -> Iterator[str]:
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if entry.name not in _NEVER_SOURCE]
    for entry in entries:
        if not entry.is_dir(follow_symlinks=False):
            yield prefix + entry.name
        elif enters(prefix + entry.name):
            yield from _files_under(Path(entry), f"{prefix}{entry.name}/", enters)


def _is_same(state: FileState, node: FileNode | None) -> bool:
    if node is None or node.entry is None:
        return False
    if state.mode == SYMLINK:
        return node.entry.link.encode(errors="surrogateescape") == state.data
    return node.entry.sha256 == sha256(state.data) and (state.mode == REGULAR or bool(node.entry.mode & 0o100))


def _blob_id(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data), usedforsecurity=False).hexdigest()


@dataclass
class SourceDifference:
    """Paths are those of the repository. The image must have been read whole."""

    tree: SourceTree
    filesystem: LayerStack
    package: str  # its folder in the base
    changes: dict[str, FileState | None] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # the source's own binaries
    kept: list[str] = field(default_factory=list)  # the base's built files

    def __post_init__(self) -> None:
        self.filesystem.take_in(self.folders.values())
        for top, place in self.folders.items():
            self._compare(top, place)

    @cached_property
    def _checkout(self) -> str | None:
        checkout = self.package.removesuffix(f"/{self.tree.upstream.package}")
        return None if checkout == self.package or checkout.endswith("-packages") else checkout

    @cached_property
    def folders(self) -> dict[str, str]:
        """Those that a server reads, each with its place in the base."""
        folders = {self.tree.upstream.package: self.package}
        above = posixpath.dirname(self.package)
        kernels = next((root for root in (above, f"{above}/aiter_meta") if self.filesystem.find(f"{root}/csrc")), None)
        if self.tree.upstream.name == "aiter" and kernels and not self.tree.package_only:
            folders |= {top: f"{kernels}/{top}" for top in _KERNEL_FOLDERS if (self.tree.root / top).is_dir()}
        return folders

    def place_of(self, path: str) -> str:
        top = next(top for top in self.folders if path.startswith(f"{top}/"))
        return self.folders[top] + path.removeprefix(top)

    @cached_property
    def tracked(self) -> Mapping[str, str] | None:
        """git's id of each file of the base's commit, which upstream's Dockerfile edits afterwards."""
        index = self.filesystem.read(f"{self._checkout}/.git/index") if self._checkout else None
        if not index:
            return None
        from git.index.fun import read_cache

        try:
            return {str(path): entry.hexsha for (path, _), entry in read_cache(io.BytesIO(index))[1].items()}
        except (AssertionError, ValueError, struct.error):
            return None

    def _compare(self, top: str, place: str) -> None:
        there = {
            top + path.removeprefix(place): node for path, node in self.filesystem.walk(place) if not node.is_folder
        }
        for path in sorted(_files_under(self.tree.locate(f"{top}/"), f"{top}/", lambda _: True)):
            if _BINARY.fullmatch(path) or (
                path.startswith("aiter/") and _GENERATED.fullmatch(path) and "/jit/" in path
            ):
                self.left_out.append(path)
            elif (state := self.tree.read(path)) and not _is_same(state, there.pop(path, None)):
                self.changes[path] = state
        for path in sorted(path for path in there if "/__pycache__/" not in path):
            is_built = _BINARY.fullmatch(path) or _GENERATED.fullmatch(path)
            is_not_packaged = self.tree.package_only and reach_of(self.tree.upstream, path) == "compiled"
            if is_built or is_not_packaged or (self.tracked is not None and path not in self.tracked):
                self.kept.append(path)
            else:
                self.changes[path] = None

    def _is_compiled_outside(self, path: str) -> bool:
        is_laid = path.startswith(tuple(f"{top}/" for top in self.folders))
        is_foreign = not set(_BUILT_OR_FOREIGN).isdisjoint(path.split("/"))
        return not is_laid and not is_foreign and reach_of(self.tree.upstream, path) == "compiled"

    def compiled_inside(self) -> list[str]:
        upstream = self.tree.upstream
        return [p for p in self.changes if reach_of(upstream, p) == "compiled" and not is_aiter_kernel(upstream, p)]

    def compiled_outside(self) -> list[str] | None:
        """The sources of what the base has compiled that differ; None if one side lacks them."""
        if self.tree.package_only:
            return None
        found = _files_under(self.tree.root, "", lambda folder: self._is_compiled_outside(f"{folder}/"))
        states = {p: self.tree.read(p) for p in found if _FOR_A_COMPILER.fullmatch(p) and self._is_compiled_outside(p)}
        if self._checkout is None:
            return None if states else []
        ours = {path: _blob_id(state.data) for path, state in states.items() if state}
        theirs = self.tracked
        if theirs is None:
            theirs = self._sources_in_the_base(self._checkout, ours)
        compiled = {path for path in theirs if _FOR_A_COMPILER.fullmatch(path) and self._is_compiled_outside(path)}
        return sorted(path for path in compiled | ours.keys() if ours.get(path) != theirs.get(path))

    def _sources_in_the_base(self, checkout: str, ours: Collection[str]) -> dict[str, str]:
        """git's id of each, for a checkout that has no index."""
        found = {}
        for place, node in self.filesystem.walk(checkout):
            path = place.removeprefix(f"{checkout}/")
            # hipify's output cannot be told from a source.
            if _FOR_A_COMPILER.fullmatch(path) and (path in ours or "hip" not in path):
                found[path] = _blob_id(node.read() or b"")
        return found
