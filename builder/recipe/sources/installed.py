"""Finding sglang and aiter inside an image, and taking their sources from it."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from builder.oci.filesystem import FileNode
from builder.oci.model import Image
from builder.recipe.sources.base_python import python_of
from builder.recipe.sources.image_files import ImageFilesystem
from builder.recipe.sources.tree import (
    EXECUTABLE,
    REGULAR,
    SYMLINK,
    FileState,
    SourceTree,
    version_in,
    version_of_package,
    write_state,
)
from builder.recipe.upstreams import AITER, KERNEL_OBJECT, Upstream, installed_package
from builder.support.context import Context
from builder.support.errors import CheckFailed
from builder.support.files import content_key, hex_of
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

    # Only a layer with one of these can complete a package, and looking costs a replay of all that was read.
    anchors = ("/.git/description", "/configs/tuned_fmoe.csv", *(f"/{each.name}/__init__.py" for each in upstreams))
    anchors += tuple(f"/{part}" for path in told.values() for part in ("__init__.py", *path.split("/")[1:]))
    is_done = filesystem.layers_read > 0 and all(map(is_found, upstreams))
    while not is_done and filesystem.read_deeper():
        is_done = filesystem.deepest_lists(anchors) and all(map(is_found, upstreams))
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


def refuse_older_copies(filesystem: ImageFilesystem, upstreams: Sequence[Upstream], name: str) -> int:
    """Look for another copy in the older layers that need no download. Returns how many layers stay unread."""
    anchors = tuple(f"/{upstream.name}/__init__.py" for upstream in upstreams)
    may_have_one = False
    while upstreams and filesystem.read_deeper_at_hand():
        may_have_one = may_have_one or filesystem.deepest_lists(anchors)
    if may_have_one:
        locate_packages(filesystem, upstreams, {}, name)
    return len(filesystem.image.layers) - filesystem.layers_read if upstreams else 0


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


def package_tree(package: str, image: Image, name: str, others: Sequence[str], context: Context) -> SourceTree | None:
    """An installed package's own files; None if there is none. `others` will be wanted too, so one reading serves all."""

    def fill(folder: Path) -> None:
        filesystem = ImageFilesystem(image, context, packages=[package, *others], whole=True)
        python = python_of(filesystem)
        if python and (installed := python.folder_of(package)):
            for path, node in filesystem.walk(installed):
                if state := state_of(node):
                    write_state(folder / upstream.package / posixpath.relpath(path, installed), state)
            owner = python.owner_of(package)
            (folder / ".version").write_text(owner.version if owner else "")

    upstream = installed_package(package)
    identity = f"image-{content_key(hex_of(image.digest), package)}"
    root = sealed_folder(context, "trees", identity, fill)
    if not (root / upstream.package).is_dir():
        return None
    version = (root / ".version").read_text() or None
    return SourceTree(upstream, root, "image", identity, f"{version or ''} in {name}".strip(), None, version, True)


def image_tree(upstream: Upstream, image: Image, name: str, told: Mapping[str, str], context: Context) -> SourceTree:
    def fill(folder: Path) -> None:
        filesystem = ImageFilesystem(image, context)
        installed = locate_packages(filesystem, [upstream], told, name)[upstream.name]
        for path, node in filesystem.walk(installed.path):
            if state := state_of(node):
                write_state(folder / upstream.package / posixpath.relpath(path, installed.path), state)
        above = posixpath.dirname(installed.path)
        for sources in upstream.source_folders:
            for path, node in filesystem.walk(f"{above}/{sources}"):
                if not path.endswith(KERNEL_OBJECT) and (data := node.read()) is not None:
                    write_state(folder / posixpath.relpath(path, above), FileState(data))
        (folder / ".commit").write_text(installed.commit or "")

    identity = f"image-{content_key(hex_of(image.digest), upstream, told.get(upstream.name))}"
    root = sealed_folder(context, "trees", identity, fill)
    version = version_of_package(root / upstream.package)
    commit = (root / ".commit").read_text() or None
    return SourceTree(upstream, root, "image", identity, f"{version or ''} in {name}".strip(), commit, version, True)
