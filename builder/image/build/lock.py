"""`dayzero lock`: ask again what each ref, release and tag stands for."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from builder.image.build import stages
from builder.image.build.layer_method import check_pins, lower_layers_of, record_survey, survey_of, survey_query_on
from builder.image.build.results import Build
from builder.image.contents.kind import BuildInputs, items_of
from builder.oci.reference import RegistryReference, parse_reference
from builder.oci.stores import open_image
from builder.patches.patched_tree import PatchedTree
from builder.recipe.lock import Lock, LockedImage, wanted_images
from builder.recipe.sources.hub import listing
from builder.recipe.sources.image_files import UPSTREAM_FILES
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.opened_recipe import Recipe
from builder.recipe.sources.release_aiter import aiter_of
from builder.recipe.sources.remotes import resolve_ref
from builder.recipe.sources.wheels import find_wheel
from builder.support.errors import CheckFailed, Unavailable
from builder.support.json_records import JsonRecord
from builder.support.verdicts import Verdict


@dataclass
class RefreshedLock:
    lock: Lock
    unreachable: dict[str, str] = field(default_factory=dict)  # what could not be asked, and why


@contextmanager
def _asking(result: RefreshedLock, name: str) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        result.unreachable[name] = error.message


def relock(inputs: Inputs, *, survey: bool = True) -> RefreshedLock:
    """What cannot be asked keeps its locked value, or stays unresolved."""
    result = RefreshedLock(inputs.lock)
    for name in inputs.lock.sources:
        _relock_source(inputs, name, result)
    for name, text in wanted_images(inputs.manifest).items():
        with _asking(result, f"{name}.digest"):
            reference = parse_reference(text)
            if isinstance(reference, RegistryReference):
                inputs.context.require_network(text)
            digest = open_image(reference, inputs.context, UPSTREAM_FILES).digest
            if digest != inputs.lock.images[name].digest:
                inputs.lock = inputs.lock.with_image(name, LockedImage(inputs.lock.images[name].image, digest))
    if (quantize := inputs.lock.quantize) and quantize.source:
        with _asking(result, "quantize.revision"):
            revision, _ = listing(quantize.source, inputs.context)
            inputs.lock = replace(inputs.lock, quantize=replace(quantize, revision=revision))
    if "base.digest" not in result.unreachable:
        with _asking(result, "python.packages"):
            if inputs.lock.python:
                inputs.context.require_network("the newest versions of python.packages")
            inputs.wheels(afresh=True)
    if survey and "base.digest" not in result.unreachable:
        with _asking(result, "base.survey"):
            survey_for_lock(inputs, {})
    result.lock = inputs.lock
    return result


def _relock_source(inputs: Inputs, name: str, result: RefreshedLock) -> None:
    pin = inputs.manifest.pins[name]
    source = inputs.lock.sources[name]
    if pin.git_ref and (pin.ref or not pin.commit):
        with _asking(result, f"{name}.commit"):
            commit = resolve_ref(pin.git, pin.git_ref, inputs.context)
            if pin.commit and commit != pin.commit:
                raise CheckFailed(
                    f"{inputs.manifest.path}: {name}.ref {pin.ref} is at {commit}, not at {name}.commit {pin.commit}",
                    hint="correct one of them, or keep only one",
                )
            source = replace(source, commit=commit)
    if pin.release:
        with _asking(result, f"{name}.wheel"):
            source = replace(
                source, wheel=find_wheel(pin.upstream.distribution, pin.release, inputs.context, refresh=True)
            )
    inputs.lock = inputs.lock.with_source(name, source)


def survey_for_lock(inputs: Inputs, already_patched: Mapping[str, PatchedTree]) -> None:
    """Survey the base, check it against the pins, and put the result into the lock."""
    manifest = inputs.manifest
    notes = Build(inputs.manifest, "layer")
    trees = {name: already_patched.get(name) or stages.patch_upstream(inputs, name, notes) for name in manifest.pins}
    patched = {name: tree for name, tree in trees.items() if tree}
    patched |= {
        name: tree for name, tree in already_patched.items() if name not in manifest.pins
    } or stages.patch_packages(inputs, notes, partial=False)
    tables = stages.load_tables(inputs, notes, partial=False)
    build_inputs = BuildInputs(inputs, patched, tables, below=lower_layers_of(inputs, notes).image)
    contents = items_of(build_inputs, after_the_survey=False)
    stored = inputs.lock.images["base"]
    if stored.survey and "aiter" in stored.survey["packages"] and "tables" not in stored.survey:
        inputs.lock = inputs.lock.with_image("base", replace(stored, survey=None))  # it saw only the MoE tables
    survey = survey_of(inputs, survey_query_on(build_inputs.below, contents, build_inputs), build_inputs.below)
    check_pins(survey, contents, inputs)
    record_survey(inputs, survey)


def differences(old: Lock | None, new: Lock) -> list[str]:
    if old is None:
        return ["there is no lock yet"]
    before = old.values()
    after = new.values()
    changed = [
        f"{name}: {before.get(name) or 'unresolved'} -> {after.get(name) or 'unresolved'}"
        for name in sorted(before.keys() | after.keys())
        if before.get(name) != after.get(name)
    ]
    return changed or (
        [] if old == new else ["the lock was made for other pins, patches or tables than the manifest's"]
    )


@dataclass(frozen=True)
class LockResult(JsonRecord):
    path: Path
    lock: Lock
    unreachable: Mapping[str, str]
    drift: list[str]
    written: bool
    verdict: Verdict
    notes: list[str] = field(default_factory=list)

    json_omits = ("lock", "verdict")
    json_names: ClassVar = {"path": "lock"}

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "values": self.lock.values(), "unresolved": self.lock.unresolved}


def _on_aiter(inputs: Inputs) -> list[str]:
    """Until the base's files have been read, which settles it."""
    if inputs.lock.images["base"].survey or inputs.context.offline or inputs.manifest.is_overlaid("aiter"):
        return []
    locked = inputs.lock.sources.get("aiter")
    if (found := aiter_of(inputs)) is None:
        return ["which aiter goes with this base is not known: neither its config nor upstream's Dockerfile said"]
    if locked and locked.commit == found.commit:
        return []
    return [f"{found.origin} has aiter {found.commit}; to pin that, run: dayzero rebase --aiter {found.commit}"]


def lock(recipe: Recipe, *, check: bool = False) -> LockResult:
    """Resolve the manifest's refs and save the lock. `check` saves nothing, and fails on drift."""
    stored = recipe.lock_file.stored()
    if check and recipe.context.offline:
        found = RefreshedLock(recipe.inputs.lock)
    else:
        found = relock(recipe.inputs, survey=not check)
    drift = differences(stored, found.lock)
    written = not check and recipe.lock_file.save(found.lock)
    verdict: Verdict = "fail" if check and drift else "not-run" if found.unreachable else "pass"
    return LockResult(
        recipe.lock_file.path, found.lock, found.unreachable, drift, written, verdict, _on_aiter(recipe.inputs)
    )
