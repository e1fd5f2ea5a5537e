"""The files that dayzero puts into an image, and the layer that holds them."""

import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from builder.image.aiter_modules import stale_by_patches
from builder.image.stale_binaries import whiteouts_in
from builder.image.survey import NEW_FOLDER_MODE, Survey, SurveyQuery
from builder.oci.layer import OPAQUE_WHITEOUT, LayerEntry, whiteout
from builder.patches.patched_tree import PatchedTree
from builder.recipe.manifest import Manifest
from builder.recipe.sources.tree import SYMLINK, FileState
from builder.support.errors import BadInput
from builder.support.files import readable_json, sha256
from builder.tables.bake import baked_path
from builder.tables.kinds import MOE

# At the top, so that no folder of the base has to be looked up for it.
HOME = "/dayzero"
CONTENTS_FORMAT = 1
BAKED_FILE = baked_path(MOE)
_PYTHONS = ("310", "311", "312", "313", "314")
JIT_SUFFIXES = (".cuh", ".cu", ".h", ".hpp", ".cpp", ".cc", ".hip", ".inl")


class FileSwap(NamedTuple):
    name: str  # from the package's parent, as in sglang/srt/server_args.py
    before: str | None  # the hash that the base must have; None for "no such file"
    after: FileState | None


class ContentItem(NamedTuple):
    """What one kind of content puts into an image."""

    swaps: Sequence[FileSwap] = ()  # files of the sglang and aiter packages
    files: Sequence[LayerEntry] = ()  # files under HOME
    record: Mapping[str, Any] = MappingProxyType({})  # keys for contents.json
    trees: Mapping[str, PatchedTree] = MappingProxyType({})  # for the source method, in the place of the swaps
    # Variables to set, from the base's own and the survey.
    environment: Callable[[Mapping[str, str], Survey], Mapping[str, str]] = lambda base, survey: {}


def own_file(name: str, data: bytes) -> LayerEntry:
    return LayerEntry(f"{HOME}/{name}", data=data)


def swaps_in(contents: Iterable[ContentItem]) -> list[FileSwap]:
    swaps = [swap for item in contents for swap in item.swaps]
    if twice := [name for name, count in Counter(swap.name for swap in swaps).items() if count > 1]:
        raise BadInput("two parts of the recipe write the same file", details=twice, hint="leave it to one of them")
    return swaps


def record_of_items(contents: Iterable[ContentItem]) -> dict[str, Any]:
    return {key: value for item in contents for key, value in item.record.items()}


def survey_query_for(
    contents: Iterable[ContentItem], manifest: Manifest, kernel_names: list[str] | None
) -> SurveyQuery:
    swaps = swaps_in(contents)
    files = {swap.name for swap in swaps} | (set() if kernel_names is None else {BAKED_FILE})
    aiter = {
        s.name.removeprefix("aiter/"): s.after.data if s.after else None for s in swaps if s.name.startswith("aiter/")
    }
    trees = {name: tree for item in contents for name, tree in item.trees.items()}
    stale = stale_by_patches(trees["aiter"]) if "aiter" in trees else None
    is_on_the_base = any(tree.tree.kind == "image" for name, tree in trees.items() if name not in manifest.pins)
    base_packages = tuple(manifest.patched_packages) if is_on_the_base else ()
    asked = (tuple(sorted(files)), manifest.package_paths, manifest.compute_units, kernel_names, aiter)
    return SurveyQuery(*asked, stale or {}, base_packages)


def own_files(contents: Iterable[ContentItem], survey: Survey, *, empties_caches: bool = True) -> list[LayerEntry]:
    """Everything under /dayzero: the items' own files, and enough of a record to rebuild the layer."""
    files = [
        {
            "name": s.name,
            "path": survey.files[s.name].path,
            "before": s.before,
            "after": s.after and sha256(s.after.data),
        }
        for s in swaps_in(contents)
    ]
    record = {
        "format": CONTENTS_FORMAT,
        "files": files,
        **record_of_items(contents),
        "survey": replace(survey, question="", moe=None, tables=None).to_json(),
        **({"empties_caches": True} if empties_caches else {}),
    }
    entries = [own_file("contents.json", readable_json(record)), *(file for item in contents for file in item.files)]
    return [*entries, *(LayerEntry(folder, "folder", mode=0o755) for folder in _folders_above(entries))]


def _folders_above(entries: Sequence[LayerEntry]) -> set[str]:
    return {"/".join(e.path.split("/")[:depth]) for e in entries for depth in range(2, e.path.count("/") + 1)}


def _bytecode_of(module: str) -> list[str]:
    folder, name = posixpath.split(module.removesuffix(".py"))
    return [f"{folder}/__pycache__/{name}.cpython-{version}.pyc" for version in _PYTHONS]


def _emptied(folder: str, survey: Survey) -> list[LayerEntry]:
    """Under fuse-overlayfs, a folder that was removed shows its old files again once a program makes it anew."""
    like_its_parent = survey.folders.get(posixpath.dirname(folder), [NEW_FOLDER_MODE, 0, 0])
    return [LayerEntry(folder, "folder", b"", *like_its_parent), LayerEntry(f"{folder}/{OPAQUE_WHITEOUT}")]


def layer_entries(contents: Iterable[ContentItem], survey: Survey, *, empties_caches: bool = True) -> list[LayerEntry]:
    """Earlier layers removed stale caches instead of emptying them, and `verify` must make those again."""
    swaps = swaps_in(contents)
    entries: list[LayerEntry] = []
    for swap in swaps:
        there = survey.files[swap.name]
        if swap.after is None:
            entries.append(whiteout(there.path))
        else:
            is_link = swap.after.mode == SYMLINK
            mode = swap.after.mode & 0o777 or 0o777
            entries.append(
                LayerEntry(there.path, "symlink" if is_link else "file", swap.after.data, mode, there.uid, there.gid)
            )
    # The whole folder is cleared: a stale .pyc may lie in a layer that we never read, under any interpreter's name.
    modules = [survey.files[swap.name].path for swap in swaps if swap.name.endswith(".py") and swap.before]
    stale = sorted({f"{posixpath.dirname(path)}/__pycache__" for path in modules})
    if empties_caches:  # fuse-overlayfs 1.10 can lose sight of an opaque folder, but not of these
        entries += [whiteout(pyc) for path in modules for pyc in _bytecode_of(path)]
    if any(swap.name.startswith("sglang/") and swap.name.endswith(JIT_SUFFIXES) for swap in swaps):
        stale += survey.jit_builds  # any kernel may include the file that changed
    entries += map(whiteout, survey.stale_modules)
    for folder in (*stale, *survey.stale_builds):
        entries += _emptied(folder, survey) if empties_caches else [whiteout(folder)]
    entries += whiteouts_in([*stale, *survey.stale_builds], survey.binaries or ())
    # An engine gives a folder that the top layer leaves implicit default permissions, so the base's are repeated.
    known = _folders_above(entries).intersection(survey.folders)
    entries += [LayerEntry(folder, "folder", b"", *survey.folders[folder]) for folder in known]
    return [*entries, *own_files(contents, survey, empties_caches=empties_caches)]
