"""`--runner kubernetes`: Jobs in one namespace, of an image that the nodes pull from a registry."""

from builder.oci.reference import RegistryReference, parse_reference
from builder.runners.kernel_caches import KernelCaches
from builder.runners.kubernetes.kubectl import connect
from builder.runners.kubernetes.pod import has_a_volume_for_weights, options_from
from builder.runners.kubernetes.runner import KubernetesRunner
from builder.runners.site import ImageToRun, Site, Target
from builder.runners.workers import Where, Worker
from builder.support.context import Context
from builder.support.errors import BadInput


class KubernetesSite(Site):
    queues_jobs = True
    takes_kubernetes_options = True

    @classmethod
    def worker_for(cls, kind: str, address: str | None, where: Where) -> Worker:
        return Worker(kind, kubernetes=options_from(where))

    @property
    def keeps_weights(self) -> bool:
        return has_a_volume_for_weights(self.worker.kubernetes)

    def open(self, wanted: ImageToRun, context: Context, needs_gpu: bool) -> Target:
        image, ref = wanted.open(True)
        reference = parse_reference(ref)
        if not isinstance(reference, RegistryReference):
            raise BadInput(
                f"Kubernetes cannot read {ref}", hint="put the image into a registry that the nodes reach, with --push"
            )
        options = self.worker.kubernetes
        pinned = str(reference.pinned(image.digest))
        kernels = KernelCaches(context.cache, image.digest)
        runner = KubernetesRunner(connect(options), options, pinned, wanted.gpu, kernels, context.progress)
        return Target(runner, image.digest, None, image=image)
