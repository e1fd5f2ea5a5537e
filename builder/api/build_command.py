"""`dayzero build`. It lives here because --push and --smoke join the build to stages that come after it."""

import os
from pathlib import Path
from typing import Literal

from builder.image.build.entry import Overrides, build_recipe
from builder.image.build.results import Build, BuildOptions, Push
from builder.oci.reference import parse_registry_reference
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.opened_recipe import Recipe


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
    options = BuildOptions(
        method=method,
        layer_only=layer_only,
        partial=partial,
        out=Path(os.path.abspath(out)) if out else None,
        push=_guarded_push(push) if push else None,
        load=load,
        proofs=proofs,
        engine=engine,
        dry_run=dry_run,
    )
    result, inputs = build_recipe(recipe, options, Overrides(base, sglang, aiter, overlay), locked=locked)
    if smoke:
        _run_quick_gate(result, inputs)
    return result


def _guarded_push(ref: str) -> Push:
    from builder.release.protection import refuse_to_move_a_release

    return Push(parse_registry_reference(ref), refuse_to_move_a_release)


def _run_quick_gate(build: Build, inputs: Inputs) -> None:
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
