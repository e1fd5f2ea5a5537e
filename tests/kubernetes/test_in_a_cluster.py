"""Against a real API server, scheduler and controllers. Only the kubelet is a stand-in."""

import json
import os
import signal
import subprocess
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from builder import api
from builder.image.on_workers import open_target
from builder.runners.interface import Job, JobLost
from builder.runners.kubernetes.kubectl import RIGHTS
from builder.runners.kubernetes.runner import KubernetesRunner
from builder.runners.targets import workers_for
from builder.support.context import Context
from builder.support.progress import Progress
from tests.helpers.cli import COMMAND, dayzero
from tests.helpers.gpus import write_gpus
from tests.helpers.images import Folder, under
from tests.helpers.kubelet import GPUS, stand_in_kubelet
from tests.helpers.kubernetes import USER, Namespace, documented_role, real_cluster
from tests.helpers.reports import smoke_report
from tests.helpers.repos import read_files, write_files
from tests.helpers.scripted_image import scripted_base
from tests.helpers.scripted_tuners import AITER_TUNERS
from tests.helpers.tools import PROJECT, eventually, tool
from tests.helpers.toy import base_layer

ON_KUBERNETES = ("--runner", "kubernetes")
AWKWARD = "a 'b' \"c\" $(HOME) $$ ${d} `e` é\n#f: g"


class Said(Progress):
    def __init__(self):
        self.lines = []

    def say(self, message):
        self.lines.append(message)

    def has(self, words):
        return any(words in line for line in self.lines)


@pytest.fixture(scope="module")
def cluster():
    with real_cluster() as running:
        yield running


@pytest.fixture
def namespace(cluster, tmp_path, monkeypatch):
    """kubectl's user has the documented rights in it, and no others."""
    own = Namespace(cluster)
    own.grant(documented_role())
    monkeypatch.setenv("KUBECONFIG", str(cluster.write_config(tmp_path / "kubeconfig", USER, own.name)))
    monkeypatch.setenv("KUBECACHEDIR", str(cluster.folder / "kubectl"))
    monkeypatch.setenv("PATH", f"{Path(tool('kubectl')).parent}{os.pathsep}{os.environ['PATH']}")
    return own


@pytest.fixture
def kubelet(namespace, docker, amd_gpu, tmp_path):
    with stand_in_kubelet(namespace, docker, tmp_path / "pods", [tmp_path / "kfd", tmp_path / "drm"]) as running:
        yield running
        eventually(lambda: not namespace.jobs() and not namespace.pods())


@pytest.fixture
def runner_with(scripted_toy, registry, kubelet, python_in_docker, docker):
    top = base_layer() | {"root": Folder(0o755)}  # this machine's Python, which the image copies, may lie there
    scripted_toy.set(base={"image": scripted_base(scripted_toy.folder / "open", python_in_docker, docker.labels, top)})
    scripted_toy.run("build", "--push", f"{registry.host}/image:try")

    def runner(progress=None, **options):
        context = Context.from_environment(progress=progress or Progress())
        manifest = api.open_recipe(workspace=scripted_toy.root).manifest
        return open_target(manifest, None, workers_for(api.Where(["kubernetes"], **options))[0], context).runner

    return runner


def job(script, **fields):
    Path("job").mkdir(exist_ok=True)
    return Job(["python3", "-c", script], Path("job").resolve(), Path("job.log").resolve(), **fields)


def run_to_its_end(runner, job):
    with runner.start(job) as running:
        return running.wait()


def test_the_documented_role_has_the_rights_that_are_checked():
    rules = documented_role()["rules"]
    assert {".".join(filter(None, [*r["resources"], *r["apiGroups"]])): tuple(r["verbs"]) for r in rules} == RIGHTS


