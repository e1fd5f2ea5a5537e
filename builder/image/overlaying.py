"""Laying another sglang or aiter over the one that a base holds."""

import os
import posixpath
from collections.abc import Collection, Sequence

from packaging.requirements import Requirement

from builder.image.aiter_modules import StaleBuilds, first_start_line, stale_builds, stale_modules
from builder.image.changes import entries_for
from builder.image.layer_files import JIT_SUFFIXES
from builder.image.lower_layers import LowerLayer, hashes_for_a_label, some_of
from builder.image.source_difference import SourceDifference
from builder.image.source_metadata import gaps, metadata_changes, other_kernels
from builder.image.stale_binaries import binaries_in, whiteouts_in
from builder.image.survey import jit_builds_in
from builder.oci.model import Image
from builder.patches.patched_tree import PatchedTree
from builder.patches.reach import AITER_BUILD_SETTINGS, is_aiter_kernel
from builder.recipe.sources.base_python import BasePython, Distribution, python_of
from builder.recipe.sources.image_files import ImageFilesystem
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.installed import locate_packages
from builder.recipe.sources.package_wheels import text_in
from builder.recipe.sources.remotes import submodule_commits
from builder.recipe.sources.source_requirements import requirements_of
from builder.recipe.sources.tree import SYMLINK, FileState, SourceTree
from builder.recipe.sources.wheels import fetch_wheel
from builder.support.errors import BadInput, CheckFailed
from builder.support.files import stays_inside


def _needs(tree: SourceTree, inputs: Inputs) -> list[Requirement] | None:
    wheel = inputs.lock.sources[tree.upstream.name].wheel if tree.kind == "wheel" else None
    return requirements_of(tree, text_in(fetch_wheel(wheel, inputs.context), "METADATA") if wheel else None)


def _stale(difference: SourceDifference) -> StaleBuilds | None:
    """None where aiter's kernels differ, and it cannot be told what to compile again."""
    filesystem = difference.filesystem
    tree = difference.tree
    if tree.upstream.name != "aiter":
        has_new_kernel = any(path.endswith(JIT_SUFFIXES) for path in difference.changes)
        return StaleBuilds([], jit_builds_in(filesystem) if has_new_kernel else [])
    before = filesystem.read(difference.place_of(AITER_BUILD_SETTINGS))
    stale = stale_modules(difference.changes, PatchedTree(tree), before)
    return None if stale is None else stale_builds(stale, filesystem, difference.package)


def _compiled_differences(
    difference: SourceDifference,
    needs: Sequence[Requirement],
    python: BasePython | None,
    inputs: Inputs,
    notes: list[str],
) -> list[str]:
    tree = difference.tree
    outside = difference.compiled_outside()
    if outside is None and python:
        outside = other_kernels(needs, python)
    if outside is None:
        notes.append("not compared: code that is compiled ahead of time, whose source one side lacks")
    submodules = []
    if tree.read(".gitmodules") and tree.commit and difference.tracked:
        pinned = submodule_commits(inputs.manifest.pins[tree.upstream.name].git, tree.commit, inputs.context)
        submodules = [path for path, commit in pinned.items() if difference.tracked.get(path) != commit]
    elif tree.read(".gitmodules"):
        notes.append("not compared: its submodules, whose commits one side does not record")
    return [*difference.compiled_inside(), *(outside or ()), *submodules]


def _require_accepted(compiled: Sequence[str], tree: SourceTree, inputs: Inputs, notes: list[str]) -> None:
    reasons = {path: inputs.manifest.accept.reason_for_finding("compiled-code", path) for path in compiled}
    if refused := [path for path, reason in reasons.items() if not reason]:
        raise CheckFailed(
            f"{tree.upstream.name} {tree.label} differs from the base's in code that is compiled ahead of time",
            details=refused,
            hint='use a later base or --method source; or, if the base\'s builds will do, accept the kind "compiled-code" under [[accept.findings]]',
        )
    for reason in dict.fromkeys(reasons.values()):
        notes.append(f"the base's builds stay for {some_of([p for p in reasons if reasons[p] == reason])}: {reason}")


def _refuse_dangling_links(difference: SourceDifference) -> None:
    for path, state in difference.changes.items():
        file = difference.tree.locate(path)
        if state and state.mode == SYMLINK:
            target = posixpath.normpath(posixpath.join(posixpath.dirname(path), os.fsdecode(state.data)))
            if not stays_inside(target):
                raise BadInput(
                    f"{file} is a link out of the source, and would dangle in the image", hint="copy the file"
                )


