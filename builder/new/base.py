"""The base and the aiter of a new recipe, where it is for another release or GPU than the one that it starts from."""

from dataclasses import replace

from builder.recipe.manifest import Manifest, Pin
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.release_aiter import aiter_of, did_not_move
from builder.recipe.sources.release_images import NewBase, base_of_the_release
from builder.support.errors import NotFound, Unavailable


def _is_in_reach(inputs: Inputs) -> bool:
    try:
        inputs.image()
    except Unavailable:
        return False
    return True


def base_for_a_draft(inputs: Inputs, start: Manifest, given: str | None, notes: list[str]) -> NewBase:
    """`inputs` has the new pins and GPU, and `start`'s base as retagged for that GPU."""
    manifest = inputs.manifest
    if given:
        return NewBase(given, is_a_guess=False)
    if manifest.gpu != start.gpu and manifest.base == start.base:
        notes.append(f"the base is still {start.base}; set base.image to one for {manifest.gpu}")
    try:
        found = base_of_the_release(replace(start, base=manifest.base), manifest.pins["sglang"], inputs.context, notes)
    except NotFound as error:
        notes.append(f"{error.message}, so the base stays: set `overlay = true` under [sglang], or another base.image")
        found = None
    base = found or NewBase(manifest.base, is_a_guess=manifest.base != start.base)
    if not base.is_a_guess or _is_in_reach(inputs.varied(base=base.image)):
        return base._replace(is_a_guess=False)
    notes.append(f"the base's tag, {base.image}, is a guess; `dayzero lock` shows whether it exists")
    return base


def with_its_aiter(inputs: Inputs, start: Manifest, notes: list[str]) -> Inputs:
    manifest = inputs.manifest
    aiter = manifest.pins["aiter"]
    if manifest.base == start.base or manifest.pins["sglang"] == start.pins["sglang"] or not aiter.is_remote:
        return inputs
    if found := aiter_of(inputs):
        notes.append(f"aiter is at {found.commit}, as {found.origin} has it; --aiter pins another")
        aiter = Pin(aiter.upstream, aiter.git, found.commit)
    elif _is_in_reach(inputs):
        notes.append("aiter is the new base's own; --aiter pins another")
        aiter = aiter.in_base()
    else:
        notes.append(did_not_move(inputs))
        return inputs
    pins = {**manifest.pins, "aiter": aiter}
    # The tables and the source build were chosen for the other aiter.
    return inputs.with_manifest(replace(manifest, pins=pins, tables=(), source_base=None, source_packages=()))
