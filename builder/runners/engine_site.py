"""`--runner engine` and `--runner ssh://HOST`: containers of Docker or Podman."""

from typing import TYPE_CHECKING

from builder.oci.engine.ssh import parse_ssh
from builder.oci.model import Image
from builder.oci.reference import RegistryReference, parse_reference
from builder.oci.stores import open_image
from builder.runners.gpu_memory import WhenGpusAreFree
from builder.runners.gpus import amd_gpus
from builder.runners.interface import lost_if_unreachable
from builder.runners.kernel_caches import KernelCaches
from builder.runners.local import LocalRunner
from builder.runners.nodes import describe_node, shell_of
from builder.runners.site import CommandPlace, ImageToRun, Site, Target, why_no_gpu
from builder.runners.workers import Where, Worker
from builder.support.context import Context
from builder.support.errors import DayzeroError
from builder.support.settings import engine_host

if TYPE_CHECKING:
    from builder.oci.engine.client import Engine


class EngineSite(Site):
    scheme = "ssh"

    @classmethod
    def worker_for(cls, kind: str, address: str | None, where: Where) -> Worker:
        host = address or engine_host() or ""
        if not host.startswith("ssh://"):
            return Worker(kind)
        parse_ssh(host)
        return Worker(kind, host)

    def open(self, wanted: ImageToRun, context: Context, needs_gpu: bool) -> Target:
        no_gpu = None if self.worker.host else why_no_gpu(amd_gpus(), wanted.gpu, "this machine")
        if no_gpu and needs_gpu:
            raise no_gpu
        from builder.runners.container import ContainerRunner

        engine = connect(self.worker)
        with lost_if_unreachable():
            node = describe_node(engine.link)
        no_gpu = no_gpu or why_no_gpu(node.gpus, wanted.gpu, engine.host)
        if no_gpu and needs_gpu:
            raise no_gpu
        image, ref = wanted.open(False)
        name = into_engine(engine, image, ref, wanted.name, context)
        containers = ContainerRunner(engine, node, name, KernelCaches(context.cache, image.digest))
        runner = WhenGpusAreFree(containers, shell_of(engine.link), context.progress)
        return Target(runner, image.digest, node.gpus, no_gpu, image)

    def holds(self, wanted: ImageToRun, context: Context) -> bool:
        try:
            return self.is_this_machine and connect(self.worker).holds(wanted.open(False)[0])
        except DayzeroError:
            return False

    def for_command(self, wanted: ImageToRun, context: Context) -> CommandPlace:
        engine = connect(self.worker)
        env = {"DOCKER_HOST": self.worker.host or engine.host}
        if wanted.ref:
            image = open_image(parse_reference(wanted.ref), context)
            env["DAYZERO_IMAGE"] = into_engine(engine, image, wanted.ref, wanted.name, context)

        def confirm() -> None:
            with lost_if_unreachable():  # or the command failed for the want of its engine
                engine.inspect("dayzero")

        return CommandPlace(LocalRunner(), env, confirm)


def connect(worker: Worker) -> "Engine":
    from builder.oci.engine.client import Engine

    if not worker.host:
        return Engine()
    with lost_if_unreachable():  # another node may take the job
        return Engine(worker.host)


def into_engine(engine: "Engine", image: Image, ref: str, recipe_name: str, context: Context) -> str:
    """Pull or load the image unless the engine has it. Returns its name there."""
    reference = parse_reference(ref)
    if isinstance(reference, RegistryReference):
        pinned = reference.pinned(image.digest)
        if engine.inspect(str(pinned)) is None:
            engine.pull(pinned, context.progress)
        return str(pinned)
    name = f"localhost/dayzero:sha256-{image.digest[7:39]}"
    if engine.inspect(name) is None:
        engine.load(image, name, context.progress, [f"localhost/dayzero:{recipe_name}"])
    return name
