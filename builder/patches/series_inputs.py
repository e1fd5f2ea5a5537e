"""A recipe with other patches, or at another source, for the commands that compare a series with an upstream."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from builder.patches.patched_tree import PatchedTree, apply_series
from builder.patches.series import holds_patches, load_series
from builder.recipe.manifest import Manifest, SeriesChoice
from builder.recipe.python_section import check_packages, python_section, with_packages
from builder.recipe.sources.fetch import exact_pin
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.opened_recipe import Recipe
from builder.support.errors import BadInput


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


def at_packages(inputs: Inputs, lines: Sequence[str]) -> Inputs:
    """The recipe with these lines in python.packages."""
    if not lines:
        return inputs
    manifest = inputs.manifest
    section = with_packages(python_section(manifest.sections), list(lines))
    check_packages(section, manifest.path)
    return inputs.with_manifest(replace(manifest, sections={**manifest.sections, "python": section}))


def folders_of_package_patches(manifest: Manifest) -> list[str]:
    """The name of each folder of patches that may be for an installed package."""
    return [name for name in manifest.patched_packages if holds_patches(manifest.series[name].folder)]


def packages_with_patches(inputs: Inputs) -> list[str]:
    """Those that the manifest names, and those of the others that the image has."""
    are_named = bool(python_section(inputs.manifest.sections).patches)
    return [name for name in folders_of_package_patches(inputs.manifest) if are_named or inputs.package_tree(name)]


def at_ref(inputs: Inputs, name: str, ref: str | None) -> Inputs:
    if ref and name not in inputs.manifest.pins:
        return at_packages(inputs, [ref if re.search("[=<>@]", ref) else f"{name}=={ref}"])
    return inputs.varied(exact_pin(inputs.manifest.pins[name], ref, inputs.context)) if ref else inputs


def patched_source(inputs: Inputs, name: str) -> PatchedTree:
    tree = inputs.tree(name)
    return apply_series(tree, load_series(inputs.manifest.series[name]).chosen(inputs.manifest.gpu, tree.version))


def patched_aiter(inputs: Inputs) -> PatchedTree | None:
    return patched_source(inputs, "aiter") if load_series(inputs.manifest.series["aiter"]).patches else None
