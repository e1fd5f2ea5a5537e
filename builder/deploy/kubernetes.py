"""A Deployment and a Service for one server."""

from builder.deploy.service import HEALTH_PATH, KEY_FOLDER, KEY_NAME, NEW_KEY, PROBE_SECONDS, WORKING_FOLDER, Service
from builder.runners.container_settings import MODEL_CACHE, SERVER_PORT
from builder.runners.kubernetes.pod import has_a_volume_for_weights, pod_for
from builder.runners.kubernetes.pod_template import Document, merged
from builder.runners.server.timeouts import HEALTH_SECONDS, READY_SECONDS
from builder.runners.workers import KubernetesOptions
from builder.support.errors import BadInput

_READINESS_FAILURES = 3
_LIVENESS_FAILURES = 30  # a restart costs many minutes, so a busy spell must not cause one
_PULL_SECONDS = 3600
_PORT_NAME = "http"


def with_a_claim(options: KubernetesOptions, service: Service) -> KubernetesOptions:
    """It fetches nothing, so it cannot do without a volume."""
    if has_a_volume_for_weights(options):
        return options
    return options._replace(claim=f"{service.name}-weights")


def _probe(failures: int) -> Document:
    return {
        "httpGet": {"path": HEALTH_PATH, "port": _PORT_NAME},
        "periodSeconds": PROBE_SECONDS,
        "timeoutSeconds": HEALTH_SECONDS,
        "failureThreshold": failures,
    }


def _pod(service: Service, options: KubernetesOptions, labels: Document, key_secret: str) -> Document:
    container = {
        "workingDir": WORKING_FOLDER,
        "ports": [{"name": _PORT_NAME, "containerPort": SERVER_PORT}],
        "startupProbe": _probe(READY_SECONDS // PROBE_SECONDS),
        "readinessProbe": _probe(_READINESS_FAILURES),
        "livenessProbe": _probe(_LIVENESS_FAILURES),
    }
    more = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    if service.has_key:
        # Not the folder itself, below which Kubernetes mounts a service account's token.
        mount = {"name": "dayzero-key", "mountPath": f"{KEY_FOLDER}/{KEY_NAME}", "subPath": KEY_NAME, "readOnly": True}
        secret = {"secretName": key_secret, "items": [{"key": KEY_NAME, "path": KEY_NAME}]}
        volume = {"name": "dayzero-key", "secret": secret}
        more = merged(more, {"spec": {"containers": [{"volumeMounts": [mount]}], "volumes": [volume]}})
    pod = pod_for(
        service.image, service.command, service.env, service.gpus, options, may_write_weights=False, more=more
    )
    mounted = [each["mountPath"] for each in pod["spec"]["containers"][0]["volumeMounts"]]
    for folder in service.folders:
        if not any(map(folder.is_relative_to, mounted)):
            raise BadInput(
                f"no volume of the pod holds {folder}",
                hint=f"give a --model-path below {MODEL_CACHE}, where the claim is, or mount it in --kube-pod-template",
            )
    return pod


def kubernetes_objects(service: Service, options: KubernetesOptions, port: int, key_secret: str) -> list[Document]:
    labels = {"app.kubernetes.io/name": "sglang", "app.kubernetes.io/instance": service.name}
    metadata: Document = {"name": service.name, "labels": labels}
    if options.namespace:
        metadata["namespace"] = options.namespace
    deployment = {
        "replicas": 1,
        "strategy": {"type": "Recreate"},  # a rolling update would wait for a second node's GPUs
        "progressDeadlineSeconds": _PULL_SECONDS + READY_SECONDS,
        "selector": {"matchLabels": labels},
        "template": _pod(service, options, labels, key_secret),
    }
    ports = [{"name": _PORT_NAME, "port": port, "targetPort": _PORT_NAME}]
    endpoint = {"type": "ClusterIP", "selector": labels, "ports": ports}
    return [
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": endpoint},
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment},
    ]


def kubernetes_steps(service: Service, options: KubernetesOptions, key_secret: str) -> list[str]:
    kubectl = f"kubectl --namespace {options.namespace}" if options.namespace else "kubectl"
    volume = f"the claim {options.claim}" if options.claim else f"the volume at {MODEL_CACHE}"
    steps = [f"{volume} must hold the models; a Hugging Face cache is its folder hub/"]
    if service.has_key:
        steps.append(
            f"make the key: {NEW_KEY} | {kubectl} create secret generic {key_secret} --from-file={KEY_NAME}=/dev/stdin"
        )
    return [*steps, "start it: kubectl apply -f FILE"]
