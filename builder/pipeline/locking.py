"""`dayzero lock`: ask again what each ref, release and tag stands for."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from builder.errors import CheckFailed, Unavailable
from builder.image.contents import Contents, question_for
from builder.image.safety import check_base
from builder.moe.facts import flydsl_names
from builder.oci.reference import RegistryReference, parse_reference
from builder.oci.stores import open_image
from builder.patching.applying import PatchedTree
from builder.pipeline import stages
from builder.pipeline.layer_build import record_survey, survey_of
from builder.pipeline.results import Build
from builder.recipe.lock import Lock, LockedImage, wanted_images
from builder.sources.inputs import Inputs
from builder.sources.remotes import resolve_ref
from builder.sources.wheels import find_wheel


@dataclass
class Relocked:
    lock: Lock
    unreachable: dict[str, str] = field(default_factory=dict)  # what could not be asked, and why


@contextmanager
def _asking(result: Relocked, name: str) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        result.unreachable[name] = error.message


def relock(inputs: Inputs, *, survey: bool = True) -> Relocked:
    """What cannot be asked keeps its locked value, or stays unresolved."""
    result = Relocked(inputs.lock)
    for name in inputs.lock.sources:
        _relock_source(inputs, name, result)
    for name, text in wanted_images(inputs.manifest).items():
        with _asking(result, f"{name}.digest"):
            reference = parse_reference(text)
            if isinstance(reference, RegistryReference):
                inputs.context.require_network(text)
            digest = open_image(reference, inputs.context).digest
            if digest != inputs.lock.images[name].digest:
                inputs.lock = inputs.lock.with_image(name, LockedImage(inputs.lock.images[name].image, digest))
    if survey and "base.digest" not in result.unreachable:
        with _asking(result, "base.survey"):
            survey_for_lock(inputs, {})
    result.lock = inputs.lock
    return result


def _relock_source(inputs: Inputs, name: str, result: Relocked) -> None:
    pin, source = inputs.manifest.pins[name], inputs.lock.sources[name]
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
    manifest, notes = inputs.manifest, Build(inputs.manifest, "layer")
    trees = {name: already_patched.get(name) or stages.patch_upstream(inputs, name, notes) for name in manifest.pins}
    patched = {name: tree for name, tree in trees.items() if tree}
    tables = stages.load_tables(inputs, notes, partial=False)
    contents = Contents(patched, {})
    survey = survey_of(
        inputs, question_for(contents, manifest, flydsl_names(t.table for t in tables) if tables else None)
    )
    check_base(survey, manifest.base, contents.swaps(), manifest.pins, stages.pinned_commits(inputs))
    record_survey(inputs, survey)


def differences(old: Lock | None, new: Lock) -> list[str]:
    if old is None:
        return ["there is no lock yet"]
    before, after = old.values(), new.values()
    changed = [
        f"{name}: {before.get(name) or 'unresolved'} -> {after.get(name) or 'unresolved'}"
        for name in sorted(before.keys() | after.keys())
        if before.get(name) != after.get(name)
    ]
    return changed or (
        [] if old == new else ["the lock was made for other pins, patches or tables than the manifest's"]
    )
