"""`dayzero rebase`: move the pins, carry the series, and bring the base, the tables and the lock along."""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from builder.image.build.lock import survey_for_lock
from builder.patches.merge.outcome import PatchReport
from builder.patches.merge.series_merge import CarriedSeries, CarryJob, carry
from builder.patches.merge.work_tree import remove_work_tree
from builder.patches.patched_tree import PatchedTree
from builder.patches.refresh import file_bytes
from builder.patches.series_files import FileChanges, after_rebase
from builder.patches.series_inputs import packages_with_patches
from builder.proofs.runner import Prover
from builder.rebase.caught_up import packages_caught_up, tables_caught_up
from builder.rebase.destination import destination_of, request_for
from builder.rebase.state import Destination, PendingRebase, RebaseRequest
from builder.rebase.status import job_for, status_of
from builder.recipe.lock import lock_path
from builder.recipe.manifest import Manifest
from builder.recipe.manifest_reader import PIN_KEYS
from builder.recipe.manifest_writer import base_value, edited_manifest
from builder.recipe.python_section import python_section
from builder.recipe.sources.inputs import Inputs
from builder.recipe.toml_files import read_toml
from builder.recipe.workspace import Workspace
from builder.support.context import Context
from builder.support.errors import DayzeroError, Unavailable
from builder.tables.kinds import MOE
from builder.tables.loading import tables_in_reach
from builder.tables.recipe_checkers import KnownSources
from builder.tables.recipe_tables import RecipeTables


@dataclass
class RebasePlan:
    title: str
    moves: list[str]
    notes: list[str]
    patches: list[PatchReport] = field(default_factory=list)
    files: FileChanges = field(default_factory=dict)  # to write, once all is well
    work_tree: Path | None = None
    is_clean: bool = True
    edits: dict[str, dict[str, Any]] = field(default_factory=dict)  # of the manifest, by section
    sglang: PatchedTree | None = None  # with the carried patches


@dataclass
class ManifestGroup:
    """The manifests that move in one rebase, and what each has made of the patches that they share."""

    manifests: Collection[Path] = ()
    patches: dict[Path, object] = field(default_factory=dict)

    def agrees(self, made: Mapping[Path, object]) -> bool:
        is_alike = all(self.patches.get(path, result) == result for path, result in made.items())
        if is_alike:
            self.patches |= made
        return is_alike

    def inherits(self, manifest: Manifest, has: Callable[[dict[str, Any]], object]) -> bool:
        """Whether a value comes from a parent that moves too."""
        giver = next((path for path in (manifest.path, *manifest.parents) if has(read_toml(path))), None)
        return giver != manifest.path and giver in self.manifests


Refusals = Callable[[CarriedSeries], Mapping[str, str]]


def _moving_packages(old: Inputs, new: Inputs, request: RebaseRequest, notes: list[str]) -> list[str]:
    """The patched packages that a new base or new lines may change."""
    if request["series_only"] or not (request["base"] or request.get("packages")):
        return []
    try:
        new.wheels()
        return [name for name in packages_with_patches(old) if new.tree(name)]
    except Unavailable as error:
        if request.get("packages"):
            raise
        notes.append(f"python.packages and the patches to packages were not tried on the new base: {error.message}")
        return []


def _name_series(
    changes: dict[str, dict[str, Any]], inputs: Inputs, name: str, folder: Path, workspace: Workspace
) -> None:
    manifest = inputs.manifest
    if name in manifest.pins:
        changes.setdefault(name, {})["patches"] = os.path.relpath(folder, workspace.root)
        return
    folders = {
        each: os.path.relpath(manifest.series[each].folder, workspace.root) for each in packages_with_patches(inputs)
    }
    changes.setdefault("python", {}).setdefault("patches", folders)[name] = os.path.relpath(folder, workspace.root)


def _announced(old: Inputs, new: Inputs, request: RebaseRequest) -> RebasePlan:
    """The result, with only its title and its moves so far."""
    packages = request.get("packages", [])
    targets = [f"{name} {new.manifest.pins[name].label}" for name in request["pins"]]
    title = f"Rebase {old.manifest.name} onto {' and '.join([*targets, *packages])}"
    moves = [f"{name}: {old.manifest.pins[name].label} to {new.manifest.pins[name].label}" for name in request["pins"]]
    moves += [f"python.packages: {line}" for line in packages]
    if request["base"]:
        moves.append(f"base: {request['base']}" + (" (a guess)" if request.get("base_is_a_guess") else ""))
    return RebasePlan(title, moves, list(request["notes"]))