def test_the_gate_runs_on_two_workers_and_survives_an_eviction(scripted_toy, registry, namespace, kubelet, tmp_path):
    toy = scripted_toy
    write_gpus(tmp_path, [1] * 8)
    nodes = {kubelet.add_node(), kubelet.add_node()}
    namespace.claim("weights", tmp_path / "claim")
    namespace.create("secrets", "hub", stringData={"FROM_A_SECRET": "it came"})
    write_files(tmp_path, {"claim/hub/seen": "the claim's weights"})
    before = "print(open(os.environ['HF_HUB_CACHE'] + '/seen').read(), os.environ['FROM_A_SECRET'])"
    # The first server of all is slow, so that the eviction finds it answering.
    before += "; first = not os.path.exists(mark := '/dayzero-models/mark'); open(mark, 'w')"
    before += "; first and os.environ.update(SCRIPT=json.dumps({'first_token_seconds': 5})); first and print('slowly')"
    toy.set(moe={}, profiles={"fast": {**toy.recipe["profiles"]["fast"], "tp": 8}}, env={"BEFORE": before})
    toy.run("build", "--push", f"{registry.host}/image:try")

    def evict():
        logs = lambda: [log for log in tmp_path.glob("pods/*/dayzero-job/log") if "slowly" in log.read_text()]  # noqa: E731
        [log, *_] = eventually(logs, 300)
        time.sleep(3)
        namespace.evict(log.parts[-3])

    threading.Thread(target=evict, daemon=True).start()
    options = ["--workers=2", "--kube-claim=weights", "--kube-secret=hub", "--out=out", "--json"]
    result = toy.run("smoke", *ON_KUBERNETES, *options)
    assert result.json["verdict"] == "pass" and result.json["release"]["ready"]
    assert "was lost" in result.err and "trying again" in result.err and "warning" not in result.err
    log = Path("out/depth-4.log").read_text()
    assert "the claim's weights it came" in log and "host='127.0.0.1', api_key='(hidden)'" in log
    assert {pod["spec"]["nodeName"] for pod in kubelet.started} == nodes
    containers = [pod["spec"]["containers"][0] for pod in kubelet.started]
    assert {each["resources"]["limits"][GPUS] for each in containers} == {"1", "8"}
    assert {each["image"] for each in containers} == {f"{registry.host}/image@{result.json['image_digest']}"}
    assert "--api-key" not in json.dumps(kubelet.started)
    assert list(tmp_path.glob("claim/dayzero-kernels/*/site-packages"))


