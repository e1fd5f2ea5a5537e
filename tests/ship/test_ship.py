import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import tomli

from builder.ship.result import Outlook, ShipResult
from builder.ship.state import ShipStep
from tests.helpers.images import under
from tests.helpers.registry import real_registry
from tests.helpers.repos import read_files, write_files
from tests.helpers.scripted_image import scripted_base
from tests.helpers.scripted_tuners import AITER_TUNERS
from tests.helpers.tools import PROJECT, eventually
from tests.helpers.toy import base_layer

BRIEFLY = ["--input-tokens=50", "--output-tokens=40", "--rates=20,40", "--seconds=0.3", "--requests=3"]
# A server is twice as slow while the image has no row for one token.
PACE = (
    "rows = open('/sgl-workspace/aiter/aiter/configs/model_configs/dayzero_tuned_fmoe.csv').read(); "
    "os.environ['SCRIPT'] = json.dumps(dict(step_seconds=0.0002 if '256,1,6144' in rows else 0.0004, "
    "first_token_seconds=0.001, noise=0.01))"
)
DEEP = {"tp": 4, "speculation": {"steps": 4, "topk": 1, "draft_tokens": 5}, "env": {"BEFORE": PACE}}
WIDE = {"tp": 4, "dp": 2, "env": {"BEFORE": PACE}}


@pytest.fixture
def shippable(toy, docker, python_in_docker):
    """The model's folder is only on the node, as far as the dry run can tell, so the shapes are [moe.shape]'s."""
    top = base_layer() | under("sgl-workspace/aiter", AITER_TUNERS)
    base = scripted_base(toy.folder / "scripted", python_in_docker, docker.labels, top)
    toy.set(base={"image": base}, profiles={"deep": DEEP})
    write_files(toy.folder, {"models/tuned": ""})
    return toy


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")


def statuses(report):
    return [(step["name"], step["status"]) for step in report["steps"] if step["status"] != "planned"]


def ship_until(toy, target, words=None):
    """Kill it once it has said these words. Without them, returns its report."""
    command = [sys.executable, "-m", "tests.helpers.on_scripted_gpu", "ship", target, "--workspace", str(toy.root)]
    env = {**os.environ, "PYTHONPATH": str(PROJECT), "KILLED_AT": words or ""}
    run = subprocess.run([*command, *BRIEFLY, "--json"], env=env, capture_output=True, text=True)
    assert run.returncode == (-signal.SIGKILL if words else 0), run.stderr + run.stdout
    return run.stdout and json.loads(run.stdout)


def test_killed_at_every_step_it_ends_in_a_release_and_repeats_no_finished_gpu_work(shippable, docker, registry):
    write_files(shippable.root, {"manifests/sums.jsonl": '{"question": "What is 1 + 2?", "answer": "#### 3"}\n' * 2})
    shippable.set(profiles={"deep": DEEP, "wide": WIDE}, eval={"data": "sums.jsonl", "shots": 0})
    target = f"{registry.host}/team/sglang:1"
    plan = shippable.run("ship", target, "--dry-run", "--json").json["steps"]
    write_files(".", {"models/stall": "64", "jobs": ""})
    kills = [f"step {number} of {len(plan)}" for number in range(1, len(plan) + 1)]
    kills.insert(6, "tuning 64")
    kills.insert(10, "depth-3")
    for words in kills:
        ship_until(shippable, target, words)
        eventually(lambda: not docker.containers())
        if words == "tuning 64":
            Path("models/stall").unlink()
    report = ship_until(shippable, target)

    assert report["ref"] == target and registry.inspect("team/sglang:1")["Digest"] == report["digest"]
    others = [step for step in report["steps"] if step["status"] != "ok"]
    assert [step["name"] for step in others] == ["dry run", "rehearsal", "tune"], others
    tuned = Path("models/tuned").read_text().split()
    assert len(tuned) == len(set(tuned)) == 14
    jobs = Counter(Path("jobs").read_text().splitlines())
    # The tuner and the gate of `deep` were killed half-way. The benches and the eval start no server.
    assert jobs.pop("full-gate-deep at 3") in (1, 2)
    assert jobs == {
        "quick checks": 4,
        "tuner": 2,
        "full-gate-deep at 4": 1,
        "full-gate-deep at 0": 1,
        "full-gate-wide at 0": 1,
        "bench-untuned-deep at 4": 1,
        "bench-untuned-wide at 0": 1,
    }
    started = Path("jobs").read_text()
    assert ship_until(shippable, target)["digest"] == report["digest"]
    assert Path("jobs").read_text() == started
    checks = shippable.run("verify", target, "--json").json["checks"]
    assert {check["name"]: check["result"] for check in checks}["smoke"] == "pass"

    page = Path(report["page"]).read_text()
    assert not re.search(r"<script|<link|src=|url\(", page)
    assert all(words in page for words in ("is released", "0001-fix", "deep (TP4)", "wide (TP4xDP2)"))
    assert len(re.findall(r"single stream: decode tok/s a request((?!</tr>).)*<td>improvement", page)) == 2


