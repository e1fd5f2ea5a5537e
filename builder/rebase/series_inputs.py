"""A recipe with other patches, or at another source, for the commands that compare a series with an upstream."""

import os
from dataclasses import replace
from pathlib import Path

from builder.errors import BadInput
from builder.proofs.runner import Prover
from builder.recipe.manifest import SeriesChoice
from builder.sources.fetch import exact_pin
from builder.sources.inputs import Inputs
from builder.sources.opened_recipe import Recipe


def with_series(inputs: Inputs, name: str, folder: Path) -> Inputs:
    """The recipe with someone else's patches for one upstream, and their proofs if they have any."""
    if not folder.is_dir():
        raise BadInput(
            f"--patches names {folder}, which is not a folder", hint="name the folder that holds the patch files"
        )
    manifest = inputs.manifest
    if folder == manifest.series[name].folder:
        return inputs
    proofs = next(
        (place for place in (folder / "proofs", folder.parent / "proofs") if place.is_dir()), folder / "proofs"
    )
    return inputs.with_manifest(
        replace(manifest, series={**manifest.series, name: SeriesChoice(folder)}, proofs=proofs)
    )


def series_inputs(recipe: Recipe, name: str, patches: str | Path | None, made_for: str | None) -> Inputs:
    """The recipe at the source that the series was made for."""
    inputs = with_series(recipe.inputs, name, Path(os.path.abspath(patches))) if patches else recipe.inputs
    return at_ref(inputs, name, made_for)


def at_ref(inputs: Inputs, name: str, ref: str | None) -> Inputs:
    return inputs.varied(exact_pin(inputs.manifest.pins[name], ref, inputs.context)) if ref else inputs


def prover_for(inputs: Inputs) -> Prover:
    return Prover(inputs.manifest.proofs, inputs.manifest.gpu, inputs.context, set_up=True)
