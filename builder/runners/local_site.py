"""`--runner local`: what this machine has installed, with no container."""

from builder.runners.gpu_memory import WhenGpusAreFree
from builder.runners.gpus import amd_gpus
from builder.runners.local import LocalRunner
from builder.runners.nodes import run_here
from builder.runners.site import ImageToRun, Site, Target, why_no_gpu
from builder.support.context import Context


class LocalSite(Site):
    runs_processes_here = True

    @property
    def uses_image(self) -> bool:
        return False

    def open(self, wanted: ImageToRun, context: Context, needs_gpu: bool) -> Target:
        no_gpu = why_no_gpu(amd_gpus(), wanted.gpu, "this machine")
        if no_gpu and needs_gpu:
            raise no_gpu
        return Target(WhenGpusAreFree(LocalRunner(), run_here, context.progress), None, amd_gpus(), no_gpu)