def test_with_no_gpu_it_stops_before_the_node_and_releases_nothing(shippable, registry, no_gpu):
    shipped = shippable.run("ship", f"{registry.host}/team/sglang:1", "--json", code=3).json
    assert statuses(shipped) == [
        ("dry run", "not-run"),
        ("build", "ok"),
        ("rehearsal", "not-run"),
        ("weights", "not-run"),
    ]
    assert shipped["ref"] is None and "PUT /v2" not in registry.log
    assert "It stopped at weights (not run)" in Path(shipped["page"]).read_text()


def test_a_failed_rehearsal_stops_it_before_any_job(shippable, registry, amd_gpu, monkeypatch):
    failed = ShipResult("toy", [ShipStep("tune", "fail", "the tuner stops")], "fail", outlook=Outlook())
    monkeypatch.setattr("builder.ship.rehearsal.rehearse", lambda *_: failed)
    monkeypatch.delattr("builder.runners.container.ContainerRunner.start")
    shipped = shippable.run("ship", f"{registry.host}/team/sglang:1", "--json", code=1).json
    assert statuses(shipped)[-1] == ("rehearsal", "fail") and shipped["steps"][2]["summary"] == "tune: the tuner stops"


def test_weights_that_cannot_be_fetched_stop_it_before_any_gpu_job(shippable, registry, amd_gpu):
    shippable.set(env={"HUB_ERROR": "401: this model is gated"})
    shipped = shippable.run("ship", f"{registry.host}/team/sglang:1", "--json", code=3).json
    assert statuses(shipped)[-1] == ("weights", "not-run") and "is gated" in shipped["steps"][3]["details"][0]


def test_it_stops_at_the_first_failure_with_its_cause(shippable, registry, amd_gpu):
    shippable.set(profiles={"deep": {**DEEP, "env": {"BEFORE": "sys.exit('<b>out of memory')"}}})
    shipped = shippable.run("ship", f"{registry.host}/team/sglang:1", "--skip", "tune", "--json", code=1).json
    assert statuses(shipped)[-1] == ("full gate", "fail") and "PUT /v2" not in registry.log
    page = Path(shipped["page"]).read_text()
    assert "&lt;b&gt;out of memory" in page and "<b>out" not in page


def test_shapes_that_stay_untuned_stop_it_before_the_full_gate(shippable, registry, amd_gpu):
    write_files(".", {"models/stall": "1"})
    said = shippable.run("ship", f"{registry.host}/team/sglang:1", "--budget", "1s", code=1).out
    assert "0 of 14 shapes tuned" in said and "the time ran out" in said and "nothing is released" in said


def test_a_shape_that_its_tuner_cannot_make_comes_with_an_entry_that_accepts_it(shippable, registry, amd_gpu):
    write_files(".", {"models/untunable": "1 2"})
    step = shippable.run("ship", f"{registry.host}/team/sglang:1", "--json", code=1).json["steps"][5]
    assert step["status"] == "fail" and "ship again" not in str(step["details"])
    entry = tomli.loads("\n".join(step["details"][step["details"].index("[[accept.untuned]]") :]))
    shippable.set(**entry)
    assert entry["accept"]["untuned"][0]["token"] == [1, 2]
    shipped = shippable.run("ship", f"{registry.host}/team/sglang:1", "--skip", "bench", "--json").json
    assert shipped["ref"] and ("tune", "warning") in statuses(shipped)


