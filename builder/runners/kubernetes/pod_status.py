"""What the status of a Job and its pod mean: it runs, it waits, it is lost, or it can never start."""

import re
from collections.abc import Sequence

from builder.runners.interface import JobLost
from builder.runners.kubernetes.pod_template import CONTAINER, Document
from builder.support.errors import BadInput, DayzeroError, Unavailable

_CANNOT_PULL = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_CANNOT_CREATE = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_PROGRESS = ("FailedScheduling", "Scheduled", "Pulled", "Created", "Started")  # events that are past by then
_QUOTA = re.compile(r"exceeded quota: .*requested: (\S+), used: \S+ limited: (\S+)")
_NO_CLAIM = re.compile(r'persistentvolumeclaim "[^"]+" not found')


class QuotaInUse(Unavailable):
    """The pod would fit the quota, but for other pods."""


def _condition(document: Document, kind: str) -> Document:
    conditions = document.get("status", {}).get("conditions", [])
    return next((each for each in conditions if each["type"] == kind), {})


def _state(pod: Document) -> Document:
    statuses = pod.get("status", {}).get("containerStatuses", [])
    return next((each["state"] for each in statuses if each["name"] == CONTAINER), {})


def _cause(entry: Document) -> str:
    return ": ".join(entry[key].strip() for key in ("reason", "message") if entry.get(key))


def _newest(events: Sequence[Document]) -> Document:
    return max(reversed(events), key=lambda each: each.get("lastTimestamp") or each.get("eventTime") or "", default={})


def is_running(pod: Document) -> bool:
    return "running" in _state(pod)


def raise_if_lost(name: str, pod: Document | None) -> None:
    """The pod's own process ends only when it is told to, so no end of it says anything about the job's command."""
    if pod is None:
        raise JobLost(f"the pod {name} was lost: it has been evicted or deleted")
    disruption = _condition(pod, "DisruptionTarget")
    ended = _state(pod).get("terminated")
    if disruption.get("status") == "True":
        raise JobLost(f"the pod {name} was lost: {_cause(disruption)}")
    if "deletionTimestamp" in pod["metadata"]:
        raise JobLost(f"the pod {name} was lost: it is being deleted")
    if ended or pod["status"].get("phase") in ("Failed", "Succeeded"):
        cause = _cause(pod["status"]) or _cause(ended or {})
        hint = "give it more memory, in the pod template" if "OOMKilled" in cause else None
        raise JobLost(f"the pod {name} was lost: {cause or 'it has ended'}", hint=hint)


def _quota_error(message: str) -> DayzeroError:
    hint = "ask for a larger quota, stop what uses it, or name another --kube-namespace"
    if found := _QUOTA.search(message):
        requested = dict(each.split("=") for each in found[1].split(","))
        limited = dict(each.split("=") for each in found[2].split(","))
        counts = [(amount, limited.get(name, "")) for name, amount in requested.items()]
        if any(asked.isdecimal() and limit.isdecimal() and int(asked) > int(limit) for asked, limit in counts):
            return Unavailable("the job needs more than the namespace's quota", details=[message], hint=hint)
    return QuotaInUse("the namespace's quota is used up", details=[message], hint=hint)


def why_no_pod(name: str, job: Document | None, events: Sequence[Document]) -> str:
    """What a Job with no pod waits for."""
    if job is None:
        raise JobLost(f"the Job {name} was lost: it has been deleted")
    if (failed := _condition(job, "Failed")).get("status") == "True":
        raise JobLost(f"the Job {name} was lost before it began: {_cause(failed)}")
    if job["spec"].get("suspend"):
        return "it is suspended, as by a queue's controller"
    newest = _newest(events)
    if newest.get("reason") != "FailedCreate":
        return ""
    message = newest["message"]
    if "exceeded quota" in message:
        raise _quota_error(message)
    if "is forbidden" in message or "is invalid" in message or " denied " in message:
        raise BadInput(
            "Kubernetes refused the job's pod", details=[message], hint="give what it asks for, in --kube-pod-template"
        )
    return str(message)


def why_not_running(pod: Document, events: Sequence[Document]) -> str:
    """What a pod that has not started waits for."""
    waiting = _state(pod).get("waiting", {})
    sidecars = [each["state"].get("waiting", {}) for each in pod["status"].get("initContainerStatuses", [])]
    for each in (*sidecars, waiting):
        if each.get("reason") in _CANNOT_PULL:
            raise Unavailable(
                f"the node {pod['spec'].get('nodeName')} cannot pull the pod's image",
                details=[_cause(each)],
                hint="push it to a registry that the nodes reach, and name a login with --kube-pull-secret",
            )
        if each.get("reason") in _CANNOT_CREATE:
            raise BadInput(
                "the pod's container cannot be created",
                details=[_cause(each)],
                hint="check its secrets and the pod template",
            )
    scheduled = _condition(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        message: str = scheduled.get("message", "")
        if found := _NO_CLAIM.search(message):
            raise BadInput(f"the pod cannot be scheduled: {found[0]}", hint="create the claim, or check --kube-claim")
        return message.partition(" preemption:")[0].partition(" no new claims")[0]
    return str(_newest([each for each in events if each.get("reason") not in _PROGRESS]).get("message", ""))
