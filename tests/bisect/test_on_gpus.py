import json

from tests.helpers.bisecting import bisect, snapshot


def two_settings(toy, script):
    """Ends that differ in two variables. The server acts out the one named SCRIPT."""
    good = snapshot(toy, "good")
    toy.set(env={"SCRIPT": json.dumps(script), "Z": "1"})
    return good, toy.name


def test_the_smoke_gate_is_a_test(scripted_toy, amd_gpu):
    report = bisect(scripted_toy, *two_settings(scripted_toy, {"fault": "crash-at-load"}), "--smoke")
    assert report["first_bad"] == "env.SCRIPT" and "depth-4/starts" in report["trials"][1]["detail"]


def test_a_bench_figure_is_a_test(scripted_toy, amd_gpu):
    ends = two_settings(scripted_toy, {"step_seconds": 0.004})
    report = bisect(scripted_toy, *ends, "--metric", "decode", "--input-tokens", "20", "--output-tokens", "100")
    assert report["first_bad"] == "env.SCRIPT" and report["change"]["value"] < -0.5


def test_a_machine_without_a_gpu_gives_no_verdict(toy, no_gpu):
    good = snapshot(toy, "good")
    toy.set(env={"A": "1"})
    assert "no AMD GPU" in bisect(toy, good, "toy", "--smoke", "quick", code=3)["error"]["message"]
