"""From `nox -s build` to a published candidate, with real sglang speculating on the CPU."""

import json
import re
import secrets
import shutil
import sys
from pathlib import Path

import pytest

from builder.dryrun.simulator.events import GPU_LIBRARIES
from tests.e2e.models import MODEL_CACHE
from tests.e2e.scenario import scenario_in
from tests.helpers import checkpoints, releases
from tests.helpers.cli import dayzero
from tests.helpers.images import SGLANG_AT
from tests.helpers.kubelet import stand_in_kubelet
from tests.helpers.kubernetes import Namespace, real_cluster
from tests.helpers.questions import write_gpqa, write_tau2
from tests.helpers.repos import read_files
from tests.helpers.tools import eventually, sh

pytestmark = [pytest.mark.engine, pytest.mark.upstream]

# Patch 0002 adds a name to this method's bytecode, which the base's .pyc lacks.
SHOWS_THE_PATCH = """
import sglang.srt.models.deepseek_nextn as module
print(module.__file__, *module.DeepseekV3ForCausalLMNextN.__init__.__code__.co_names)
"""
HASHES_THE_SOURCES = """
import hashlib, pathlib
files = sorted(str(f) for f in pathlib.Path().rglob("*") if f.is_file() and f.suffix not in (".pyc", ".so"))
print(len(files), hashlib.sha256(repr([(f, open(f, "rb").read()) for f in files]).encode()).hexdigest())
"""
ASKS_WITH_KEYS = """
import requests, sys
body = {"model": "a", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
for key in sys.argv[1:]:
    url = "http://127.0.0.1:30000/v1/chat/completions"
    print(requests.post(url, json=body, headers={"Authorization": f"Bearer {key}"}).status_code)
"""
PARSES_EACH_PROFILE = """
import argparse, json
from sglang.srt.server_args import ServerArgs
ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
for name in ("single-stream", "throughput"):
    given = parser.parse_args(json.load(open("/dayzero/profiles.json"))["profiles"][name]["args"])
    print(name, given.tool_call_parser, given.reasoning_parser, given.watchdog_timeout, given.mem_fraction_static)
"""


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    folder = tmp_path_factory.mktemp("end-to-end")
    with scenario_in(folder) as scenario:
        scenario.said, scenario.bytes_to_engine = scenario.build()
        scenario.digest = re.search(r"^digest: (\S+)", scenario.said, re.MULTILINE)[1]
        yield scenario
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def no_container_is_left(scenario):
    yield
    assert scenario.docker.containers() == []


def results(report):
    return {check["name"]: check["result"] for check in report["checks"]}


def test_the_build_sends_the_engine_only_our_layer(scenario):
    assert "reusing 5 of the base's 5 layers" in scenario.said and scenario.bytes_to_engine < 10**6


def test_the_readmes_command_serves_a_model_from_the_patched_files(scenario):
    with scenario.served() as (name, url):
        assert scenario.ask(url).startswith(" Paris")
        assert "where Python imports them" in scenario.run("docker", "exec", name, "/dayzero/overlay", "check")
        inside = ["docker", "exec", "--workdir=/", name, "python3", "-c", f"{SHOWS_THE_PATCH}\n{PARSES_EACH_PROFILE}"]
        said = scenario.run(*inside)
    assert (
        "/sgl-workspace/sglang/python/sglang/srt/models/deepseek_nextn.py" in said and "QuarkMtpConfig" in said.split()
    )
    assert "single-stream glm47 glm45 1800.0 0.85\nthroughput glm47 glm45 1800.0 0.85\n" in said


def assert_passes_all_that_needs_no_gpu(report, gated=(4, 5)):
    found = results(report)
    assert report["verdict"] == "not-run" and not report["release"]["counts"]
    depths = [server["speculative_num_steps"] for server in report["settings"]["servers"].values()]
    assert depths == [*gated, None]
    on_tokens = ("known-answers", "long-context", "accepts", "agrees-with-no-speculation", "sampling", "chat", "log")
    wanted = [f"depth-{depth}/{kind}" for depth in gated for kind in on_tokens]
    own = f"depth-{gated[-1]}"
    for name in ["patched-files", "quant-lookup", f"{own}/soak", f"{own}/healthy-after-soak", *wanted]:
        assert found[name] == "pass", name
    assert found[f"{own}/on-gpu"] == "not-run"
    if not report["hardware"]["gpus"]:
        assert found["gpu"] == found["kernel"] == "not-run"


