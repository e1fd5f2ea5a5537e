"""Jobs as Kubernetes Jobs of one pod. No file system is shared: the job's folder is sent, and its outputs are fetched."""

import shlex
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from builder.runners import gpus
from builder.runners.container_settings import MODEL_CACHE, SERVER_PORT
from builder.runners.gpu_memory import wait_for_free_gpus
from builder.runners.hidden_key import with_hidden_key
from builder.runners.interface import Job, Running, filled
from builder.runners.kernel_caches import KernelCaches, packing, with_kernels_in
from builder.runners.kubernetes import in_pod, pod_status
from builder.runners.kubernetes.kubectl import COMMAND_SECONDS, Kubectl, NoAnswer
from builder.runners.kubernetes.pod import has_a_volume_for_weights, pod_for
from builder.runners.kubernetes.pod_template import Document
from builder.runners.kubernetes.running_pod import PYTHON, RunningPod, pause_after
from builder.runners.site import why_no_gpu
from builder.runners.workers import KubernetesOptions
from builder.support import process
from builder.support.errors import BadInput, Unavailable
from builder.support.files import content_key
from builder.support.lifelines import tied
from builder.support.progress import Progress

JOB_LABEL = "dayzero/job"
LEASE_SECONDS = 600
# The Job controller tries again within a minute of the quota's coming free.
QUOTA_PATIENCE = 90
_API_PATIENCE = 600
_KEPT_SECONDS = 3600  # a Job that has ended by itself, for its events
_KERNEL_STORES = f"{MODEL_CACHE}/dayzero-kernels"
_WRITES_ITSELF = f'printf %s "$0" > {in_pod.SCRIPT} && exec "$@"'
# The API server may still be creating the Job when its client has died.
_TWICE = f'"$@"; sleep {COMMAND_SECONDS}; "$@"'


