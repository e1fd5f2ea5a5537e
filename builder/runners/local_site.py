"""`--runner local`: what this machine has installed, with no container."""

from builder.engine.gpus import amd_gpus
from builder.engine.nodes import run_here
from builder.recipe.manifest import Served
from builder.runners.gpu_memory import WhenGpusAreFree
from builder.runners.local import LocalRunner
from builder.runners.site import Site, Target, why_no_gpu
from builder.support.context import Context


class LocalSite(Site):
    runs_processes_here = True

    @property
    def uses_image(self) -> bool:
        return False

    def open(self, recipe: Served, ref: str | None, context: Context, needs_gpu: bool) -> Target:
        no_gpu = why_no_gpu(amd_gpus(), recipe, "this machine")
        if no_gpu and needs_gpu:
            raise no_gpu
        return Target(WhenGpusAreFree(LocalRunner(), run_here, context.progress), None, amd_gpus(), no_gpu)
