"""Reading a user's pod template, and what a pod's status is taken to mean."""

import json
from pathlib import Path

import pytest
import yaml

from builder import api
from builder.runners.interface import JobLost
from builder.runners.kubernetes import pod_status
from builder.runners.kubernetes.pod import options_from, pod_for
from builder.runners.targets import workers_for

pytestmark = pytest.mark.quick

TEMPLATE = """\
metadata:
  name: copied-from-a-cluster
  creationTimestamp: null
  labels: {team: a, ours: theirs}
spec:
  tolerations: [{key: spot, operator: Exists}]
  volumes: [{name: disk, hostPath: {path: /data}}]
  containers:
    - name: any
      env: [{name: HF_HUB_CACHE, value: /dayzero-models/shared}]
      volumeMounts: [{name: disk, mountPath: /dayzero-models}]
      resources: {limits: {memory: 1Ti}}
      securityContext: {capabilities: {add: []}}
"""


def pod_with(data):
    Path("pod.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    options = options_from(api.Where(kube_pod_template="pod.yaml"))
    return pod_for(
        "image", ["run"], {}, 4, options, may_write_weights=True, more={"metadata": {"labels": {"ours": "1"}}}
    )


def test_a_template_adds_to_the_pod_and_replaces_what_has_the_same_name_or_path():
    pod = pod_with(TEMPLATE)
    [container] = pod["spec"]["containers"]
    assert pod["metadata"] == {"labels": {"team": "a", "ours": "1"}}
    assert [each["key"] for each in pod["spec"]["tolerations"]] == ["amd.com/gpu", "spot"]
    assert [each["name"] for each in pod["spec"]["volumes"]] == ["dayzero-shm", "disk"]
    assert [each["name"] for each in container["volumeMounts"]] == ["dayzero-shm", "disk"]
    assert [each["value"] for each in container["env"]] == ["1", "/dayzero-models/shared"]
    assert container["resources"] == {"limits": {"amd.com/gpu": 4, "memory": "1Ti"}}
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": []}
    assert container["name"] == "sglang"


@pytest.mark.parametrize(
    "saved",
    [
        TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"),
        TEMPLATE.encode("utf-16"),
        f"# a title\n---\napiVersion: v1\nkind: Pod\n{TEMPLATE}status: {{}}\n---\n\n",
        json.dumps({"kind": "PodTemplate", "template": yaml.safe_load(TEMPLATE)}, indent=4),
    ],
)
def test_it_reads_the_same_however_it_was_saved(saved):
    assert pod_with(saved) == pod_with(TEMPLATE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "does not hold exactly one"),
        ("spec: {}\n---\nspec: {}", "does not hold exactly one"),
        ("spec:\n  a: [1\n", "line 3: it is not valid YAML"),
        ("spec:\n  nodeSelector: {a: b}\n  nodeSelector: {c: d}", "line 3: .*nodeSelector is given twice"),
        ("kind: Deployment", "holds a Deployment"),
        ("nodeSelector: {a: b}", "nodeSelector"),
        ("metadata: {labels: {a: 1}}", "must be"),
        ("spec: {containers: [{volumeMounts: [{name: a}]}]}", "mountPath"),
        ("spec: {containers: [{}, {}]}", "several containers"),
        ("spec: {hostNetwork: true}", "would open the server"),
        ("spec: {containers: [{image: a, resources: {limits: {amd.com/gpus: 8}}}]}", "sets image, amd.com/gpus"),
        (f"spec: {{containers: [{{env: [{{name: A, value: hf_{'Ab3' * 11}}}]}}]}}", "holds a credential"),
        ("spec: &a {b: *a}", "over 20000 values or 32 levels"),
        ("a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30)), "over 20000"),
        ("[" * 5000, "not valid YAML"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_template_is_refused_by_its_name(text, cause):
    with pytest.raises(api.BadInput, match=f"pod.yaml.*{cause}"):
        pod_with(text)


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        (api.Where(kube_claim="weights"), "go with --runner kubernetes"),
        (api.Where(["kubernetes"], kube_namespace="a.b"), "--kube-namespace is 'a.b'"),
        (api.Where(["kubernetes"], kube_secrets=["--all"]), "--kube-secret is '--all'"),
    ],
)
def test_bad_options(where, cause):
    with pytest.raises(api.BadInput, match=cause):
        workers_for(where)


def ended(reason):
    return {"containerStatuses": [{"name": "sglang", "state": {"terminated": {"exitCode": 137, "reason": reason}}}]}


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (
            {"phase": "Failed", "reason": "Evicted", "message": "The node was low on resource: memory. "},
            "low on resource",
        ),
        ({"phase": "Failed", "reason": "UnexpectedAdmissionError"}, "UnexpectedAdmissionError"),
        (
            {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]},
            "Preemption",
        ),
        ({"phase": "Running", **ended("OOMKilled")}, "OOMKilled"),
    ],
)
def test_no_end_of_a_pod_is_a_verdict(status, cause):
    with pytest.raises(JobLost, match=cause):
        pod_status.raise_if_lost("a", {"metadata": {}, "status": status})


def test_a_suspended_job_and_a_pull_are_waited_for():
    assert "suspended" in pod_status.why_no_pod("a", {"spec": {"suspend": True}}, [])
    events = [{"reason": "Pulling", "message": "Pulling image"}, {"reason": "Scheduled", "message": "assigned"}]
    assert pod_status.why_not_running({"status": {}}, events) == "Pulling image"
