"""The pod in which sglang runs, as a job of the gate or in a deployment."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from builder.runners.container_settings import CAPABILITIES, GPU_RESOURCE, MODEL_CACHE, SHARED_MEMORY_GIB
from builder.runners.kubernetes.pod_template import CONTAINER, Document, merged, read_pod_template
from builder.runners.workers import KubernetesOptions, Where
from builder.support.errors import BadInput

_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = re.compile(rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*")
_NAMESPACE = re.compile(rf"(?=.{{1,63}}$){_LABEL}")


def require_name(name: str, option: str, form: re.Pattern[str] = _SUBDOMAIN) -> None:
    if not form.fullmatch(name):
        raise BadInput(f"{option} is {name[:80]!r}, which is no valid name", hint="use small letters, digits and `-`")


def options_from(where: Where) -> KubernetesOptions:
    if where.kube_namespace is not None:
        require_name(where.kube_namespace, "--kube-namespace", _NAMESPACE)
    if where.kube_claim is not None:
        require_name(where.kube_claim, "--kube-claim")
    for name in where.kube_secrets:
        require_name(name, "--kube-secret")
    for name in where.kube_pull_secrets:
        require_name(name, "--kube-pull-secret")
    return KubernetesOptions(
        where.kube_context,
        where.kube_namespace,
        where.kube_claim,
        tuple(where.kube_secrets),
        tuple(where.kube_pull_secrets),
        read_pod_template(Path(where.kube_pod_template)) if where.kube_pod_template else "{}",
    )


def literal(text: str) -> str:
    """Kubernetes expands `$(NAME)` in a command and in variables, and reads `$$` as `$`."""
    return text.replace("$", "$$")


def _templates_container(options: KubernetesOptions) -> Document:
    container: Document = json.loads(options.pod_template).get("spec", {}).get("containers", [{}])[0]
    return container


def has_a_volume_for_weights(options: KubernetesOptions) -> bool:
    mounts = _templates_container(options).get("volumeMounts", [])
    return bool(options.claim) or any(mount["mountPath"] == MODEL_CACHE for mount in mounts)


def pod_for(
    image: str,
    command: Sequence[str],
    env: Mapping[str, str],
    gpus: int,
    options: KubernetesOptions,
    *,
    may_write_weights: bool,
    more: Document,
) -> Document:
    """A pod template. `more` is laid over it, and then the user's template."""
    weights: Document = {"emptyDir": {}}
    if options.claim:
        weights = {"persistentVolumeClaim": {"claimName": options.claim, "readOnly": not may_write_weights}}
    variables = {"PYTHONUNBUFFERED": "1", "HF_HUB_CACHE": f"{MODEL_CACHE}/hub", **env}
    container: Document = {
        "name": CONTAINER,
        "image": image,
        "command": list(map(literal, command)),
        "env": [{"name": name, "value": literal(value)} for name, value in variables.items()],
        # No seccomp profile is named. Kubernetes then applies none, and naming that breaks its `baseline` policy.
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"], "add": list(CAPABILITIES)},
        },
        "volumeMounts": [
            {"name": "dayzero-shm", "mountPath": "/dev/shm"},
            {"name": "dayzero-weights", "mountPath": MODEL_CACHE, "readOnly": not may_write_weights},
        ],
    }
    if gpus:
        container["resources"] = {"limits": {GPU_RESOURCE: gpus}}
    if options.secrets:
        container["envFrom"] = [{"secretRef": {"name": name}} for name in options.secrets]
    spec: Document = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named sglang would set SGLANG_PORT, which sglang reads
        "tolerations": [{"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}],
        "containers": [container],
        "volumes": [
            {"name": "dayzero-shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{SHARED_MEMORY_GIB}Gi"}},
            {"name": "dayzero-weights", **weights},
        ],
    }
    if options.pull_secrets:
        spec["imagePullSecrets"] = [{"name": name} for name in options.pull_secrets]
    pod: Document = merged(merged({"metadata": {}, "spec": spec}, more), json.loads(options.pod_template))
    pod["metadata"] = merged(pod["metadata"], more["metadata"])  # our labels select the pod
    used = {mount["name"] for each in pod["spec"]["containers"] for mount in each["volumeMounts"]}
    pod["spec"]["volumes"] = [
        each for each in pod["spec"]["volumes"] if each["name"] in used or each not in spec["volumes"]
    ]
    return pod