# A server that looks up a shape which nothing had shown, and says so while the image has no row for it.
UNFORESEEN = (
    "rows = open('/sgl-workspace/aiter/aiter/configs/model_configs/dayzero_tuned_fmoe.csv').read(); "
    "'256,8,1024' in rows or print(\"[aiter] [fused_moe] using 2stage default for (256, 8, 1024, 512, 257, 9, "
    "'ActivationType.Silu', 'torch.bfloat16', 'torch.float4_e2m1fn_x2', 'torch.float4_e2m1fn_x2', "
    "'QuantType.per_1x32', True, False)\")"
)


def test_a_shape_that_only_the_gate_shows_is_tuned_and_the_new_image_is_gated(shippable, registry, amd_gpu):
    shippable.set(profiles={"wide": {**WIDE, "env": {"BEFORE": UNFORESEEN}}})
    shipped = shippable.run("ship", f"{registry.host}/team/sglang:1", "--skip", "bench", "--json").json
    assert [step for step in statuses(shipped)[8:] if step[1] != "skipped"] == [
        ("first gate", "warning"),
        ("tune from the log", "warning"),  # aiter's source is out of reach
        *((name, "ok") for name in ("add those tables", "rebuild again", "full gate", "publish")),
    ]
    digests = [step["summary"] for step in shipped["steps"] if "build" in step["name"]]
    assert len(set(digests)) == 3 and registry.inspect("team/sglang:1")["Digest"] == digests[-1]


def test_a_shape_that_the_rehearsal_showed_needs_no_second_round(shippable, registry, amd_gpu, monkeypatch):
    def rehearse(recipe, options, folder, done):
        write_files(folder, {"servers.log": re.search(r'"(.*)"', UNFORESEEN)[1]})
        return ShipResult("toy", [ShipStep("tune from the log", "ok", "")], outlook=Outlook())

    monkeypatch.setattr("builder.ship.rehearsal.rehearse", rehearse)
    shippable.set(profiles={"wide": {**WIDE, "env": {"BEFORE": UNFORESEEN}}})
    shipped = shippable.run("ship", f"{registry.host}/team/sglang:1", "--skip", "bench", "--json").json
    assert shipped["ref"] and "first gate" not in dict(statuses(shipped))


def test_the_plan_touches_nothing_and_what_cannot_work_is_refused_first(toy):
    before = read_files(toy.folder)
    steps = toy.run("ship", "127.0.0.1:1/team/sglang", "--dry-run", "--skip", "untuned", "--json").json["steps"]
    assert [step["name"] for step in steps if step["status"] == "planned"] == [
        *(
            "dry run",
            "build",
            "rehearsal",
            "weights",
            "quick gate",
            "tune",
            "add tables",
            "rebuild",
            "full gate",
            "bench",
            "publish",
        )
    ]
    assert "say nothing about the image" in toy.run("ship", "127.0.0.1:1/a", "--runner", "local", code=2).err
    assert "names a digest" in toy.run("ship", f"127.0.0.1:1/a@sha256:{'0' * 64}", code=2).err
    assert "out of range" in toy.run("ship", "127.0.0.1:1/a", "--cache-hit-rate", "60", code=2).err
    assert read_files(toy.folder) == before
    write_files(toy.root, {"manifests/few.jsonl": '{"question": "1 + 2?", "answer": "3"}'})
    toy.set(eval={"data": "few.jsonl"})
    assert "too few for 5 examples" in toy.run("ship", "127.0.0.1:1/a", code=2).err


def test_a_taken_tag_or_a_missing_login_stops_it_before_the_gpu(toy, registry, tmp_path):
    registry.upload(toy.base, "team/sglang:1")
    last = toy.run("ship", f"{registry.host}/team/sglang:1", "--json", code=1).json["steps"][1]
    assert (last["name"], last["status"]) == ("build", "fail") and "already names" in last["summary"]
    with real_registry(tmp_path / "closed", auth="basic") as closed:
        assert statuses(toy.run("ship", f"{closed.host}/team/sglang:1", "--json", code=3).json)[-1] == (
            "build",
            "not-run",
        )