def test_ship_gates_and_measures_real_speculation_with_two_servers_and_refuses_to_release(scenario):
    shipped, said = scenario.ship()
    steps = {step["name"]: step for step in shipped["steps"]}
    gate, bench = (json.loads(Path(steps[name]["report"]).read_text()) for name in ("full gate", "bench"))
    assert gate["image_digest"] == bench["image_digest"] == scenario.digest
    assert_passes_all_that_needs_no_gpu(gate, gated=[4])
    assert steps["weights"]["status"] == "ok"
    assert bench["single_stream"]["tokens_a_step"] > 1 and bench["sweep"][0]["success_rate"] == 1
    assert len(list(scenario.folder.glob("reports/ship/*/*.log"))) == 2 + 2  # and the two of the quick checks
    assert (steps["publish"]["status"], shipped["ref"]) == ("fail", None)
    assert "needs a passing full smoke report" in said


@pytest.mark.long
def test_the_full_gate_passes_real_speculation_at_depths_4_and_5_and_is_no_pass(scenario):
    assert_passes_all_that_needs_no_gpu(scenario.smoke())


@pytest.mark.long
def test_the_image_starts_with_no_network_given_its_weights(scenario):
    assert scenario.ask_with_no_network().startswith(" Paris")


@pytest.mark.long
def test_sglang_0_5_23_goes_from_the_build_through_the_gate_to_a_candidate(tmp_path):
    with scenario_in(tmp_path, "0.5.23") as later:
        later.build()
        assert later.ask_with_no_network().startswith(" Paris")
        assert_passes_all_that_needs_no_gpu(later.smoke())
        candidate, _ = later.publish()
        assert "needs a passing full smoke report" in later.dayzero("promote", candidate, codes=(1,))


@pytest.mark.long
def test_a_dry_run_in_the_image_loads_glm_with_the_images_own_patched_sglang(scenario):
    model, manifest = checkpoints.write_glm(scenario.folder / "glm"), scenario.folder / "manifests/simulated.toml"
    manifest.write_text('extends = "glm-5.2-mi355x"\nenv = { SGLANG_USE_CPU_ENGINE = "0", SGLANG_USE_AITER = "1" }\n')
    options = [
        "-m",
        manifest,
        "--profile",
        "single-stream",
        "--image",
        f"oci:{scenario.docker.cache}/images/{scenario.digest[7:]}",
    ]
    said = scenario.run("dayzero", "audit", model, *options, "--own-depth", "--offline", "--json", codes=(1,))
    report = json.loads(said[said.index("{") :])
    assert [(run["started"], run["weights_loaded"]) for run in report["dry_runs"]] == [(False, ["draft", "target"])]
    assert report["dry_runs"][0]["requests"] == ["warm-up", "full chunk", "sampled"]
    lacking = {finding["needs"]["module"].partition(".")[0] for finding in report["findings"]}
    assert "aiter" in lacking and lacking <= set(GPU_LIBRARIES)  # this image is for the CPU


@pytest.mark.long
def test_bench_measures_a_snapshot_named_by_a_relative_path(scenario):
    report = scenario.bench()
    assert report["single_stream"]["success_rate"] == 1 and report["single_stream"]["tokens_per_second"] > 0
    assert report["hardware"]["on_cpu"] and report["servers"]["cpu"]["model_path"] == str(scenario.snapshot.resolve())


@pytest.mark.long
def test_eval_scores_local_questions(scenario):
    (result,) = scenario.evaluate()["results"]
    assert result["questions"] == 4 and result["score"] > 0


@pytest.mark.long
def test_gpqa_and_tau2_run_against_the_real_server(scenario):
    def score(task, data, *options):
        asked = ["--task", task, "--data", data, "--max-tokens", "24", "--request-timeout", "900", *options]
        return scenario.report("eval", task, "--profile", "cpu", *asked)["results"][0]

    gpqa = score("gpqa-diamond", write_gpqa(scenario.folder, 4))
    assert (gpqa["questions"], gpqa["method"]["seeds"]) == (4, 2) and gpqa["cut_short"] <= 8
    assert list(score("tau2-airline", write_tau2(scenario.folder), "--max-turns", "1")["answers"]) == ["price"]


@pytest.mark.long
def test_quark_in_a_container_writes_what_it_writes_here(scenario):
    scenario.dayzero("quantize", scenario.snapshot, "--no-check", "--out", "there", "--runner", "engine")
    scenario.dayzero("quantize", scenario.snapshot, "--no-check", "--out", "here")
    assert read_files(scenario.folder / "there") == read_files(scenario.folder / "here")


