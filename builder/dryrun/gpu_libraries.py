"""The GPU libraries that a dry run outside the image has as they really are. The others are recorded."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from builder.dryrun.hosts import DryRunHost, Interpreter
from builder.dryrun.simulator.events import GPU_LIBRARIES
from builder.patches.patched_tree import PatchedTree
from builder.patches.series_inputs import patched_source
from builder.recipe.sources.gpu_packages import FOR_A_GPU
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.tree import FileState
from builder.support.context import Context
from builder.support.errors import Unavailable
from builder.support.files import content_key
from builder.tables.kinds import TRITON
from builder.tables.recipe_aiter import runnable_aiter
from builder.tables.rules import JUNE_2026_RULES
from builder.tables.tuned_set import TunedSet

# The one that aiter's .github/scripts/install_triton.sh asks for. A ROCm image has AMD's build of it.
TRITON_RELEASE = "3.7.0"


class GpuLibraries(NamedTuple):
    aiter: PatchedTree | None = None  # with the recipe's patches and tables
    why_no_aiter: str = "it was not asked for"
    token_buckets: tuple[int, ...] = JUNE_2026_RULES.buckets  # at which aiter is asked for its keys
    triton_configs: Mapping[str, FileState] = MappingProxyType({})  # the recipe's, by their path in sglang's source
    declared: Mapping[str, PatchedTree] = MappingProxyType({})  # by import name; their source is read, and not run


def _own_libraries(inputs: Inputs) -> dict[str, PatchedTree]:
    """Those that the recipe installs or patches."""
    installed = {wheel.name.replace("-", "_") for wheel in inputs.wheels() if FOR_A_GPU.match(wheel.name)}
    patched = set(inputs.manifest.patched_packages)
    trees = {}
    for name in sorted((installed | patched) & set(GPU_LIBRARIES) - {"aiter", "triton"}):
        if tree := inputs.package_tree(name):
            trees[name] = patched_source(inputs, name) if name in patched else PatchedTree(tree)
    return trees


def gpu_libraries(inputs: Inputs, tuned: TunedSet, place: DryRunHost, *, stock: bool = False) -> GpuLibraries:
    buckets = tuned.moe.rules.buckets
    if place.holds_the_sources:
        return GpuLibraries(token_buckets=buckets)
    tables = tuned.ours
    configs = tables.files([kind for kind in tables.kinds if kind == TRITON])
    triton_configs = {f"python/{path}": FileState(file.data) for path, file in configs.items()}
    try:
        declared = {} if stock else _own_libraries(inputs)
    except Unavailable:  # own_contents says so
        declared = {}
    aiter = runnable_aiter(inputs, stock=stock)
    if isinstance(aiter, Unavailable):
        return GpuLibraries(None, aiter.message, buckets, triton_configs, declared)
    baked = {path: FileState(file.data) for path, file in tables.files(tables.aiters_kinds).items()}
    return GpuLibraries(aiter.changed(baked), "", buckets, triton_configs, declared)


def triton_site(place: Interpreter, context: Context) -> Path:
    """A folder with the real Triton, for this interpreter."""

    def fill(folder: Path) -> None:
        context.require_network(f"Triton {TRITON_RELEASE}")
        with context.progress.task(f"installing Triton {TRITON_RELEASE}, once: about 700 MB"):
            finished = place.install([f"triton=={TRITON_RELEASE}"], folder)
        if finished.returncode != 0:
            raise Unavailable(f"Triton cannot be installed here: {' '.join(finished.last_lines(1))[:300]}")

    return context.cache.folder("dry-run-trees", content_key(place.identity, "triton", TRITON_RELEASE), fill)
