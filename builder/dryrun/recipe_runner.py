"""The dry runner of a recipe, with all that its image will hold."""

from builder.dryrun.gpu_libraries import gpu_libraries
from builder.dryrun.hosts import DryRunHost
from builder.dryrun.own_contents import own_contents
from builder.dryrun.runner import DryRunner
from builder.patches.patched_tree import PatchedTree
from builder.recipe.sources.inputs import Inputs
from builder.tables.tuned_set import TunedSet


def runner_for(
    inputs: Inputs,
    source: PatchedTree,
    place: DryRunHost,
    unchecked: list[str],
    tuned: TunedSet | None = None,
    *,
    stock: bool = False,
) -> DryRunner:
    """With `stock`, without the recipe's packages, files, tables and patches to aiter."""
    own = None if stock else own_contents(inputs, place, unchecked)
    libraries = gpu_libraries(inputs, tuned or TunedSet(inputs, source, stock=stock), place, stock=stock)
    return DryRunner(inputs.manifest, source, place, inputs.context, own, libraries)
