"""Finding sglang and aiter inside an image, and taking their sources from it."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from builder.errors import CheckFailed
from builder.oci.filesystem import FileNode
from builder.oci.model import Image, hex_of
from builder.recipe.upstreams import AITER, Upstream
from builder.sources.image_files import ImageFilesystem
from builder.sources.tree import (
    EXECUTABLE,
    REGULAR,
    SYMLINK,
    FileState,
    SourceTree,
    version_in,
    version_of_package,
    write_state,
)
from builder.support.context import Context
from builder.support.files import content_key
from builder.support.seals import sealed_folder

_NEVER_IMPORTED = re.compile(r"/(\.cache|tmp)/")


@dataclass(frozen=True)
class Installed:
    path: str  # of the import package, with symlinks resolved
    commit: str | None
    version: str | None


def _candidates(filesystem: ImageFilesystem, upstream: Upstream) -> list[str]:
    official = filesystem.resolve(upstream.official_path)
    return sorted(
        path
        for path, node in filesystem.walk()
        if path.endswith(f"/{upstream.name}")
        and upstream.marker in node.children
        and (path == official or ("__init__.py" in node.children and not _NEVER_IMPORTED.search(path)))
    )


def _checkout_of(upstream: Upstream, package: str) -> str:
    return package.removesuffix(f"/{upstream.package}")


def _is_whole(filesystem: ImageFilesystem, upstream: Upstream, package: str) -> bool:
    """Whether we have read down to the layer that put the package there, not just one that changed it."""
    anchors = [f"{package}/configs/tuned_fmoe.csv" if upstream is AITER else f"{package}/__init__.py"]
    git = f"{_checkout_of(upstream, package)}/.git"
    if filesystem.find(f"{git}/index"):
        anchors.append(f"{git}/description")  # a later `git checkout` rewrites the index, never this
    return all(map(filesystem.find, anchors))


def locate_packages(
    filesystem: ImageFilesystem, upstreams: Sequence[Upstream], told: Mapping[str, str], name: str
) -> dict[str, Installed]:
    """Read layers, newest first, until each package is found. `told` holds paths that the manifest gives."""

    def places(upstream: Upstream) -> list[str]:
        if upstream.name not in told:
            return _candidates(filesystem, upstream)
        path = filesystem.resolve(told[upstream.name])
        return [path] if filesystem.find(f"{path}/{upstream.marker}") else []

    def is_found(upstream: Upstream) -> bool:
        return any(_is_whole(filesystem, upstream, path) for path in places(upstream))

    while not all(map(is_found, upstreams)) and filesystem.read_deeper():
        pass
    found = {}
    for upstream in upstreams:
        paths = places(upstream)
        if len(paths) != 1:
            raise CheckFailed(
                f"{name} holds {len(paths) or 'no'} {'copies' if paths else 'copy'} of {upstream.name}"
                + (f" at {told[upstream.name]}" if upstream.name in told else ""),
                details=paths,
                hint=f"use a ROCm sglang image, or set base.{upstream.name}_path to the package that its Python imports",
            )
        version = version_in(filesystem.read(f"{paths[0]}/_version.py"))
        found[upstream.name] = Installed(paths[0], _head_commit(filesystem, _checkout_of(upstream, paths[0])), version)
    return found


def _head_commit(filesystem: ImageFilesystem, checkout: str) -> str | None:
    def read(name: str) -> str:
        return (filesystem.read(f"{checkout}/.git/{name}") or b"").decode(errors="replace").strip()

    head = read("HEAD")
    if head.startswith("ref: "):
        packed = {line[41:]: line[:40] for line in read("packed-refs").splitlines()}
        head = read(head[5:]) or packed.get(head[5:], "")
    return head if re.fullmatch(r"[0-9a-f]{40}", head) else None


def state_of(node: FileNode) -> FileState | None:
    if node.entry and node.entry.kind == "symlink":
        return FileState(node.entry.link.encode(errors="surrogateescape"), SYMLINK)
    data = node.read()
    if node.entry is None or data is None:
        return None
    return FileState(data, EXECUTABLE if node.entry.mode & 0o100 else REGULAR)


def image_tree(upstream: Upstream, image: Image, name: str, told: Mapping[str, str], context: Context) -> SourceTree:
    def fill(folder: Path) -> None:
        filesystem = ImageFilesystem(image, context)
        installed = locate_packages(filesystem, [upstream], told, name)[upstream.name]
        for path, node in filesystem.walk(installed.path):
            if state := state_of(node):
                write_state(folder / upstream.package / posixpath.relpath(path, installed.path), state)
        above = posixpath.dirname(installed.path)
        for headers in upstream.header_folders:
            for path, node in filesystem.walk(f"{above}/{headers}"):
                if (data := node.read()) is not None:
                    write_state(folder / posixpath.relpath(path, above), FileState(data))
        (folder / ".commit").write_text(installed.commit or "")

    identity = f"image-{content_key(hex_of(image.digest), upstream, told.get(upstream.name))}"
    root = sealed_folder(context, "trees", identity, fill)
    version = version_of_package(root / upstream.package)
    commit = (root / ".commit").read_text() or None
    return SourceTree(upstream, root, "image", identity, f"{version or ''} in {name}".strip(), commit, version, True)