@pytest.mark.long
def test_ship_tunes_captures_gates_and_releases_with_a_budget_shorter_than_the_queue(
    toy, docker, python_in_docker, registry, namespace, kubelet, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    top = base_layer() | under("sgl-workspace/aiter", AITER_TUNERS)
    compiles = "os.makedirs(at := os.environ['TRITON_CACHE_DIR'] + '/KEY', exist_ok=True); "
    compiles += "os.path.exists(at + '/a.hsaco') or open(at + '/a.hsaco', 'w').write('code')"
    toy.set(
        base={"image": scripted_base(toy.folder / "scripted", python_in_docker, docker.labels, top)},
        profiles={"plain": {"tp": 4, "env": {"BEFORE": compiles, "SCRIPT": '{"first_token_seconds": 0.001}'}}},
        kernels={"ahead_of_time": []},
    )
    write_gpus(tmp_path, [1] * 8)
    namespace.claim("weights", tmp_path / "claim")
    write_files(".", {"pod.yaml": "spec: {containers: [{env: [{name: HF_HOME, value: /dayzero-models}]}]}"})
    kubelet.add_node()
    start = KubernetesRunner.start

    def after_a_queue(runner, job):
        time.sleep(12 if job.tunes else 0)
        return start(runner, job)

    monkeypatch.setattr(KubernetesRunner, "start", after_a_queue)
    target = f"{registry.host}/image:1"
    briefly = ["--input-tokens=50", "--output-tokens=40", "--rates=20", "--seconds=0.3", "--requests=3"]
    options = [target, *ON_KUBERNETES, "--kube-pod-template=pod.yaml", "--budget=10s", *briefly, "--json"]
    assert "--kube-claim" in toy.run("ship", *options, code=2).out
    report = toy.run("ship", *options, "--kube-claim=weights").json
    assert report["ref"] == target
    assert len((tmp_path / "claim/tuned").read_text().split()) == 14
    assert "captured" in toy.manifest.read_text()
    assert json.loads(dayzero("deploy", target, "--to=kubernetes", "--json").out)["is_release"]


def test_a_job_waits_in_the_queue_says_why_and_gets_its_folder_and_words_as_they_are(runner_with, kubelet):
    template = {
        "spec": {
            "containers": [{"env": [{"name": "OWN", "value": "the user's"}], "securityContext": {"runAsUser": 1234}}]
        }
    }
    write_files(".", {"pod.yaml": yaml.safe_dump(template), "job/in/put": "sent"})
    script = "import os, sys; print(os.environ['WORD'], os.environ['OWN'], os.getuid()); "
    script += "open('out', 'wb').write(open('in/put', 'rb').read() + bytes(range(256)) * 20000); sys.exit(7)"
    said = Said()

    def add_a_node():
        eventually(lambda: said.has("waits: no nodes available"))
        kubelet.add_node()

    threading.Thread(target=add_a_node, daemon=True).start()
    runner = runner_with(said, kube_pod_template="pod.yaml")
    assert run_to_its_end(runner, job(script, env={"WORD": AWKWARD}, outputs=["out", "absent"], gpus=2)) == 7
    assert Path("job.log").read_text() == f"{AWKWARD} the user's 1234\n"
    assert read_files("job") == {"in/put": b"sent", "out": b"sent" + bytes(range(256)) * 20000}


def test_what_can_never_start_is_a_clear_error(runner_with, namespace, kubelet, registry, tmp_path, monkeypatch):
    def refusal(wanted=None, **options):
        with pytest.raises(api.DayzeroError) as raised:
            run_to_its_end(runner_with(**options), wanted or job("", gpus=1))
        assert not isinstance(raised.value, JobLost)
        return f"{raised.value.message} {raised.value.details}"

    def with_template(spec):
        Path("pod.yaml").write_text(json.dumps({"spec": spec}))
        return refusal(kube_pod_template="pod.yaml")

    kubelet.add_node()
    assert "you may not create jobs.batch" in refusal(kube_namespace="default")
    assert "has no context other" in refusal(kube_context="other")
    assert 'unknown field "spec.template.spec.nodeSelecter"' in with_template({"nodeSelecter": {"a": "b"}})
    assert "violates PodSecurity" in with_template({"hostIPC": True})
    assert 'persistentvolumeclaim "none" not found' in refusal(kube_claim="none")
    assert 'secret "none" not found' in refusal(kube_secrets=["none"])
    assert "there is no /weights in the pod" in refusal(job("", reads=[Path("/weights")]))
    write_files(tmp_path, {"kfd/2/properties": "gfx_target_version 90402\n"})
    assert "has no gfx950 GPU, only gfx942" in refusal()
    monkeypatch.setenv("DAYZERO_GPU_WAIT", "0.1")
    write_gpus(tmp_path, [90])
    with pytest.raises(JobLost, match="renderD128 is 90% full"):
        run_to_its_end(runner_with(), job("", gpus=1, serves=True))

    namespace.create("resourcequotas", "gpus", spec={"hard": {f"requests.{GPUS}": "4"}})
    eventually(lambda: "used" in namespace.cluster.request("GET", f"{namespace.core}/resourcequotas/gpus")["status"])
    assert "needs more than the namespace's quota" in refusal(job("", gpus=8))

    runner = runner_with()
    eventually(lambda: not kubelet.sandbox.containers())
    kubelet.sandbox.api.remove_image(kubelet.started[0]["spec"]["containers"][0]["image"], force=True)
    os.rename(registry.folder / "data", registry.folder / "gone")
    with pytest.raises(api.Unavailable, match="cannot pull the pod's image"):
        run_to_its_end(runner, job(""))


@pytest.mark.long
def test_a_quota_that_our_own_job_fills_is_a_queue_and_one_that_others_fill_is_an_error(
    runner_with, namespace, kubelet, monkeypatch
):
    kubelet.add_node()
    namespace.create("resourcequotas", "gpus", spec={"hard": {f"requests.{GPUS}": "4"}})
    eventually(lambda: "used" in namespace.cluster.request("GET", f"{namespace.core}/resourcequotas/gpus")["status"])
    said = Said()
    runner = runner_with(said)
    codes = []
    second = threading.Thread(
        target=lambda: codes.append(run_to_its_end(runner, replace(job("", gpus=4), log=Path("b"))))
    )
    with runner.start(job("import time; time.sleep(600)", gpus=4)):
        second.start()
        eventually(lambda: said.has("other pods use the namespace's quota"))
    second.join()
    assert codes == [0]

    eventually(lambda: not namespace.pods())
    container = {"name": "a", "image": "a", "resources": {"limits": {GPUS: 4}}}
    namespace.create("pods", "theirs", spec={"containers": [container], "nodeSelector": {"no": "node"}})
    monkeypatch.setattr("builder.runners.kubernetes.runner.QUOTA_PATIENCE", 2)
    with pytest.raises(api.Unavailable, match="quota is used up"):
        run_to_its_end(runner, job("", gpus=4))
    namespace.cluster.request("DELETE", f"{namespace.core}/pods/theirs")


def test_a_silent_node_is_a_lost_job_and_a_pod_that_hears_nothing_gives_up_its_gpus(
    runner_with, namespace, kubelet, monkeypatch
):
    monkeypatch.setattr("builder.runners.kubernetes.running_pod.SILENCE_SECONDS", 2)
    monkeypatch.setattr("builder.runners.kubernetes.runner.LEASE_SECONDS", 15)
    node = kubelet.add_node()
    with runner_with().start(job("import time; time.sleep(600)", gpus=8)) as running:
        kubelet.lost.add(node)
        with pytest.raises(JobLost, match="does not answer"):
            running.wait(60)
        eventually(lambda: [each["State"] for each in kubelet.sandbox.containers()] == ["exited"])
        kubelet.lost.clear()
        eventually(lambda: namespace.jobs()[0]["status"].get("failed"))


@pytest.mark.parametrize("how", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.long)])
def test_nothing_is_left_when_dayzero_is_stopped(scripted_toy, registry, namespace, kubelet, tmp_path, how):
    kubelet.add_node()
    sleeps = "print('loading', flush=True); __import__('time').sleep(600)"
    scripted_toy.set(profiles={"cpu": {"args": ["--device=cpu"]}}, env={"BEFORE": sleeps})
    scripted_toy.run("build", "--push", f"{registry.host}/image:try")
    command = [*COMMAND, "bench", *ON_KUBERNETES, "--prompts=random", "--workspace", scripted_toy.root]
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(PROJECT)}) as running:
        eventually(lambda: any("loading" in log.read_text() for log in tmp_path.glob("pods/*/dayzero-job/log")))
        running.send_signal(how)
    eventually(lambda: not (namespace.jobs() or namespace.pods() or kubelet.sandbox.containers()))
    eventually(lambda: subprocess.run(["pgrep", "-f", f"exec .*{kubelet.started[0]['metadata']['name']}"]).returncode)