def _carry_series(
    job: CarryJob, work_tree: Path, pending: PendingRebase, refusals: Refusals | None, context: Context
) -> tuple[CarryJob, CarriedSeries]:
    """A conflict leaves the work tree, and the state that `--continue` needs."""
    job = replace(job, resolutions=pending.resolutions)
    remove_work_tree(work_tree, context, is_resolved=not pending.has_skipped)
    outcome = carry(job, context, work_tree)
    if outcome.is_clean and refusals and (refused := refusals(outcome)):
        job = replace(job, refused=refused)
        outcome = carry(job, context, work_tree)
    if outcome.stop:
        pending.stop = outcome.stop
        pending.work_tree = work_tree
        pending.save()
    return job, outcome


def _edits_of_pins(manifest: Manifest, request: RebaseRequest, group: ManifestGroup) -> dict[str, dict[str, Any]]:
    edits: dict[str, dict[str, Any]] = {}
    for name, values in request["pins"].items():
        if not group.inherits(manifest, partial(_names_a_source, name)):
            edits[name] = dict(values)
            if request.get("overlay"):
                edits[name]["overlay"] = True
    if request["base"] and not group.inherits(manifest, lambda data: data.get("base", {}).get("image")):
        edits["base"] = {"image": base_value(request["base"], is_a_guess=bool(request.get("base_is_a_guess")))}
    return edits


def _plan_series_files(
    job: CarryJob,
    carried: CarriedSeries,
    inputs: Inputs,
    workspace: Workspace,
    group: ManifestGroup,
    result: RebasePlan,
    *,
    series_only: bool,
) -> None:
    """The new series goes into a folder of its own if another manifest still needs the old one."""
    name = job.new.tree.upstream.name
    refreshed: dict[str, bytes] = {}
    retired: dict[str, str] = {}
    made: dict[Path, object] = {}
    for outcome in carried.outcomes:
        patch = outcome.patch
        if outcome.new_patch:
            refreshed[patch.name] = file_bytes(outcome.new_patch)
        if outcome.state == "upstream":
            retired[patch.name] = f"at {name} {job.new.tree.label}, {outcome.evidence}"
        if outcome.state != "not-applicable":
            made[patch.path] = (patch.name in retired, refreshed.get(patch.name))
    others = [] if group.agrees(made) else ["other manifests"]
    if (refreshed or retired) and not (series_only or group.manifests):
        others = _other_users(workspace, inputs.manifest, name)
    folder = job.series.folder
    if others:
        folder = _free_folder(folder.with_name(f"{name}-{inputs.manifest.name}"))
        _name_series(result.edits, inputs, name, folder, workspace)
        place = os.path.relpath(folder, workspace.root)
        result.notes.append(f"{', '.join(others)} need another series, so the new one is in {place}")
    result.files |= after_rebase(job.series, folder, refreshed, retired)


def _that_differ(files: FileChanges) -> FileChanges:
    return {path: data for path, data in files.items() if data != (path.read_bytes() if path.is_file() else None)}


