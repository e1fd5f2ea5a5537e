"""`dayzero build`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Literal

import msgspec

from builder.build.image import build_image
from builder.build.results import Build, BuildOptions
from builder.errors import CheckFailed
from builder.oci.reference import LocalReference, parse_reference, parse_registry_reference
from builder.recipe.lock import Lock
from builder.records.builds import keep_as_latest
from builder.records.latest_build import BuiltFrom, locked_values, workspace_parts
from builder.sources.inputs import Inputs
from builder.sources.opened_recipe import Recipe


def build(
    recipe: Recipe,
    *,
    method: Literal["layer", "source"] = "layer",
    base: str | None = None,
    sglang: str | None = None,
    aiter: str | None = None,
    layer_only: bool = False,
    partial: bool = False,
    out: str | Path | None = None,
    push: str | None = None,
    load: bool = False,
    engine: Literal["auto", "docker", "buildah"] = "auto",
    proofs: bool = True,
    smoke: bool = False,
    locked: bool = False,
    dry_run: bool = True,
    overlay: bool = False,
) -> Build:
    """Make the image, deliver it, and add to the lock what was resolved on the way."""
    inputs = _with_base(recipe.at(sglang=sglang, aiter=aiter), base, method)
    if overlay:
        names = {name for name, ref in (("sglang", sglang), ("aiter", aiter)) if ref} or {"sglang"}
        inputs = inputs.with_manifest(replace(inputs.manifest, overlays=inputs.manifest.overlays | names))
    layout, target = Path(os.path.abspath(out)) if out else None, parse_registry_reference(push) if push else None
    options = BuildOptions(method, layer_only, partial, layout, target, load, proofs, engine, dry_run)
    if locked:
        _require_locked(inputs.lock, recipe.lock_file.stored(), options)
    parts = workspace_parts(recipe, method)  # first, so that an edit during the build does not count as built
    result = build_image(inputs, recipe.workspace, options)
    # A build with another base or source teaches the lock nothing about the manifest's own.
    if inputs.manifest == recipe.manifest and not locked and inputs.lock != recipe.inputs.lock:
        recipe.inputs.lock = inputs.lock
        if recipe.lock_file.save(inputs.lock):
            result.add("lock", "ok", f"updated {recipe.lock_file.path}")
    overrides = {"--base": base, "--sglang": sglang, "--aiter": aiter, "--overlay": overlay}
    used = [option for option, value in overrides.items() if value and inputs.manifest != recipe.manifest]
    built_from = msgspec.to_builtins(BuiltFrom(parts, locked_values(recipe.inputs.lock), used))
    keep_as_latest({**result.to_json(), "built_from": built_from}, recipe.manifest, recipe.context.cache)
    if smoke:
        _smoke(result, inputs)
    return result


def _with_base(inputs: Inputs, base: str | None, method: str) -> Inputs:
    if not base:
        return inputs
    if isinstance(reference := parse_reference(base), LocalReference):
        base = str(reference)
    if method == "source":
        return inputs.with_manifest(replace(inputs.manifest, source_base=base))
    return inputs.varied(base=base)


def _smoke(build: Build, inputs: Inputs) -> None:
    if build.kind == "layer-only" or not (build.layout or build.pushed):
        build.add("smoke", "not-run", "the quick GPU gate needs a runnable image with a digest")
        return
    from builder.gate.smoke import SmokeOptions, run_smoke

    report = run_smoke(inputs, SmokeOptions(quick=True))
    build.facts["smoke"] = report.to_json()
    details = [f"{check.name}: {check.detail}" for check in report.checks if check.result != "pass"]
    details += report.delivery.lines()
    build.not_attached = report.delivery.not_attached
    build.add("smoke", "ok" if report.verdict == "pass" else report.verdict, "the quick GPU gate", *details)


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
