"""`dayzero rebase`: move the pins, carry the series, and bring the base, the tables and the lock along."""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from builder.image.build.lock import survey_for_lock
from builder.patches.merge.series_merge import Carried, CarryJob, carry
from builder.patches.merge.work_tree import remove_work_tree
from builder.patches.patched_tree import PatchedTree
from builder.patches.refresh import file_bytes
from builder.patches.series_files import FileChanges, after_rebase
from builder.patches.series_inputs import at_packages, packages_with_patches
from builder.proofs.runner import Prover
from builder.rebase.caught_up import packages_caught_up, tables_caught_up
from builder.rebase.state import Destination, Pending, RebaseRequest
from builder.rebase.status import job_for, status_of
from builder.recipe.lock import lock_path
from builder.recipe.manifest import Manifest, Pin
from builder.recipe.manifest_reader import PIN_KEYS
from builder.recipe.manifest_writer import edited_manifest, pin_values
from builder.recipe.python_section import python_section
from builder.recipe.sources.fetch import exact_pin
from builder.recipe.sources.image_files import ImageFilesystem
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.installed import locate_packages
from builder.recipe.sources.release_images import base_for, find_base
from builder.recipe.sources.remotes import resolve_ref
from builder.recipe.toml_files import read_toml
from builder.recipe.upstreams import AITER
from builder.recipe.workspace import Workspace
from builder.support.errors import BadInput, DayzeroError, NotFound, Unavailable
from builder.tables.kinds import MOE
from builder.tables.loading import tables_in_reach
from builder.tables.recipe_checkers import KnownSources
from builder.tables.recipe_tables import RecipeTables


@dataclass
class Rebased:
    title: str
    moves: list[str]
    notes: list[str]
    patches: list[dict[str, Any]] = field(default_factory=list)
    files: FileChanges = field(default_factory=dict)  # to write, once all is well
    work_tree: Path | None = None
    is_clean: bool = True
    edits: dict[str, dict[str, Any]] = field(default_factory=dict)  # of the manifest, by section
    sglang: PatchedTree | None = None  # with the carried patches


@dataclass
class Together:
    """The manifests that move in one rebase, and what each has made of the patches that they share."""

    manifests: Collection[Path] = ()
    patches: dict[Path, object] = field(default_factory=dict)

    def agrees(self, made: Mapping[Path, object]) -> bool:
        is_alike = all(self.patches.get(path, result) == result for path, result in made.items())
        self.patches |= made if is_alike else {}
        return is_alike

    def inherits(self, manifest: Manifest, has: Callable[[dict[str, Any]], object]) -> bool:
        """Whether a value comes from a parent that moves too."""
        giver = next((path for path in (manifest.path, *manifest.parents) if has(read_toml(path))), None)
        return giver != manifest.path and giver in self.manifests


Refusals = Callable[[Carried], Mapping[str, str]]


def plan_request(inputs: Inputs, refs: Mapping[str, str], base: str | None, *, series_only: bool) -> Destination:
    manifest = inputs.manifest
    context = inputs.context
    notes = []
    pins = {name: exact_pin(manifest.pins[name], ref, context) for name, ref in refs.items()}
    for name, pin in pins.items():
        if pin.release and not pin.commit and not series_only:
            try:
                pins[name] = replace(pin, commit=resolve_ref(pin.git, f"v{pin.release}", context))
            except (Unavailable, BadInput) as error:
                notes.append(f"the commit of {name} {pin.release} stays unresolved: {error.message}")
        if pin.image and not series_only and base in (None, pin.image):
            base = pin.image
            pins[name] = pin.in_base()
    if not series_only:
        if base is None and "sglang" not in manifest.overlays:  # an overlay is for staying on a base
            base = _new_base(inputs, pins.get("sglang"), notes)
        if base:
            pins = _follow_base(inputs.varied(*pins.values(), base=base), pins, notes)
    return {"pins": {name: pin_values(pin) for name, pin in pins.items()}, "base": base, "notes": notes}


def _new_base(inputs: Inputs, pin: Pin | None, notes: list[str]) -> str | None:
    manifest = inputs.manifest
    if pin and pin.release and pin.release != manifest.pins["sglang"].release:
        try:
            if found := find_base(manifest.base, pin.release, inputs.context):
                return found
        except Unavailable as error:
            if isinstance(error, NotFound):
                raise
            notes.append(
                f"the tags of the base were not listed, so whether the release has one is not known: {error.message}"
            )
    return base_for(manifest, pin, notes)


def _follow_base(inputs: Inputs, pins: dict[str, Pin], notes: list[str]) -> dict[str, Pin]:
    """A new base usually holds a new aiter, and the layer must be made for that one."""
    manifest = inputs.manifest
    aiter = inputs.manifest.pins["aiter"]
    try:
        image = inputs.image()
    except NotFound as error:
        raise NotFound(
            f"there is no base image {manifest.base}",
            details=[error.message],
            hint="name one with --base, or stay on the present one with --overlay",
        ) from error
    except Unavailable as error:
        notes.append(f"the new base was not checked, and its digest stays unresolved: {error.message}")
        return pins
    if "aiter" in pins or not aiter.is_remote:
        return pins
    found = locate_packages(ImageFilesystem(image, inputs.context), [AITER], manifest.package_paths, manifest.base)[
        "aiter"
    ]
    if found.commit is None or found.commit == inputs.lock.sources["aiter"].commit:
        return pins
    notes.append(f"aiter follows the new base, which holds commit {found.commit}")
    return {**pins, "aiter": Pin(AITER, aiter.git, found.commit)}


