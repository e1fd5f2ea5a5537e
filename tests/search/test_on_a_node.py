"""The whole command, with scripted servers in real containers."""

import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from builder import api
from tests.helpers.gpus import write_gpus
from tests.helpers.images import under
from tests.helpers.repos import write_files
from tests.helpers.scripted_image import scripted_base
from tests.helpers.scripted_tuners import AITER_TUNERS
from tests.helpers.tools import PROJECT, eventually
from tests.helpers.toy import base_layer

BRIEFLY = ["--input-tokens=20", "--output-tokens=100", "--requests=1", "--prompts=random", "--out=out"]
# A step takes longer with each draft. Depth 5 would be the fastest, and takes its last drafts unverified.
PACE = (
    "value = lambda flag, usual: int(sys.argv[sys.argv.index(flag) + 1]) if flag in sys.argv else usual; "
    "depth, tp = value('--speculative-num-steps', 0), value('--tp-size', 1); "
    "print('devices', os.environ.get('HIP_VISIBLE_DEVICES'), len(os.sched_getaffinity(0))); "
    "os.environ['SCRIPT'] = json.dumps(dict(step_seconds=(4 + depth) / tp / 2000, first_token_seconds=0.001, noise=0.01, fault=FAULT, faulty_from=5))"
)


def profile(fault="", **keys):
    speculation = {"steps": 1, "topk": 1, "draft_tokens": 2}
    return {"tp": 4, "speculation": speculation, "env": {"BEFORE": PACE.replace("FAULT", repr(fault))}, **keys}


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")


def search_until(toy, words=None, *options):
    """Kill it once it has said these words. Without them, returns its report."""
    command = [sys.executable, "-m", "tests.helpers.on_scripted_gpu", "search", "--workspace", str(toy.root), *BRIEFLY]
    env = {**os.environ, "PYTHONPATH": str(PROJECT), "KILLED_AT": words or ""}
    run = subprocess.run([*command, *options, "--json"], env=env, capture_output=True, text=True)
    assert run.returncode == (-signal.SIGKILL if words else 0), run.stderr + run.stdout
    return run.stdout and json.loads(run.stdout)


def test_killed_twice_it_repeats_no_trial_passes_over_a_wrong_leader_and_writes_the_winner(scripted_toy, docker):
    toy = scripted_toy
    toy.set(moe={}, profiles={"fast": profile("unverified-from-4")})
    toy.build()
    options = ["--tp=4", "--depths=4,5", "--price=16"]
    for words in ("round 1: TP4, depth 4", "pair 2 of"):
        search_until(toy, words, *options)
        eventually(lambda: not docker.containers())
    report = search_until(toy, None, *options, "--write")
    assert report["leader"] == "TP4, depth 4" and report["gain"]["low"] > 0.5
    assert "so it is not verified" in report["candidates"][2]["failure"]
    assert api.open_recipe(workspace=toy.root).manifest.profiles["fast"].speculation.steps == 4
    starts = Counter(Path("jobs").read_text().splitlines())
    assert report["server_starts"] == 13 <= starts.total() <= 15, "each kill may cut one start short"
    assert not list(toy.folder.glob("cache/reports/*")), "a candidate's failure is not the image's"

    winner = report["candidates"][1]
    assert winner["dollars_a_million_tokens"] == pytest.approx(8e6 / 3600 / winner["tokens_per_second"])
    toy_report = winner["figures"]["report"]
    assert "improvement" in [
        row.verdict for row in api.compare(report["candidates"][0]["figures"]["report"], toy_report).rows
    ]
    page = Path(report["page"]).read_text()
    assert page.count("<circle") == 2 and "(frontier)" in page and not re.search(r"<script|<link|src=", page)


def test_small_candidates_share_the_node_and_with_no_gain_nothing_changes(scripted_toy, amd_gpu):
    toy = scripted_toy
    write_gpus(toy.folder, [1] * 8)
    toy.set(moe={}, profiles={"fast": profile()})
    toy.build()
    before = toy.manifest.read_text()
    report = toy.run("search", *BRIEFLY, "--tp=1,2,4", "--depths=1", "--write", "--json").json
    assert report["summary"] == "no gain: the present TP4, depth 1 leads" and toy.manifest.read_text() == before
    logs = [log.read_text() for log in sorted(Path("out").glob("*/round-1/server.log"))]
    assert sorted(re.search(r"devices (\S+)", log)[1] for log in logs) == ["0,1,2,3", "4", "5,6"]