def test_the_candidate_is_pulled_with_the_same_digest_verified_and_not_released(scenario):
    candidate, said = scenario.publish()
    assert re.search(r"mount +5 blobs", said)
    assert f"Digest: {scenario.digest}" in scenario.run("docker", "pull", candidate)
    assert "verdict: pass" in scenario.dayzero("verify", candidate)
    refusal = scenario.dayzero("promote", candidate, codes=(1,))
    assert "needs a passing full smoke report" in refusal and "missing: gpu" in refusal


def test_the_compose_file_turns_healthy_and_answers_only_with_its_key(scenario):
    with scenario.deployed(scenario.publish()[0]) as (url, key, compose):
        assert "(healthy)" in compose("ps")
        assert "capital of" in scenario.chat(url, key)
        assert scenario.chat(url) == scenario.chat(url, key[::-1]) == 401
        shown = compose("logs") + compose("top") + compose("config")
    assert "api_key='(hidden)'" in shown and key not in shown


@pytest.mark.long
def test_the_deployments_pod_answers_only_with_its_key(scenario, tmp_path):
    candidate, _ = scenario.publish()
    options = ["--to=kubernetes", "--profile=cpu", "--kube-claim=weights", "--key-secret=key", "--allow-unreleased"]
    files = dayzero("deploy", candidate, *options).out
    key = secrets.token_hex()
    with real_cluster() as cluster, stand_in_kubelet(Namespace(cluster), scenario.docker, tmp_path) as kubelet:
        namespace = kubelet.namespace
        kubelet.add_node()
        namespace.claim("weights", MODEL_CACHE)
        namespace.create("secrets", "key", stringData={"api-key": f"{key}\n"})
        cluster.kubectl("apply", "--namespace", namespace.name, "--filename=-", input=files)
        pod = eventually(lambda: kubelet.started)[0]["metadata"]["name"]
        eventually(lambda: b"fired up" in scenario.docker.api.logs(pod), 900)
        said = cluster.kubectl(
            "exec", "-i", "--namespace", namespace.name, pod, "--", "python3", "-c", ASKS_WITH_KEYS, key, "other"
        )
        assert said.split() == ["200", "401"] and key.encode() not in scenario.docker.api.logs(pod)


@pytest.mark.long
def test_the_next_release_is_laid_over_the_base_with_its_packages_a_patch_and_a_template(scenario):
    def inside(image, script):
        return scenario.run("docker", "run", "--rm", "--workdir=/", image, "bash", "-c", script, codes=(0, 1, 2))

    def complaints(image):
        return {re.sub(r"^sglang \S+|[<>=]=[\w.]+", "", line) for line in inside(image, "pip check").splitlines()}

    name = f"{scenario.docker.name}-next"
    image, said = f"localhost/dayzero:{name}", scenario.build_next(name)
    assert "sglang/srt/grpc/_core.cpython-311" in said and 'add "' not in said
    assert complaints(image) <= complaints(scenario.base)

    hashed = inside(image, f"cd /{SGLANG_AT} && python3 -c '{HASHES_THE_SOURCES}'")
    wheel = sh(sys.executable, "-c", HASHES_THE_SOURCES, cwd=releases.sglang_tree("0.5.15").package_folder)
    assert hashed == wheel
    uninstall = (
        "pip uninstall -qy transformers 2>/dev/null; ls -d /opt/venv/{bin,lib/python3.10/site-packages}/transformers*"
    )
    left = inside(image, f"python3 -c 'import transformers.day0' && {uninstall}")
    assert left.count("No such file") == 2, left

    with scenario.served(image=image) as (container, url):
        assert scenario.ask(url).startswith(" Paris")
        assert scenario.chat(url).startswith(" Paris")  # only the recipe's template makes a plain prompt of it
        assert "where Python imports them" in scenario.run("docker", "exec", container, "/dayzero/overlay", "check")
    layout = re.search(r"oci:\S+", said[said.index("\nimage ") :])[0]
    verified = scenario.run("dayzero", "verify", layout, "-m", name, codes=(3,))
    assert re.search(r"layer +pass.*python is the same.*sglang-overlay is the same.*files is the same", verified)


@pytest.mark.long
def test_the_base_as_the_engine_holds_it_gives_the_same_layer(scenario):
    layer = json.loads((scenario.docker.cache / f"builds/{scenario.digest[7:]}.json").read_text())["layer_digest"]
    options = ["--base", f"docker-daemon:{scenario.base}", "--no-proofs", "--json"]
    assert f'"layer_digest": "{layer}"' in scenario.dayzero(
        "build", *options, DAYZERO_CACHE=str(scenario.folder / "another")
    )