def destination_of(inputs: Inputs, request: RebaseRequest) -> Inputs:
    pins = []
    for name, values in request["pins"].items():
        own = inputs.manifest.pins[name]
        given: dict[str, Any] = {
            key: Path(str(value)) if key == "path" else value for key, value in values.items() if value
        }
        pins.append(Pin(own.upstream, own.git, **given))
    moved = inputs.varied(*pins, base=request["base"])
    if request.get("overlay"):
        moved = moved.with_manifest(replace(moved.manifest, overlays=moved.manifest.overlays | set(request["pins"])))
    return at_packages(moved, request.get("packages", []))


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


def request_for(manifest: Manifest, request: RebaseRequest) -> RebaseRequest:
    own = request.get("manifests", {}).get(str(manifest.path))
    return {**request, **own} if own else request


def run_rebase(
    inputs: Inputs,
    old: Inputs,
    workspace: Workspace,
    pending: Pending,
    prover: Prover | None,
    *,
    refusals: Refusals | None = None,
    together: Together | None = None,
) -> Rebased:
    """`old` is what the series was made for, and `refusals` judges sglang's carried patches. Nothing is written here."""
    request = request_for(inputs.manifest, pending.request)
    context = inputs.context
    together = together or Together()
    new = destination_of(old, request)
    packages = request.get("packages", [])
    moves = [f"{name}: {old.manifest.pins[name].label} to {new.manifest.pins[name].label}" for name in request["pins"]]
    title = f"Rebase {inputs.manifest.name} onto " + " and ".join(
        [*(f"{n} {new.manifest.pins[n].label}" for n in request["pins"]), *packages]
    )
    moves += [f"python.packages: {line}" for line in packages]
    result = Rebased(title, moves + ([f"base: {request['base']}"] if request["base"] else []), list(request["notes"]))

    carried: dict[str, tuple[CarryJob, Carried]] = {}
    for name in (*request["pins"], *_moving_packages(old, new, request, result.notes)):
        job = job_for(old, new, name, prover)
        if job is None:
            continue
        job = replace(job, resolutions=pending.resolutions)
        work_tree = pending.folder / name
        remove_work_tree(work_tree, context, is_resolved=not pending.has_skipped)
        outcome = carry(job, context, work_tree)
        if outcome.is_clean and name == "sglang" and refusals and (refused := refusals(outcome)):
            outcome = carry(job := replace(job, refused=refused), context, work_tree)
        carried[name] = job, outcome
        if not outcome.is_clean:
            result.patches += status_of(job, context)
            result.is_clean = False
            if outcome.stop:
                pending.stop = outcome.stop
                pending.work_tree = work_tree
                result.work_tree = work_tree
                pending.save()
            return result
        result.patches += [{**entry.to_json(), "upstream": name} for entry in outcome.outcomes]

    changes = result.edits
    result.sglang = carried["sglang"][1].result if "sglang" in carried else None
    for name, values in request["pins"].items():
        if not together.inherits(inputs.manifest, partial(_names_a_source, name)):
            changes[name] = {**values, **({"overlay": True} if request.get("overlay") else {})}
    if request["base"] and not together.inherits(inputs.manifest, lambda data: data.get("base", {}).get("image")):
        changes["base"] = {"image": request["base"]}
    for name, (job, outcome) in carried.items():
        fresh = {o.patch.name: file_bytes(o.new_patch) for o in outcome.outcomes if o.new_patch}
        retired = {
            o.patch.name: f"at {name} {job.new.tree.label}, {o.evidence}"
            for o in outcome.outcomes
            if o.state == "upstream"
        }
        folder = job.series.folder
        made = {
            o.patch.path: (o.state == "upstream", fresh.get(o.patch.name))
            for o in outcome.outcomes
            if o.state != "not-applicable"
        }
        others = [] if together.agrees(made) else ["other manifests"]
        if (fresh or retired) and not (request["series_only"] or together.manifests):
            others = _other_users(workspace, inputs.manifest, name)
        if others:
            folder = _free_folder(folder.with_name(f"{name}-{inputs.manifest.name}"))
            _name_series(changes, inputs, name, folder, workspace)
            result.notes.append(
                f"{', '.join(others)} need another series, so the new one is in {os.path.relpath(folder, workspace.root)}"
            )
        result.files |= after_rebase(job.series, folder, fresh, retired)
    if packages:
        changes.setdefault("python", {})["packages"] = python_section(new.manifest.sections).packages
    if not request["series_only"]:
        _finish_recipe(new, changes, {name: outcome for name, (_, outcome) in carried.items()}, request, result)
    result.files = {
        path: data for path, data in result.files.items() if data != (path.read_bytes() if path.is_file() else None)
    }
    return result


def _names_a_source(upstream: str, data: Mapping[str, Any]) -> bool:
    return not set(PIN_KEYS).isdisjoint(data.get(upstream, ()))


def _finish_recipe(
    new: Inputs,
    changes: dict[str, dict[str, Any]],
    carried: Mapping[str, Carried],
    request: Destination,
    result: Rebased,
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


def _check_tables(new: Inputs, aiter: Carried | None, notes: list[str]) -> None:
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
        is_alike = (
            other.pins[name] == manifest.pins[name]
            if name in manifest.pins
            else other.sections.get("python") == manifest.sections.get("python")
        )
        follows = manifest.path in other.parents and is_alike
        is_shared = name in other.series and other.series[name].folder == manifest.series[name].folder
        if path != manifest.path and not follows and is_shared:
            users.append(other.name)
    return users


def _free_folder(folder: Path) -> Path:
    return _free_folder(folder.with_name(f"{folder.name}-next")) if folder.exists() else folder
