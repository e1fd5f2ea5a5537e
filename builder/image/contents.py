"""The files that dayzero puts into an image, and the layer that holds them."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from builder.image.scripts import current_scripts
from builder.image.survey import NEW_FOLDER_MODE, Question, Survey
from builder.moe.baking import BAKED_PATH
from builder.oci.layer import OPAQUE_WHITEOUT, LayerEntry, whiteout
from builder.patching.applying import PatchedTree
from builder.patching.reach import reach_of
from builder.recipe.manifest import Manifest
from builder.sources.tree import SYMLINK, FileState
from builder.support.files import readable_json, sha256

# At the top, so that no folder of the base has to be looked up for it.
HOME = "/dayzero"
CONTENTS_FORMAT = 1
BAKED_FILE = f"aiter/{BAKED_PATH}"
_PYTHONS = ("310", "311", "312", "313", "314")
_JIT_SUFFIXES = (".cuh", ".cu", ".h", ".hpp", ".cpp", ".cc", ".hip", ".inl")


class FileSwap(NamedTuple):
    name: str  # from the package's parent, as in sglang/srt/server_args.py
    before: str | None  # the hash that the base must have; None for "no such file"
    after: FileState | None


@dataclass(frozen=True)
class Contents:
    patched: Mapping[str, PatchedTree]
    profiles: Mapping[str, Any]
    table: bytes | None = None
    origins: Mapping[str, Any] | None = None
    scripts: Mapping[str, bytes] = field(default_factory=current_scripts)
    empties_caches: bool = True  # earlier layers removed those folders, and `verify` must make them again

    def swaps(self) -> list[FileSwap]:
        swaps = [swap for patched in self.patched.values() for swap in _swaps_of(patched)]
        return swaps if self.table is None else [*swaps, FileSwap(BAKED_FILE, None, FileState(self.table))]

    def patch_list(self) -> list[dict[str, Any]]:
        return [
            {"upstream": name, "name": applied.patch.name, "sha256": sha256(applied.patch.text)}
            | ({} if applied.patch.strip is None else {"strip": applied.patch.strip})
            for name, patched in self.patched.items()
            for applied in patched.applied
        ]


def _swaps_of(patched: PatchedTree) -> Iterator[FileSwap]:
    upstream = patched.tree.upstream
    for path, after in sorted(patched.changes.items()):
        before = patched.tree.read(path)
        if reach_of(upstream, path) == "runtime" and before != after:
            yield FileSwap(
                upstream.name + path.removeprefix(upstream.package),
                sha256(before.data) if before else None,
                after,
            )


def profiles_of(manifest: Manifest) -> dict[str, Any]:
    return {
        name: {"args": profile.server_args(manifest.model), "env": dict(profile.env), "gpus": profile.gpus}
        for name, profile in manifest.profiles.items()
    }


def question_for(contents: Contents, manifest: Manifest, kernel_names: list[str] | None) -> Question:
    swaps = contents.swaps()
    files = {swap.name for swap in swaps} | (set() if kernel_names is None else {BAKED_FILE})
    aiter = {
        s.name.removeprefix("aiter/"): s.after.data if s.after else None for s in swaps if s.name.startswith("aiter/")
    }
    return Question(tuple(sorted(files)), manifest.package_paths, manifest.compute_units, kernel_names, aiter)


def own_files(contents: Contents, survey: Survey) -> list[LayerEntry]:
    """Everything under /dayzero: the launcher, and enough of a record to rebuild the layer."""
    files = [
        {
            "name": s.name,
            "path": survey.files[s.name].path,
            "before": s.before,
            "after": s.after and sha256(s.after.data),
        }
        for s in contents.swaps()
    ]
    record = {
        "format": CONTENTS_FORMAT,
        "files": files,
        "patches": contents.patch_list(),
        "survey": replace(survey, question="", moe=None).to_json(),
        **({"empties_caches": True} if contents.empties_caches else {}),
    }
    documents = {
        "contents.json": readable_json(record),
        "profiles.json": readable_json({"format": CONTENTS_FORMAT, "profiles": contents.profiles}),
        **({"moe-origins.json": readable_json(contents.origins)} if contents.origins else {}),
    }
    for name, patched in contents.patched.items():
        documents |= {f"patches/{name}/{applied.patch.name}": applied.patch.text for applied in patched.applied}
    entries = [LayerEntry(f"{HOME}/{name}", data=data) for name, data in documents.items()]
    entries += [LayerEntry(path, data=data, mode=0o755) for path, data in contents.scripts.items()]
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


def layer_entries(contents: Contents, survey: Survey) -> list[LayerEntry]:
    swaps = contents.swaps()
    entries: list[LayerEntry] = []
    for swap in swaps:
        there = survey.files[swap.name]
        if swap.after is None:
            entries.append(whiteout(there.path))
        else:
            is_link, mode = swap.after.mode == SYMLINK, swap.after.mode & 0o777 or 0o777
            entries.append(
                LayerEntry(there.path, "symlink" if is_link else "file", swap.after.data, mode, there.uid, there.gid)
            )
    # The whole folder is cleared: a stale .pyc may lie in a layer that we never read, under any interpreter's name.
    modules = [survey.files[swap.name].path for swap in swaps if swap.name.endswith(".py") and swap.before]
    stale = sorted({f"{posixpath.dirname(path)}/__pycache__" for path in modules})
    if contents.empties_caches:  # fuse-overlayfs 1.10 can lose sight of an opaque folder, but not of these
        entries += [whiteout(pyc) for path in modules for pyc in _bytecode_of(path)]
    if any(swap.name.startswith("sglang/") and swap.name.endswith(_JIT_SUFFIXES) for swap in swaps):
        stale += survey.jit_builds  # any kernel may include the file that changed
    for folder in stale:
        entries += _emptied(folder, survey) if contents.empties_caches else [whiteout(folder)]
    # An engine gives a folder that the top layer leaves implicit default permissions, so the base's are repeated.
    known = _folders_above(entries).intersection(survey.folders)
    entries += [LayerEntry(folder, "folder", b"", *survey.folders[folder]) for folder in known]
    return [*entries, *own_files(contents, survey)]
