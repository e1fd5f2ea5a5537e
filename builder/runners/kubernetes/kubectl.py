"""The user's own `kubectl`, held to one context and one namespace."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from builder.runners.interface import JobLost
from builder.runners.kubernetes.pod_template import CONTAINER, Document
from builder.runners.workers import KubernetesOptions
from builder.support import process
from builder.support.errors import BadInput, Unavailable
from builder.support.parallel import in_parallel

COMMAND_SECONDS = 60
# All that the runner asks of the API server. docs/how-to/kubernetes.md has them as a Role.
RIGHTS = {
    "jobs.batch": ("create", "get", "delete"),
    "pods": ("get", "list"),
    "pods/exec": ("create", "get"),
    "events": ("list",),
}
_REFUSED = re.compile(r"Error from server \((Forbidden|BadRequest|NotFound|Invalid)\)|is invalid|is forbidden| denied ")


class NoAnswer(JobLost):
    """The API server did not answer, or could not reach the pod."""


@dataclass(frozen=True)
class Kubectl:
    cluster: str  # the API server's address
    flags: tuple[str, ...]

    def command(self, *arguments: str) -> list[str]:
        return ["kubectl", *self.flags, *arguments]

    def in_pod(self, pod: str, command: Sequence[str]) -> list[str]:
        return self.command("exec", "--stdin", "--quiet", f"--container={CONTAINER}", pod, "--", *command)

    def _ask(self, *arguments: str, stdin: bytes = b"") -> str:
        finished = process.run(self.command(*arguments), stdin=stdin, timeout=COMMAND_SECONDS)
        if finished.returncode == 0 and not finished.timed_out:
            return finished.stdout
        if _REFUSED.search(finished.stderr):
            raise BadInput(
                f"Kubernetes refused `{' '.join(arguments[:2])}`",
                details=finished.last_lines(4),
                hint="check the namespace, its quota and the pod template",
            )
        raise NoAnswer("Kubernetes' API server does not answer", details=finished.last_lines(1))

    def create(self, document: Document) -> None:
        self._ask("create", "--filename=-", "--validate=strict", stdin=json.dumps(document).encode())

    def get(self, kind: str, name: str) -> Document | None:
        found: Document | None = json.loads(self._ask("get", kind, name, "--ignore-not-found", "-o=json") or "null")
        return found

    def find(self, kind: str, selector: str) -> list[Document]:
        items: list[Document] = json.loads(self._ask("get", kind, selector, "-o=json"))["items"]
        return items


@cache
def _require_rights(kubectl: Kubectl) -> None:
    """Some are first needed after hours in the queue."""

    def lacks(right: tuple[str, str]) -> bool:
        verb, resource = right
        kind, _, part = resource.partition("/")
        asked = process.run(
            kubectl.command("auth", "can-i", verb, kind, f"--subresource={part}"), timeout=COMMAND_SECONDS
        )
        if not asked.stdout.startswith(("yes", "no")):
            raise NoAnswer(
                "Kubernetes' API server cannot be used",
                details=asked.last_lines(1),
                hint="check KUBECONFIG, and that `kubectl get pods` works",
            )
        return asked.stdout.startswith("no")

    rights = [(verb, resource) for resource, verbs in RIGHTS.items() for verb in verbs]
    answers = in_parallel(lacks, rights, len(rights))
    if lacking := [" ".join(right) for right, is_lacking in zip(rights, answers, strict=True) if is_lacking]:
        raise Unavailable(
            f"in this namespace you may not {', '.join(lacking)}",
            hint="name another with --kube-namespace, or ask for the Role in docs/how-to/kubernetes.md",
        )


def connect(options: KubernetesOptions) -> Kubectl:
    """The current context is written out, or `kubectl config use-context` would cut a running job off."""
    if not process.is_installed("kubectl"):
        raise Unavailable("kubectl is not installed", hint="install it, or put it on PATH")
    shown = process.run(["kubectl", "config", "view", "-o=json"], timeout=COMMAND_SECONDS)
    if shown.returncode:
        raise BadInput("kubectl cannot read its configuration", details=shown.last_lines(1), hint="check KUBECONFIG")
    config = json.loads(shown.stdout)
    contexts = {each["name"]: each["context"] for each in config.get("contexts") or ()}
    name = options.context or config.get("current-context")
    if name and name not in contexts:
        raise BadInput(f"the kubeconfig has no context {name}", hint="see `kubectl config get-contexts`")
    namespace = options.namespace
    cluster = ""  # inside a pod, kubectl needs no context
    flags = []
    if name:
        flags.append(f"--context={name}")
        namespace = namespace or contexts[name].get("namespace") or "default"
        servers = {each["name"]: each["cluster"].get("server", "") for each in config.get("clusters") or ()}
        cluster = servers.get(contexts[name].get("cluster"), "")
    if namespace:
        flags.append(f"--namespace={namespace}")
    kubectl = Kubectl(cluster, tuple(flags))
    _require_rights(kubectl)
    return kubectl