def run_rebase(
    inputs: Inputs,
    old: Inputs,
    workspace: Workspace,
    pending: PendingRebase,
    prover: Prover | None,
    *,
    refusals: Refusals | None = None,
    group: ManifestGroup | None = None,
) -> RebasePlan:
    """`old` is what the series was made for, and `refusals` judges sglang's carried patches. Nothing is written here."""
    request = request_for(inputs.manifest, pending.request)
    group = group or ManifestGroup()
    new = destination_of(old, request)
    result = _announced(old, new, request)

    jobs: dict[str, CarryJob] = {}
    carried: dict[str, CarriedSeries] = {}
    for name in (*request["pins"], *_moving_packages(old, new, request, result.notes)):
        job = job_for(old, new, name, prover)
        if job is None:
            continue
        work_tree = pending.folder / name
        own_refusals = refusals if name == "sglang" else None
        jobs[name], carried[name] = _carry_series(job, work_tree, pending, own_refusals, inputs.context)
        if not carried[name].is_clean:
            result.patches += status_of(jobs[name], inputs.context)
            result.is_clean = False
            result.work_tree = work_tree if carried[name].stop else None
            return result
        result.patches += [outcome.report(job.new.tree) for outcome in carried[name].outcomes]

    if "sglang" in carried:
        result.sglang = carried["sglang"].result
    result.edits = _edits_of_pins(inputs.manifest, request, group)
    for name, job in jobs.items():
        _plan_series_files(job, carried[name], inputs, workspace, group, result, series_only=request["series_only"])
    if request.get("packages"):
        result.edits.setdefault("python", {})["packages"] = python_section(new.manifest.sections).packages
    if not request["series_only"]:
        _finish_recipe(new, result.edits, carried, request, result)
    result.files = _that_differ(result.files)
    return result


def _names_a_source(upstream: str, data: Mapping[str, Any]) -> bool:
    return not set(PIN_KEYS).isdisjoint(data.get(upstream, ()))


def _finish_recipe(
    new: Inputs,
    changes: dict[str, dict[str, Any]],
    carried: Mapping[str, CarriedSeries],
    request: Destination,
    result: RebasePlan,
) -> None:
    manifest = new.manifest
    patched = {name: outcome.result for name, outcome in carried.items()}
    if "sglang" in request["pins"] and "sglang" not in patched:
        new.tree("sglang")  # the release must exist, and its wheel belongs in the lock
    if "aiter" in request["pins"] or (request["base"] and manifest.pins["aiter"].from_base):
        _check_tables(new, carried.get("aiter"), result.notes)
    if request["base"]:
        with suppress(Unavailable):  # already noted; the first connected build locks it
            result.notes += packages_caught_up(new)
            survey_for_lock(new, patched)
    elif any(new.manifest.pins[name].is_remote for name in request["pins"]) and result.files:
        new.lock = new.lock.with_image("base", replace(new.lock.images["base"], survey=None))
    result.files |= {
        manifest.path: edited_manifest(manifest.path, changes),
        lock_path(manifest.path): new.lock.to_bytes(),
    }


def _check_tables(new: Inputs, aiter: CarriedSeries | None, notes: list[str]) -> None:
    """Raises, leaving the workspace untouched, if the new aiter cannot take the tables."""
    loaded, out_of_reach = tables_in_reach(new)
    if out_of_reach:
        notes.append(f"the MoE tables were not checked against the new aiter: {out_of_reach[0][1].message}")
    if out_of_reach or not loaded:
        return
    tables = RecipeTables(new, loaded, KnownSources({"aiter": aiter.result if aiter else None}))
    kinds = [MOE, *(kind for kind in tables.kinds if kind.is_gemm)]
    for kind in kinds:
        baked = tables.baked(kind)
        name = "MoE tables" if kind == MOE else kind.name
        left_out = ", ".join(f"{count} {cause}" for cause, count in baked.left_out_counts.items()) or "none"
        notes.append(f"{name} on the new aiter: {len(baked.rows)} rows to bake; left out: {left_out}")
    tables.require_moe_coverage()
    notes += tables_caught_up(loaded, [problem for kind in kinds for problem in tables.baked(kind).left_out])
    notes += [f"not checked: {line}" for line in tables.not_checked(kinds)]


def _other_users(workspace: Workspace, manifest: Manifest, name: str) -> list[str]:
    """Manifests that use the same series and will stay at their own pin."""
    users = []
    for path in workspace.manifest_paths():
        try:
            other = workspace.load(str(path))
        except DayzeroError:
            continue
        if name in manifest.pins:
            is_alike = other.pins[name] == manifest.pins[name]
        else:
            is_alike = other.sections.get("python") == manifest.sections.get("python")
        follows = manifest.path in other.parents and is_alike
        is_shared = name in other.series and other.series[name].folder == manifest.series[name].folder
        if path != manifest.path and not follows and is_shared:
            users.append(other.name)
    return users


def _free_folder(folder: Path) -> Path:
    return _free_folder(folder.with_name(f"{folder.name}-next")) if folder.exists() else folder
