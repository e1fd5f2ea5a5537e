"""Where a rebase goes: the new pins, and the base and aiter that go with them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from builder.patches.series_inputs import at_packages
from builder.rebase.state import Destination, RebaseRequest
from builder.recipe.manifest import Manifest, Pin
from builder.recipe.manifest_writer import pin_values
from builder.recipe.sources.fetch import exact_pin
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.release_aiter import aiter_of, did_not_move
from builder.recipe.sources.release_images import base_of_the_release
from builder.recipe.sources.remotes import resolve_ref
from builder.recipe.upstreams import AITER
from builder.support.errors import BadInput, NotFound, Unavailable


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
    is_a_guess = False
    if not series_only:
        if base is None and "sglang" not in manifest.overlays:  # an overlay is for staying on a base
            base, is_a_guess = base_of_the_release(manifest, pins.get("sglang"), context, notes) or (None, False)
        moved = inputs.varied(*pins.values(), base=base)
        if base and _is_there(moved, notes):
            is_a_guess = False
        if base:
            pins = _with_its_aiter(moved, pins, notes)
        elif "sglang" in pins and "aiter" not in pins:
            notes.append(f"aiter did not move, since the base did not: it stays at {manifest.pins['aiter'].label}")
    values = {name: pin_values(pin) for name, pin in pins.items()}
    return {"pins": values, "base": base, "base_is_a_guess": is_a_guess, "notes": notes}


def _is_there(inputs: Inputs, notes: list[str]) -> bool:
    """Whether the new base could be opened."""
    try:
        inputs.image()
    except NotFound as error:
        raise NotFound(
            f"there is no base image {inputs.manifest.base}",
            details=[error.message],
            hint="name one with --base, or stay on the present one with --overlay",
        ) from error
    except Unavailable as error:
        notes.append(f"the new base was not checked, and its digest stays unresolved: {error.message}")
        return False
    return True


def _with_its_aiter(inputs: Inputs, pins: dict[str, Pin], notes: list[str]) -> dict[str, Pin]:
    """A new base usually holds a new aiter, and the layer must be made for that one."""
    aiter = inputs.manifest.pins["aiter"]
    if "aiter" in pins or not aiter.is_remote:
        return pins
    if (found := aiter_of(inputs, reads_layers=True)) is None:
        notes.append(did_not_move(inputs))
        return pins
    if found.commit == inputs.lock.sources["aiter"].commit:
        return pins
    notes.append(f"aiter follows the new base to commit {found.commit}, as {found.origin} has it")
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


def request_for(manifest: Manifest, request: RebaseRequest) -> RebaseRequest:
    own = request.get("manifests", {}).get(str(manifest.path))
    return {**request, **own} if own else request
