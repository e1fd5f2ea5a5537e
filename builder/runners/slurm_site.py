"""`--runner slurm`: jobs of a cluster, under pyxis, under Apptainer, or with what the nodes have installed."""

import shlex

from builder.oci.layout import LayoutStore, write_layout
from builder.oci.reference import EngineReference, LocalReference, RegistryReference, parse_reference
from builder.runners.enroot import squashfs_of
from builder.runners.kernel_caches import KernelCaches
from builder.runners.site import CommandPlace, ImageToRun, Site, Target
from builder.runners.slurm import SlurmRunner, whole_node
from builder.runners.slurm_containers import Container, available_container
from builder.runners.workers import Where, Worker
from builder.support.context import Context
from builder.support.errors import BadInput
from builder.support.files import hex_of


class SlurmSite(Site):
    queues_jobs = takes_slurm_options = True

    @classmethod
    def worker_for(cls, kind: str, address: str | None, where: Where) -> Worker:
        try:
            options = tuple(word for text in where.slurm_options for word in shlex.split(text))
        except ValueError as error:
            raise BadInput(f"--slurm-option cannot be read: {error}", hint="quote it as for a shell") from error
        return Worker(kind, None, where.slurm_container, options)

    @property
    def uses_image(self) -> bool:
        return self.worker.container != "none"

    @property
    def shares_files(self) -> bool:
        return True

    def for_command(self, wanted: ImageToRun, context: Context) -> CommandPlace:
        return CommandPlace(SlurmRunner(self.worker.slurm_options, Container(), context.progress), {})

    def open(self, wanted: ImageToRun, context: Context, needs_gpu: bool) -> Target:
        options = self.worker.slurm_options
        progress = context.progress
        if not self.uses_image:
            return Target(SlurmRunner(options, Container(), progress), None, None)
        kind = available_container() if self.worker.container == "auto" else self.worker.container
        image, ref = wanted.open(True)
        reference = parse_reference(ref)
        squashfs = None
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
            reference = LocalReference("oci", context.cache.new_entry("images", f"alone-{hex_of(image.digest)}"))
            write_layout(
                image, reference.path, "image", progress, base_at=ref if isinstance(image.store, LayoutStore) else None
            )
        runner = SlurmRunner(
            options, Container(kind, reference, squashfs), progress, KernelCaches(context.cache, image.digest)
        )
        return Target(runner, image.digest, None, image=image)
