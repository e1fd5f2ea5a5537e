"""Building a workspace's recipe, with its lock and its record of the latest build."""

from dataclasses import replace
from typing import NamedTuple

import msgspec

from builder.image.build.pipeline import build_image
from builder.image.build.results import Build, BuildOptions
from builder.image.build_records import keep_as_latest
from builder.image.latest_build import BuiltFrom, locked_values, workspace_parts
from builder.oci.reference import LocalReference, parse_reference
from builder.recipe.lock import Lock
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.opened_recipe import Recipe
from builder.support.errors import CheckFailed


class Overrides(NamedTuple):
    """What the command line puts in the place of the manifest's values."""

    base: str | None = None
    sglang: str | None = None
    aiter: str | None = None
    overlay: bool = False


NO_OVERRIDES = Overrides()


def _inputs_with(recipe: Recipe, overrides: Overrides, method: str) -> Inputs:
    inputs = _with_base(recipe.at(sglang=overrides.sglang, aiter=overrides.aiter), overrides.base, method)
    if not overrides.overlay:
        return inputs
    named = {name for name in ("sglang", "aiter") if getattr(overrides, name)}
    overlays = inputs.manifest.overlays | (named or {"sglang"})
    return inputs.with_manifest(replace(inputs.manifest, overlays=overlays))


def build_recipe(
    recipe: Recipe, options: BuildOptions, overrides: Overrides = NO_OVERRIDES, *, locked: bool = False
) -> tuple[Build, Inputs]:
    """Make the image, record it as the latest, and add to the lock what was resolved on the way."""
    inputs = _inputs_with(recipe, overrides, options.method)
    if locked:
        _require_locked(inputs.lock, recipe.lock_file.stored(), options)
    parts = workspace_parts(recipe, options.method)  # first, so that an edit during the build does not count as built
    result = build_image(inputs, recipe.workspace, options)
    used_options = []
    # A build with another base or source teaches the lock nothing about the manifest's own.
    if inputs.manifest != recipe.manifest:
        used_options = [f"--{name}" for name, value in overrides._asdict().items() if value]
    elif not locked and inputs.lock != recipe.inputs.lock:
        recipe.inputs.lock = inputs.lock
        if recipe.lock_file.save(inputs.lock):
            result.add("lock", "ok", f"updated {recipe.lock_file.path}")
    built_from = msgspec.to_builtins(BuiltFrom(parts, locked_values(recipe.inputs.lock), used_options))
    keep_as_latest({**result.to_json(), "built_from": built_from}, recipe.manifest, recipe.context.cache)
    return result, inputs


def _with_base(inputs: Inputs, base: str | None, method: str) -> Inputs:
    if not base:
        return inputs
    if isinstance(reference := parse_reference(base), LocalReference):
        base = str(reference)
    if method == "source":
        return inputs.with_manifest(replace(inputs.manifest, source_base=base))
    return inputs.varied(base=base)


def _require_locked(lock: Lock, stored: Lock | None, options: BuildOptions) -> None:
    unused = {
        "source_base.digest" if options.method == "layer" else "base.digest",
        *(["base.digest"] if options.layer_only else []),
        *(["python.packages"] if options.method == "source" else []),
    }
    open_values = [name for name in lock.unresolved if name not in (*unused, "quantize.revision")]
    if stored != lock or open_values:
        details = [f"{name} is unresolved" for name in open_values]
        raise CheckFailed(
            "the lock does not cover this build, and --locked is set",
            details=details,
            hint="run: dayzero lock",
        )
