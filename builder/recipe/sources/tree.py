"""A source tree on disk, laid out like upstream's repository."""

import os
import re
import shutil
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from builder.recipe.upstreams import KERNEL_OBJECT, Upstream
from builder.support.errors import BadInput

REGULAR = 0o100644
EXECUTABLE = 0o100755
SYMLINK = 0o120000
_VERSION_LINE = re.compile(rb"""^__version__ = (?:version = )?['"]([^'"]+)['"]""", re.MULTILINE)


class FileState(NamedTuple):
    data: bytes  # a link's target, for a symlink
    mode: int = REGULAR


@dataclass(frozen=True)
class SourceTree:
    upstream: Upstream
    root: Path
    kind: Literal["git", "wheel", "image", "folder"]
    identity: str | None  # names the content; None for a folder that may change at any time
    label: str
    commit: str | None = None
    version: str | None = None
    package_only: bool = False  # nothing of the repository but the import package
    package_root: Path | None = None  # where the package is, if not at its usual place under `root`

    @cached_property
    def package_folder(self) -> Path:
        return self.package_root or self.root / self.upstream.package

    def in_package(self, path: str) -> bool:
        return path.startswith(f"{self.upstream.package}/")

    def can_hold(self, path: str) -> bool:
        return not self.package_only or self.in_package(path)

    def locate(self, path: str) -> Path:
        if self.in_package(path):
            return self.package_folder / path[len(self.upstream.package) + 1 :]
        return self.root / path

    @cached_property
    def ignored(self) -> frozenset[Path]:
        """The files and folders that git ignores in a user's checkout. They are no part of the source."""
        if self.kind != "folder":
            return frozenset()
        from builder.recipe.sources.ignored_files import ignored_in

        return ignored_in(self.package_folder if self.package_only else self.root)

    def is_ignored(self, location: Path) -> bool:
        return bool(self.ignored) and not self.ignored.isdisjoint([location, *location.parents])

    def paths(self, package_only: bool) -> list[str]:
        """Of its files and links."""
        top, prefix = (self.package_folder, f"{self.upstream.package}/") if package_only else (self.root, "")
        paths = []
        for folder, folders, files in os.walk(top):
            left_out = self._left_out(folder, [*folders, *files])
            folders[:] = [name for name in folders if name not in left_out]
            start = prefix + f"{os.path.relpath(folder, top)}/".removeprefix("./")
            links = [name for name in folders if os.path.islink(f"{folder}/{name}")]
            paths += [start + name for name in [*files, *links] if name not in left_out]
        return paths

    def _left_out(self, folder: str, names: list[str]) -> set[str]:
        ignored = {name for name in names if Path(folder, name) in self.ignored} if self.ignored else set()
        return {".git", "__pycache__", *ignored}

    def read(self, path: str) -> FileState | None:
        location = self.locate(path)
        if not self.can_hold(path) or self.is_ignored(location):
            return None
        try:
            status = location.lstat()
        except OSError:
            return None
        if stat.S_ISLNK(status.st_mode):
            return FileState(os.fsencode(os.readlink(location)), SYMLINK)
        if not stat.S_ISREG(status.st_mode):
            return None
        return FileState(location.read_bytes(), EXECUTABLE if status.st_mode & stat.S_IXUSR else REGULAR)

    def copy_to(self, folder: Path, changes: Mapping[str, FileState | None] | None = None) -> None:
        """Write a private copy, with changes on top."""
        if self.package_only:
            source, target = (self.package_folder, folder / self.upstream.package)
        else:
            source, target = (self.root, folder)
        shutil.copytree(
            source, target, symlinks=True, ignore=self._left_out, dirs_exist_ok=True, copy_function=shutil.copy
        )
        for name in self.upstream.source_folders if self.package_only else ():
            if (sources := self.package_folder.parent / name).is_dir():
                objects = shutil.ignore_patterns(f"*{KERNEL_OBJECT}")
                shutil.copytree(sources, folder / name, symlinks=True, ignore=objects, copy_function=shutil.copy)
        for path, state in sorted((changes or {}).items(), key=lambda change: change[1] is not None):
            write_state(folder / path, state)


def write_state(location: Path, state: FileState | None) -> None:
    if location.is_dir() and not location.is_symlink():
        shutil.rmtree(location)
    location.unlink(missing_ok=True)
    if state is None:
        return
    location.parent.mkdir(parents=True, exist_ok=True)
    if state.mode == SYMLINK:
        os.symlink(state.data, location)
    else:
        location.write_bytes(state.data)
        location.chmod(state.mode & 0o777)


def version_in(source: bytes | None) -> str | None:
    found = _VERSION_LINE.search(source or b"")
    return found[1].decode(errors="replace") if found else None


def version_of_package(folder: Path) -> str | None:
    file = folder / "_version.py"
    return version_in(file.read_bytes()) if file.is_file() else None


def folder_tree(upstream: Upstream, folder: Path) -> SourceTree:
    """A checkout as it stands, an unpacked wheel, or the package's own folder."""
    for package in (folder / upstream.package, folder / upstream.name, folder):
        if (package / upstream.marker).is_dir():
            package_only = package != folder / upstream.package
            version = version_of_package(package)
            return SourceTree(upstream, folder, "folder", None, str(folder), None, version, package_only, package)
    raise BadInput(
        f"{folder} does not hold {upstream.name}: it has no {upstream.package}/{upstream.marker}/",
        hint=f"name a checkout of {upstream.git}, or the {upstream.name} package's folder",
    )