class KubernetesRunner:
    def __init__(
        self,
        kubectl: Kubectl,
        options: KubernetesOptions,
        image: str,
        gpu: str,
        kernels: KernelCaches,
        progress: Progress,
    ) -> None:
        self._kubectl = kubectl
        self._options = options
        self._image = image
        self._gpu = gpu
        self._kernels = kernels
        self._progress = progress

    def _document(self, name: str, job: Job) -> Document:
        script = Path(in_pod.__file__).read_text()
        command = ["sh", "-c", _WRITES_ITSELF, script, *PYTHON, str(in_pod.SCRIPT), "hold", str(LEASE_SECONDS)]
        mount = {"name": "dayzero-job", "mountPath": str(in_pod.HOME)}
        more = {
            "metadata": {"labels": {JOB_LABEL: name}},
            "spec": {
                "restartPolicy": "Never",
                "containers": [{"volumeMounts": [mount], "terminationMessagePolicy": "FallbackToLogsOnError"}],
                "volumes": [{"name": "dayzero-job", "emptyDir": {}}],
            },
        }
        pod = pod_for(self._image, command, {}, job.gpus, self._options, may_write_weights=True, more=more)
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {**pod["metadata"], "name": name},  # a queue's controller reads the Job's labels
            "spec": {"backoffLimit": 0, "ttlSecondsAfterFinished": _KEPT_SECONDS, "template": pod},
        }

    def _events_of(self, name: str) -> list[Document]:
        return self._kubectl.find("events", f"--field-selector=involvedObject.name={name}")

    def _pod_or_reason(self, name: str) -> Document | str:
        """The Job's pod, once it runs. Until then, what it waits for."""
        pods = self._kubectl.find("pods", f"--selector={JOB_LABEL}={name}")
        if not pods:
            return pod_status.why_no_pod(name, self._kubectl.get("job", name), self._events_of(name))
        pod = pods[0]
        pod_status.raise_if_lost(pod["metadata"]["name"], pod)
        if pod_status.is_running(pod):
            return pod
        return pod_status.why_not_running(pod, self._events_of(pod["metadata"]["name"]))

    def _wait_for_pod(self, name: str) -> Document:
        """No time limit of ours runs meanwhile."""
        began = time.monotonic()
        heard = began
        others_seen = began
        said = set()
        while True:
            try:
                try:
                    found = self._pod_or_reason(name)
                except pod_status.QuotaInUse:
                    if self._kubectl.find("pods", f"--selector={JOB_LABEL}"):  # such a pod ends by itself
                        others_seen = time.monotonic()
                    elif time.monotonic() - others_seen > QUOTA_PATIENCE:
                        raise
                    found = "other pods use the namespace's quota"
                heard = time.monotonic()
            except NoAnswer as error:
                if time.monotonic() - heard > _API_PATIENCE:
                    raise
                found = error.message
            if not isinstance(found, str):
                return found
            if found and found not in said:
                self._progress.say(f"the Job {name} waits: {found}")
                said.add(found)
            time.sleep(pause_after(time.monotonic() - began))

    def _check_node(self, pod: RunningPod, node: str, job: Job) -> None:
        """What is wrong with the node must not become a verdict on the image."""
        for folder in map(str, job.reads):
            if not pod.shell(f"[ ! -e {shlex.quote(folder)} ] || echo found"):
                raise BadInput(
                    f"there is no {folder} in the pod",
                    hint=f"give a hub id, or a path in the pod, where --kube-claim is mounted at {MODEL_CACHE}",
                )
        if not job.gpus:
            return
        found = gpus.architectures_in(pod.shell(f"{gpus.list_architectures_command()}; true"))
        if wrong := why_no_gpu(found, self._gpu, f"the node {node}"):
            raise Unavailable(wrong.message, hint="choose the nodes with a nodeSelector, in --kube-pod-template")
        if job.serves:
            wait_for_free_gpus(job, job.env, pod.shell, self._progress)

    @contextmanager
    def _kernel_store(self, job: Job) -> Iterator[str | None]:
        if not (caches := self._kernels.of(job)):
            yield None
            return
        with caches.claim("kubernetes") as store:
            # The lock is this machine's, and the claim may be a whole team's.
            yield f"{_KERNEL_STORES}/{content_key(socket.gethostname(), str(caches.cache.root))[:12]}-{store}"

    @contextmanager
    def start(self, job: Job) -> Iterator[Running]:
        job = with_hidden_key(job)
        name = f"dayzero-{uuid.uuid4().hex[:12]}"
        delete = self._kubectl.command("delete", "job", name, "--ignore-not-found", "--wait=false")

        def stop() -> None:
            if process.run(delete, timeout=COMMAND_SECONDS).returncode:
                self._progress.say(
                    f"warning: the Job may hold its GPUs for {LEASE_SECONDS} s; run: {shlex.join(delete)}"
                )

        if job.serves and not has_a_volume_for_weights(self._options):
            self._progress.say(
                "warning: with no --kube-claim, each server compiles its kernels and fetches a hub model anew, while it holds its GPUs"
            )
        job.log.write_bytes(b"")
        with ExitStack() as stack:
            kernels = stack.enter_context(self._kernel_store(job))
            stack.enter_context(tied(stop, ["sh", "-c", _TWICE, "delete", *delete]))
            self._kubectl.create(self._document(name, job))
            with self._progress.task(f"the Job {name} waits for its pod"):
                started = self._wait_for_pod(name)
            pod = RunningPod(self._kubectl, started["metadata"]["name"], job)
            stack.enter_context(pod.followed())
            self._check_node(pod, started["spec"]["nodeName"], job)
            command = filled(job.command, "127.0.0.1", SERVER_PORT)  # no other pod can reach it
            pod.submit(with_kernels_in(kernels, command, job.start_with) if kernels else command, kernels)
            url = stack.enter_context(pod.tunnelled()) if job.serves else None
            yield Running(pod.exit_code, url, pod.settle, partial(_compiled, pod, kernels) if kernels else None)


def _compiled(pod: RunningPod, kernels: str, names_only: bool) -> bytes:
    return pod.output_of(packing(kernels, names_only))
