"""The image that a job runs in, brought to the worker that runs it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from builder.engine.gpus import amd_gpus
from builder.errors import BadInput, DayzeroError, Unavailable
from builder.gate.need import Need
from builder.image.labels import KIND_LABEL
from builder.oci.layout import LayoutStore, write_layout
from builder.oci.model import Image, hex_of
from builder.oci.reference import EngineReference, LocalReference, RegistryReference, parse_reference
from builder.oci.stores import open_image
from builder.pipeline.records import latest_record
from builder.recipe.manifest import Manifest
from builder.runners.interface import Runner, lost_if_unreachable
from builder.runners.kernel_caches import KernelCaches
from builder.runners.workers import Worker
from builder.support.context import Context

if TYPE_CHECKING:
    from builder.engine.client import Engine


@dataclass(frozen=True)
class Target:
    runner: Runner
    digest: str | None  # None where the job does not run in an image that we can name
    gpus: list[str] | None  # None until Slurm has chosen a node
    no_gpu: Unavailable | None = None  # why the job cannot have the recipe's GPU
    image: Image | None = None


def image_to_use(
    manifest: Manifest | Need, ref: str | None, context: Context, *, prefer_pushed: bool = False
) -> tuple[Image, str]:
    """The image and its reference."""
    if ref is None:
        if isinstance(manifest, Need):
            raise BadInput("no image is named", hint="name one with --image")
        record = latest_record(manifest, context.cache)
        layout = record["layout"] and f"oci:{record['layout']}:{record['tag']}"
        pushed = record["pushed"] and f"{record['pushed']}@{record['digest']}"
        ref = (pushed or layout) if prefer_pushed else (layout or pushed)
        if ref is None:
            loaded = f", or pass --image docker-daemon:{record['loaded']}" if record["loaded"] else ""
            raise BadInput(
                "the latest build is only in an engine, where it has no digest",
                hint=f"build it with --out or --push{loaded}",
            )
    return open_image(parse_reference(ref), context), ref


def _runnable(
    manifest: Manifest | Need, ref: str | None, context: Context, prefer_pushed: bool = False
) -> tuple[Image, str]:
    image, ref = image_to_use(manifest, ref, context, prefer_pushed=prefer_pushed)
    if image.labels.get(KIND_LABEL) == "layer-only":
        raise BadInput(
            f"{ref} is a layer-only image, which cannot run", hint="run `dayzero build` where the base is in reach"
        )
    return image, ref


def _why_no_gpu(gpus: list[str], manifest: Manifest | Need, where: str) -> Unavailable | None:
    if not gpus:
        return Unavailable(f"{where} has no AMD GPU", hint="run it on the GPU node, or name one with --runner")
    if manifest.gpu not in gpus:
        return Unavailable(f"{where} has no {manifest.gpu} GPU, only {gpus[0]}", hint="use the manifest for this GPU")
    return None


def open_target(
    manifest: Manifest | Need, ref: str | None, worker: Worker, context: Context, *, needs_gpu: bool = True
) -> Target:
    from builder.engine.nodes import describe_node, run_here, shell_of
    from builder.runners.gpu_memory import WhenGpusAreFree

    if ref and not worker.uses_image:
        raise BadInput("this runner uses what the machine has installed, not an image", hint="leave out --image")
    if worker.kind == "slurm":
        return _in_slurm(manifest, ref, worker, context)
    no_gpu = None if worker.host else _why_no_gpu(amd_gpus(), manifest, "this machine")
    if no_gpu and needs_gpu:
        raise no_gpu
    if worker.kind == "local":
        from builder.runners.local import LocalRunner

        return Target(WhenGpusAreFree(LocalRunner(), run_here, context.progress), None, amd_gpus(), no_gpu)
    from builder.runners.container import ContainerRunner

    engine = connect(worker)
    with lost_if_unreachable():
        node = describe_node(engine.link)
    no_gpu = no_gpu or _why_no_gpu(node.gpus, manifest, engine.host)
    if no_gpu and needs_gpu:
        raise no_gpu
    image, ref = _runnable(manifest, ref, context)
    name = into_engine(engine, image, ref, manifest, context)
    runner = ContainerRunner(engine, node, name, KernelCaches(context.cache, image.digest))
    return Target(
        WhenGpusAreFree(runner, shell_of(engine.link), context.progress), image.digest, node.gpus, no_gpu, image
    )


def is_loaded_here(manifest: Manifest | Need, ref: str | None, worker: Worker, context: Context) -> bool:
    """Whether the worker is this machine's engine, and could run the image with nothing to fetch."""
    if worker.kind != "engine" or worker.host:
        return False
    try:
        return connect(worker).holds(_runnable(manifest, ref, context)[0])
    except DayzeroError:
        return False


def connect(worker: Worker) -> "Engine":
    from builder.engine.client import Engine

    if not worker.host:
        return Engine()
    with lost_if_unreachable():  # another node may take the job
        return Engine(worker.host)


def into_engine(engine: "Engine", image: Image, ref: str, manifest: Manifest | Need, context: Context) -> str:
    """Pull or load the image unless the engine has it. Returns its name there."""
    reference = parse_reference(ref)
    if isinstance(reference, RegistryReference):
        pinned = reference.pinned(image.digest)
        if engine.inspect(str(pinned)) is None:
            engine.pull(pinned, context.progress)
        return str(pinned)
    name = f"localhost/dayzero:sha256-{image.digest[7:39]}"
    if engine.inspect(name) is None:
        engine.load(image, name, context.progress, [f"localhost/dayzero:{manifest.name}"])
    return name


def _in_slurm(manifest: Manifest | Need, ref: str | None, worker: Worker, context: Context) -> Target:
    from builder.runners.enroot import squashfs_of
    from builder.runners.slurm import SlurmRunner, whole_node
    from builder.runners.slurm_containers import Container, available_container

    options, progress = worker.slurm_options, context.progress
    if not worker.uses_image:
        return Target(SlurmRunner(options, Container(), progress), None, None)
    kind = available_container() if worker.container == "auto" else worker.container
    image, ref = _runnable(manifest, ref, context, prefer_pushed=True)
    reference, squashfs = parse_reference(ref), None
    is_thin = isinstance(image.store, LayoutStore) and not all(map(image.store.holds, image.layers))
    if isinstance(reference, RegistryReference):
        reference = reference.pinned(image.digest)
        if kind == "pyxis":
            squashfs = squashfs_of(
                reference, SlurmRunner([*whole_node(options), *options], Container(), progress), context
            )
    elif kind == "pyxis" or is_thin or isinstance(reference, EngineReference):
        raise BadInput(
            f"{kind} cannot read {ref}", hint="put the image into a registry that the nodes reach, with --push"
        )
    else:  # Apptainer cannot choose among a layout's images, so it gets one that links to this image alone
        reference = LocalReference("oci", context.cache.root / "images" / f"alone-{hex_of(image.digest)}")
        write_layout(
            image, reference.path, "image", progress, base_at=ref if isinstance(image.store, LayoutStore) else None
        )
    runner = SlurmRunner(
        options, Container(kind, reference, squashfs), progress, KernelCaches(context.cache, image.digest)
    )
    return Target(runner, image.digest, None, image=image)
