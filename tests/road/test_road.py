"""From `nox -s build` to a published candidate, with real sglang speculating on the CPU."""

import json
import re
import shutil
import sys

import pytest

from tests.helpers import checkpoints, releases
from tests.helpers.images import SGLANG_AT
from tests.helpers.questions import write_gpqa, write_tau2
from tests.helpers.repos import read_files
from tests.helpers.tools import sh
from tests.road.road import road_in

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
PARSES_EACH_PROFILE = """
import argparse, json
from sglang.srt.server_args import ServerArgs
ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
for name in ("single-stream", "throughput"):
    given = parser.parse_args(json.load(open("/dayzero/profiles.json"))["profiles"][name]["args"])
    print(name, given.tool_call_parser, given.reasoning_parser, given.watchdog_timeout, given.mem_fraction_static)
"""


@pytest.fixture(scope="module")
def road(tmp_path_factory):
    folder = tmp_path_factory.mktemp("road")
    with road_in(folder) as road:
        road.said, road.bytes_to_engine = road.build()
        road.digest = re.search(r"^digest: (\S+)", road.said, re.MULTILINE)[1]
        yield road
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def no_container_is_left(road):
    yield
    assert road.docker.containers() == []


def results(report):
    return {check["name"]: check["result"] for check in report["checks"]}


def test_the_build_sends_the_engine_only_our_layer(road):
    assert "reusing 5 of the base's 5 layers" in road.said and road.bytes_to_engine < 10**6


def test_the_readmes_command_serves_a_model_from_the_patched_files(road):
    with road.served() as (name, url):
        assert road.ask(url).startswith(" Paris")
        assert "where Python imports them" in road.run("docker", "exec", name, "/dayzero/overlay", "check")
        inside = ["docker", "exec", "--workdir=/", name, "python3", "-c", f"{SHOWS_THE_PATCH}\n{PARSES_EACH_PROFILE}"]
        said = road.run(*inside)
    assert (
        "/sgl-workspace/sglang/python/sglang/srt/models/deepseek_nextn.py" in said and "QuarkMtpConfig" in said.split()
    )
    assert "single-stream glm47 glm45 1800.0 0.85\nthroughput glm47 glm45 1800.0 0.85\n" in said


def assert_passes_all_that_needs_no_gpu(report):
    found = results(report)
    assert report["verdict"] == "not-run" and not report["release"]["counts"]
    depths = [server["speculative_num_steps"] for server in report["settings"]["servers"].values()]
    assert depths == [4, 5, None]
    on_tokens = ("known-answers", "long-context", "accepts", "agrees-with-no-speculation", "sampling", "chat", "log")
    wanted = [f"depth-{depth}/{kind}" for depth in (4, 5) for kind in on_tokens]
    for name in ["patched-files", "quant-lookup", "depth-5/soak", "depth-5/healthy-after-soak", *wanted]:
        assert found[name] == "pass", name
    assert found["depth-5/on-gpu"] == "not-run"
    if not report["hardware"]["gpus"]:
        assert found["gpu"] == found["kernel"] == "not-run"


def test_the_full_gate_passes_real_speculation_at_depths_4_and_5_and_is_no_pass(road):
    report = road.smoke()
    assert report["image_digest"] == road.digest
    assert_passes_all_that_needs_no_gpu(report)


@pytest.mark.long
def test_sglang_0_5_23_goes_from_the_build_through_the_gate_to_a_candidate(tmp_path):
    with road_in(tmp_path, "0.5.23") as later:
        later.build()
        assert_passes_all_that_needs_no_gpu(later.smoke())
        candidate, _ = later.publish()
        assert "needs a passing full smoke report" in later.dayzero("promote", candidate, codes=(1,))


@pytest.mark.long
def test_a_dry_run_in_the_image_loads_glm_with_the_images_own_patched_sglang(road):
    model, manifest = checkpoints.write_glm(road.folder / "glm"), road.folder / "manifests/simulated.toml"
    manifest.write_text('extends = "glm-5.2-mi355x"\nenv = { SGLANG_USE_CPU_ENGINE = "0", SGLANG_USE_AITER = "1" }\n')
    options = [
        "-m",
        manifest,
        "--profile",
        "single-stream",
        "--image",
        f"oci:{road.docker.cache}/images/{road.digest[7:]}",
    ]
    said = road.run("dayzero", "audit", model, *options, "--offline", "--json", codes=(1,))
    report = json.loads(said[said.index("{") :])
    assert [(run["started"], run["weights_loaded"]) for run in report["dry_runs"]] == [(True, ["draft", "target"])]
    assert {finding["kind"] for finding in report["findings"]} == {"moe-untuned"}