def _ignored_sources(difference: SourceDifference) -> list[str]:
    tree = difference.tree
    names = []
    for top in difference.folders:
        folder = tree.locate(f"{top}/")
        inside = (path for path in tree.ignored if path.is_relative_to(folder) and "__pycache__" not in path.parts)
        names += [f"{top}/{path.relative_to(folder)}" for path in inside]
    return sorted(names)


def _version_file(version: str) -> FileState:
    numbers = tuple(int(part) if part.isdigit() else part for part in version.split("."))
    lines = (f"__version__ = version = {version!r}", f"__version_tuple__ = version_tuple = {numbers!r}")
    return FileState("\n".join([*lines, "__commit_id__ = commit_id = None", ""]).encode())


def _write_version_file(difference: SourceDifference, base_version: str | None) -> None:
    """The base's build generated it, and it would give the base's version."""
    tree = difference.tree
    file = f"{tree.upstream.package}/_version.py"
    if tree.version not in (None, base_version) and file in difference.kept:
        difference.kept.remove(file)
        difference.changes[file] = _version_file(str(tree.version))


def _unmet_requirements(
    needs: Sequence[Requirement] | None, python: BasePython | None, old: Distribution | None
) -> list[str]:
    if python is None:
        return ["not compared: its requirements, since the base has no python3"]
    if needs is None:
        return ["not compared: its requirements, since it does not list them"]
    return list(gaps(needs, python, old))


def _record_of(difference: SourceDifference, over: str, binaries: Sequence[str]) -> dict[str, object]:
    tree = difference.tree
    record: dict[str, object] = {"from": tree.kind, "version": tree.version, "over": over}
    if tree.kind in ("folder", "image"):
        record["files"] = hashes_for_a_label(difference.changes)
    if binaries:
        record["stale_binaries"] = len(binaries)
    return record


def _details_of(difference: SourceDifference, changed: Collection[str], stale: StaleBuilds) -> list[str]:
    details = []
    if difference.left_out:
        details.append(f"left out, as built for another machine: {some_of(difference.left_out)}")
    if ignored := _ignored_sources(difference):
        details.append(f"left out, as git ignores them: {some_of(ignored)}")
    kept = [path for path in difference.kept if "/jit/build/" not in path and difference.place_of(path) not in changed]
    if kept:
        details.append(f"the base's built files stay: {some_of(kept)}")
    if stale.modules:
        details.append(first_start_line(stale.names))
    return details


def overlay(name: str, below: Image, inputs: Inputs, *, removes_binaries: bool = True) -> LowerLayer:
    """Earlier layers only emptied the folders of stale builds, and `verify` must make those again."""
    manifest = inputs.manifest
    tree = inputs.tree(name)
    notes: list[str] = []
    filesystem = ImageFilesystem(below, inputs.context, whole=True)
    held = locate_packages(filesystem, [tree.upstream], manifest.package_paths, manifest.base)[name]
    difference = SourceDifference(tree, filesystem, held.path)
    _refuse_dangling_links(difference)
    stale = _stale(difference)
    python = python_of(filesystem)
    needs = _needs(tree, inputs)
    compiled = _compiled_differences(difference, needs or (), python, inputs, notes)
    if stale is None:
        compiled += [path for path in difference.changes if is_aiter_kernel(tree.upstream, path)]
    _require_accepted(compiled, tree, inputs, notes)

    _write_version_file(difference, held.version)
    changes = {difference.place_of(path): state for path, state in difference.changes.items()}
    within = list(difference.folders.values())
    old = (python.installed.get(tree.upstream.distribution) or python.installed.get(name)) if python else None
    notes += _unmet_requirements(needs, python, old)
    if python and old and changes and old.folder.endswith(".dist-info"):
        filesystem.take_in([old.folder])
        within.append(old.folder)
        changes |= metadata_changes(old, tree.version or old.version, needs, python, dict(changes))

    stale = stale or StaleBuilds([], [])
    changes |= dict.fromkeys(stale.modules)
    filesystem.take_in(posixpath.dirname(folder) for folder in stale.folders if not folder.startswith(held.path))
    binaries = binaries_in(stale.folders, filesystem) if removes_binaries else []
    entries = entries_for(changes, filesystem, within=within, emptied=stale.folders)
    entries += whiteouts_in(stale.folders, binaries)

    over = held.version or (held.commit or "")[:12] or "the base's"
    record = _record_of(difference, over, binaries)
    removed = list(difference.changes.values()).count(None)
    summary = f"{name} over {over}: {len(difference.changes) - removed} files written, {removed} removed"
    return LowerLayer(entries, record, summary, _details_of(difference, changes, stale), notes)
