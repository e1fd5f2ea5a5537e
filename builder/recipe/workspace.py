"""A workspace: any folder with manifests/ and patches/."""

import os
from pathlib import Path
from typing import NamedTuple

from builder.recipe.manifest import Manifest
from builder.recipe.manifest_reader import load_manifest
from builder.recipe.shipped import shipped_root
from builder.support.errors import BadInput
from builder.support.files import write_atomic
from builder.support.suggest import did_you_mean

DEFAULT_MANIFEST = "glm-5.2-mi355x"
_FOLDERS = ("manifests", "patches", "dockerfiles")


class Workspace(NamedTuple):
    root: Path
    is_read_only: bool = False  # the shipped recipes, used from outside any workspace

    def manifest_paths(self) -> list[Path]:
        return sorted((self.root / "manifests").glob("*.toml"))

    def load(self, name_or_path: str | None = None) -> Manifest:
        names = {path.stem: path for path in self.manifest_paths()}
        if name_or_path is None:
            if DEFAULT_MANIFEST not in names and len(names) != 1:
                raise BadInput(
                    f"{self.root / 'manifests'} has no default manifest",
                    details=names,
                    hint="name one" if names else "run: dayzero init",
                )
            name_or_path = DEFAULT_MANIFEST if DEFAULT_MANIFEST in names else next(iter(names))
        if os.path.isfile(name_or_path):
            return load_manifest(Path(os.path.abspath(name_or_path)), self.root)
        if os.path.isfile(self.root / name_or_path):
            return load_manifest(self.root / name_or_path, self.root)
        name = name_or_path.removesuffix(".toml")
        if name not in names:
            raise BadInput(
                f"there is no manifest {name_or_path!r} in {self.root / 'manifests'}",
                hint=did_you_mean(name, names),
            )
        return load_manifest(names[name], self.root)

    def dockerfile(self, name: str) -> Path:
        own = self.root / "dockerfiles" / name
        return own if own.is_file() else shipped_root() / "dockerfiles" / name

    def require_writable(self) -> None:
        if self.is_read_only:
            raise BadInput("this command changes a workspace, and there is none here", hint="run: dayzero init")


def _is_workspace(folder: Path) -> bool:
    return (folder / "manifests").is_dir() and (folder / "patches").is_dir()


def find_workspace(folder: str | Path | None = None, manifest: str | None = None) -> Workspace:
    """The named folder; else the workspace around the manifest file or the current folder; else ours."""
    if folder is not None:
        root = Path(os.path.abspath(folder))
        if not (root / "manifests").is_dir():
            raise BadInput(f"{root} is not a workspace: it has no manifests/", hint=f"run: dayzero init {root}")
        return Workspace(root)
    starts = [Path(os.path.abspath(manifest)).parent] if manifest and os.path.isfile(manifest) else []
    for start in [*starts, Path.cwd()]:
        for candidate in [start, *start.parents]:
            if _is_workspace(candidate):
                return Workspace(candidate)
    return Workspace(shipped_root(), is_read_only=True)


def init_workspace(root: Path) -> list[Path]:
    """Copy our recipes out, and return what was written. A file that differs is never replaced."""
    source = shipped_root()
    files = [
        path.relative_to(source)
        for folder in _FOLDERS
        for path in sorted((source / folder).rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    ]
    existing = [name for name in files if (root / name).exists()]
    if changed := [str(name) for name in existing if (root / name).read_bytes() != (source / name).read_bytes()]:
        raise BadInput(f"{root} already has files that differ from ours", details=changed, hint="name a new folder")
    written = [name for name in files if name not in existing]
    for name in written:
        write_atomic(root / name, (source / name).read_bytes())
    return written


def init(folder: str | Path = ".") -> list[Path]:
    """Make a workspace with the shipped recipes. Returns the files that were written."""
    return init_workspace(Path(folder).absolute())