def test_the_api_server_accepts_the_deployment_of_each_shipped_recipe(toy, registry, namespace):
    """Their bases are out of reach, so their names, models and profiles are put on the toy's."""
    dayzero("init", "shipped")
    recipes = sorted(Path("shipped/manifests").glob("*.toml"))
    assert len(recipes) >= 4
    files = []
    for path in recipes:
        manifest = api.open_recipe(path, workspace="shipped").manifest
        profiles = {
            name: {"tp": each.tp, "dp": each.dp, "ep": each.ep, "args": list(each.args), "env": dict(each.env)}
            | ({"speculation": vars(each.speculation)} if each.speculation else {})
            for name, each in manifest.profiles.items()
        }
        toy.name = manifest.name
        toy.set(model=manifest.model, moe={}, profiles=profiles)
        digest = toy.build(manifest.name).digest
        reference = f"{registry.host}/image:{manifest.name}"
        toy.run("publish", reference, "-m", manifest.name, *smoke_report(digest))
        for profile in manifest.profiles.values():
            files.append(dayzero("deploy", reference, "--to=kubernetes", f"--profile={profile.name}").out)
            [container] = list(yaml.safe_load_all(files[-1]))[1]["spec"]["template"]["spec"]["containers"]
            assert container["resources"]["limits"] == {GPUS: profile.gpus}
    apply = ["apply", "--namespace", namespace.name, "--validate=strict", "--warnings-as-errors", "--filename=-"]
    assert namespace.cluster.kubectl(*apply, input="---\n".join(files)).count(" created\n") == 2 * len(files)
    eventually(lambda: len(namespace.pods()) == len(files))  # so the policy for pods admits them too
    namespace.cluster.kubectl("delete", "--namespace", namespace.name, "deployments", "--all")