def test_a_budget_that_is_too_small_claims_nothing(scripted_toy, amd_gpu):
    scripted_toy.set(moe={}, profiles={"fast": profile()})
    scripted_toy.build()
    report = scripted_toy.run("search", *BRIEFLY, "--tp=8", "--budget=0.1s", "--write", "--json", code=3).json
    assert report["server_starts"] == 1 and not report["winner"] and "the budget ran out" in report["summary"]


def test_for_throughput_it_finds_each_candidates_knee(scripted_toy, amd_gpu, monkeypatch):
    def open_loop(server, workload, rate, seconds, prompts):
        capacity = 3 if server.info()["speculative_num_steps"] else 2
        wait = {"p95": 1 / (1 - rate / capacity) if rate < capacity else 60}
        point = {"rate": rate, "success_rate": 1, "ttft": wait, "tokens_per_second": 1000 * min(rate, capacity)}
        return {**point, "decode_tokens_per_second": 50}

    monkeypatch.setattr("builder.measure.load.open_loop", open_loop)
    scripted_toy.set(moe={}, profiles={"throughput": profile(tp=8)})
    scripted_toy.build()
    report = scripted_toy.run("search", *BRIEFLY, "--tp=8", "--depths=0", "--max-ttft=2", "--json").json
    assert [each["tokens_per_second"] for each in report["candidates"]] == pytest.approx([1500, 1000], rel=0.02)


@pytest.fixture
def tunable(toy, docker, python_in_docker):
    top = base_layer() | under("sgl-workspace/aiter", AITER_TUNERS)
    toy.set(base={"image": scripted_base(toy.folder / "scripted", python_in_docker, docker.labels, top)})
    write_files(toy.folder, {"models/tuned": ""})
    return toy


@pytest.mark.long
def test_with_tune_the_finalists_get_their_rows_and_are_measured_on_the_new_image(tunable, amd_gpu, monkeypatch):
    monkeypatch.setattr("builder.search.entry.plan_for", marked_as_untuned)
    tunable.set(profiles={"fast": profile()})
    first = tunable.build().digest
    report = tunable.run("search", *BRIEFLY, "--tp=8", "--depths=1", "--tune", "--json").json
    assert report["winner"]["tp"] == 8 and first != report["image_digest"] == tunable.build().digest
    assert ",256,257," in next(tunable.root.glob("manifests/tables/**/*.csv")).read_text()
    winner = next(each for each in report["candidates"] if each["name"] == report["leader"])
    assert json.loads(Path(winner["figures"]["report"]).read_text())["image_digest"] == report["image_digest"]


def marked_as_untuned(recipe, candidates, *_):
    """As a dry run would, for which the toy has no model."""
    from builder.search.plan import PlannedCandidate, SearchPlan

    return SearchPlan([PlannedCandidate(*each, untuned=("no rows",)) for each in candidates if each.profile.ep == 1])


@pytest.mark.long
def test_ship_searches_before_it_tunes_and_releases_the_winner_and_never_searches_twice(
    tunable, registry, amd_gpu, monkeypatch
):
    monkeypatch.setattr("builder.search.candidates.DEPTHS", {"single-stream": ()})
    monkeypatch.setattr("builder.search.entry.plan_for", marked_as_untuned)
    tunable.set(profiles={"fast": profile(speculation={"steps": 0})})
    command = ["ship", f"{registry.host}/team/sglang:1", "--search", "--skip=bench", *BRIEFLY, "--json"]
    steps = {step["name"]: step for step in tunable.run(*command).json["steps"]}
    assert steps["search"]["summary"].startswith("TP8, no speculation wins") and steps["publish"]["status"] == "ok"
    assert ",256,257," in next(tunable.root.glob("manifests/tables/**/*.csv")).read_text()
    monkeypatch.delattr("builder.runners.container.ContainerRunner._url")
    assert next(step for step in tunable.run(*command).json["steps"] if step["name"] == "search")["resumed"]