@pytest.mark.long
def test_bench_measures_a_snapshot_named_by_a_relative_path(road):
    report = road.bench()
    assert report["single_stream"]["success_rate"] == 1 and report["single_stream"]["tokens_per_second"] > 0
    assert report["hardware"]["on_cpu"] and report["servers"]["cpu"]["model_path"] == str(road.snapshot.resolve())


@pytest.mark.long
def test_eval_scores_local_questions(road):
    (result,) = road.evaluate()["results"]
    assert result["questions"] == 4 and result["score"] > 0


@pytest.mark.long
def test_gpqa_and_tau2_run_against_the_real_server(road):
    def score(task, data, *options):
        asked = ["--task", task, "--data", data, "--max-tokens", "24", "--request-timeout", "900", *options]
        return road.report("eval", task, "--profile", "cpu", *asked)["results"][0]

    gpqa = score("gpqa-diamond", write_gpqa(road.folder, 4))
    assert (gpqa["questions"], gpqa["method"]["seeds"]) == (4, 2) and gpqa["cut_short"] <= 8
    assert list(score("tau2-airline", write_tau2(road.folder), "--max-turns", "1")["answers"]) == ["price"]


@pytest.mark.long
def test_quark_in_a_container_writes_what_it_writes_here(road):
    road.dayzero("quantize", road.snapshot, "--no-check", "--out", "there", "--runner", "engine")
    road.dayzero("quantize", road.snapshot, "--no-check", "--out", "here")
    assert read_files(road.folder / "there") == read_files(road.folder / "here")


def test_the_candidate_is_pulled_with_the_same_digest_verified_and_not_released(road):
    candidate, said = road.publish()
    assert re.search(r"mount +5 blobs", said)
    assert f"Digest: {road.digest}" in road.run("docker", "pull", candidate)
    assert "verdict: pass" in road.dayzero("verify", candidate)
    refusal = road.dayzero("promote", candidate, codes=(1,))
    assert "needs a passing full smoke report" in refusal and "missing: gpu" in refusal


def test_the_next_release_is_laid_over_the_base_with_its_packages_a_patch_and_a_template(road):
    def inside(image, script):
        return road.run("docker", "run", "--rm", "--workdir=/", image, "bash", "-c", script, codes=(0, 1, 2))

    def complaints(image):
        return {re.sub(r"^sglang \S+|[<>=]=[\w.]+", "", line) for line in inside(image, "pip check").splitlines()}

    name = f"{road.docker.name}-next"
    image, said = f"localhost/dayzero:{name}", road.build_next(name)
    assert "sglang/srt/grpc/_core.cpython-311" in said and 'add "' not in said
    assert complaints(image) <= complaints(road.base)

    hashed = inside(image, f"cd /{SGLANG_AT} && python3 -c '{HASHES_THE_SOURCES}'")
    wheel = sh(sys.executable, "-c", HASHES_THE_SOURCES, cwd=releases.sglang_tree("0.5.15").package_folder)
    assert hashed == wheel
    uninstall = (
        "pip uninstall -qy transformers 2>/dev/null; ls -d /opt/venv/{bin,lib/python3.10/site-packages}/transformers*"
    )
    left = inside(image, f"python3 -c 'import transformers.day0' && {uninstall}")
    assert left.count("No such file") == 2, left

    with road.served(image=image) as (container, url):
        assert road.ask(url).startswith(" Paris")
        assert road.chat(url).startswith(" Paris")  # only the recipe's template makes a plain prompt of it
        assert "where Python imports them" in road.run("docker", "exec", container, "/dayzero/overlay", "check")
    layout = re.search(r"oci:\S+", said[said.index("\nimage ") :])[0]
    verified = road.run("dayzero", "verify", layout, "-m", name, codes=(3,))
    assert re.search(r"layer +pass.*python is the same.*sglang-overlay is the same.*files is the same", verified)


@pytest.mark.long
def test_the_base_as_the_engine_holds_it_gives_the_same_layer(road):
    layer = json.loads((road.docker.cache / f"builds/{road.digest[7:]}.json").read_text())["layer_digest"]
    options = ["--base", f"docker-daemon:{road.base}", "--no-proofs", "--json"]
    assert f'"layer_digest": "{layer}"' in road.dayzero("build", *options, DAYZERO_CACHE=str(road.folder / "another"))
