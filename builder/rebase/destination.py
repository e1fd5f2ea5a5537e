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
from builder.recipe.sources.image_files import ImageFilesystem
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.installed import locate_packages
from builder.recipe.sources.release_images import base_for, find_base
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


def request_for(manifest: Manifest, request: RebaseRequest) -> RebaseRequest:
    own = request.get("manifests", {}).get(str(manifest.path))
    return {**request, **own} if own else request
