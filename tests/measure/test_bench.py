import json
import os
import random

import pytest

from builder.measure.load import knee_of
from builder.runners.server.client import Reply
from builder.support.statistics import ratio_interval, t_quantile
from tests.helpers.cli import dayzero
from tests.helpers.repos import write_files
from tests.helpers.scripted_server import scripted

SMALL = ["--input-tokens", "200", "--output-tokens", "60", "--rates", "20,40", "--seconds", "0.5", "--requests", "6"]


def bench(toy, out, *options, code=0, **script):
    with scripted(depth=5, steps_a_chunk=1, **{"first_token_seconds": 0.001, **script}) as url:
        return toy.run("bench", "--url", url, *SMALL, *options, "--out", out, "--json", code=code).json


def test_tokens_are_counted_as_the_server_counts_them(toy, tmp_path, monkeypatch):
    power = {"gpu_data": [{"gpu": gpu, "power": {"socket_power": {"value": 500, "unit": "W"}}} for gpu in (0, 1)]}
    write_files(tmp_path, {"bin/amd-smi": f"#!/bin/sh\necho '{json.dumps(power)}'\n"})
    (tmp_path / "bin/amd-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    report = bench(toy, "a", "--price", "18")
    point = report["sweep"][1]
    assert (point["requests"], point["output_tokens"], point["success_rate"]) == (20, 1200, 1)
    assert (report["single_stream"]["cache_hit_rate"], point["cache_hit_rate"]) == (0, pytest.approx(0.6))
    assert point["tokens_per_dollar"] == pytest.approx(point["tokens_per_second"] * 200)
    assert point["tokens_per_joule"] == pytest.approx(point["tokens_per_second"] / 1000)
    assert Reply("", {}, 0, ((1, 1), (3, 5), (4, 6))).token_gaps() == [0.5] * 4 + [1]


@pytest.mark.parametrize(
    ("fault", "words"),
    [("no-cache", "the server reports 0%"), ("cut-stream", "cut"), ("ends-early", "ended before its 60")],
)
def test_a_run_that_is_not_the_workload_fails(toy, fault, words):
    assert words in json.dumps(bench(toy, "a", "--workload", "sweep", fault=fault, code=1))


def test_finished_results_outlive_the_server_and_are_not_compared_as_if_whole(toy, tmp_path):
    report = bench(toy, "cut", answers_left=20, code=1)
    assert (report["single_stream"]["success_rate"], [p["rate"] for p in report["sweep"]]) == (1, [20])
    assert "was cut" in report["stopped"] and json.loads((tmp_path / "cut/bench.json").read_text())["sweep"]
    whole = {**report, "stopped": None, "sweep": [*report["sweep"], {**report["sweep"][0], "rate": 40}]}
    write_files(tmp_path, {"whole.json": json.dumps(whole)})
    compared = dayzero("compare", "whole.json", "cut", "--json", code=3).json
    assert [row["name"] for row in compared["measures"] if row["verdict"] == "not-run"] == ["40 rps: tok/s/node"]


def test_compare_sees_stalls_and_says_when_the_models_differ(toy, tmp_path):
    report = bench(toy, "a", "--workload", "sweep", "--rates", "20")
    for name, windows, model in (("a.json", [900] * 10, "one"), ("b.json", [900] * 4 + [0] * 6, "another")):
        report["sweep"][0]["tokens_by_window"], report["servers"]["server"]["model_path"] = windows, model
        write_files(tmp_path, {name: json.dumps(report)})
    compared = dayzero("compare", "a.json", "b.json", "--out", "out", "--json", code=1).json
    speed, stalls = compared["measures"][:2]
    assert (speed["change"]["value"], stalls["new"], stalls["verdict"]) == (pytest.approx(-0.6), 6, "regression")
    assert compared["notes"] == ["the models differ: A has one, B has another"]
    assert all("the models differ" in (tmp_path / "out" / name).read_text() for name in ("compare.md", "compare.html"))
    dayzero("compare", "b.json", "a.json")


def test_the_knee_is_the_last_rate_before_the_first_miss():
    points = [
        {"rate": r, "success_rate": 1, "ttft": {"p95": p95}, "tokens_per_second": r}
        for r, p95 in [(1, 1), (2, 5), (3, 9), (4, 1)]
    ]
    assert (knee_of(points)["rate"], knee_of(points[2:3])) == (2, None)


def test_compare_fails_on_a_real_regression_alone(toy, tmp_path):
    report = bench(toy, "a")

    def with_speed(name, factor, seed):
        rng = random.Random(seed)
        for point in (report["single_stream"], *report["sweep"]):
            point["samples"] = {
                "ttft": [rng.lognormvariate(0, 0.1) for _ in range(40)],
                "decode_rate": [200 * factor * rng.lognormvariate(0, 0.1) for _ in range(40)],
            }
        write_files(tmp_path, {name: json.dumps({**report, "image_digest": "<script>"})})
        return name

    for seed in range(20):
        dayzero("compare", with_speed("a.json", 1, seed), with_speed("b.json", 1, -seed - 1), "--out", "same")
    measures = dayzero("compare", "a.json", with_speed("b.json", 0.8, 99), "--out", "out", "--json", code=1).json[
        "measures"
    ]
    assert {row["name"].partition(": ")[2] for row in measures if row["verdict"] == "regression"} == {
        "decode tok/s a request"
    }
    page = (tmp_path / "out/compare.html").read_text().replace('xmlns="http://www.w3.org/2000/svg"', "")
    assert page.count("<polyline") == 4 and "<script>" not in page and "http" not in page
    assert "| regression |" in (tmp_path / "out/compare.md").read_text()
    bench(toy, "other", "--output-tokens", "30")
    assert "different workloads" in dayzero("compare", "a", "other", code=2).err


def test_intervals():
    assert [round(t_quantile(0.95, freedom), 3) for freedom in (1, 2, 7, 30)] == [12.706, 4.303, 2.365, 2.042]
    rng = random.Random(0)
    intervals = [
        ratio_interval(*([rng.lognormvariate(0, 0.3) for _ in range(6)] for _ in range(2)), 0.9) for _ in range(500)
    ]
    assert 0.87 < sum(interval.low < 1 < interval.high for interval in intervals) / 500 < 0.95


@pytest.mark.long
def test_eval_runs_the_real_harness_and_compare_sees_lost_accuracy(toy, tmp_path):
    questions = [
        json.dumps({"question": f"What is {n} + 1000?", "answer": f"Add them.\n#### {n + 1000:,}"}) for n in range(100)
    ]
    (tmp_path / "sums.jsonl").write_text("\ufeff" + "\r\n\r\n".join(questions))
    for out, wrong_share in (("good", 0.03), ("bad", 0.4)):
        with scripted(wrong_share=wrong_share) as url:
            (result,) = toy.run("eval", "--url", url, "--data", "sums.jsonl", "--out", out, "--json").json["results"]
        assert (result["score"], result["questions"]) == (pytest.approx(1 - wrong_share), 100)
    dayzero("compare", "good", "bad", code=1)
    dayzero("compare", "bad", "good")
    (tmp_path / "sums.jsonl").write_text('{"q": 1}')
    assert "sums.jsonl:1" in toy.run("eval", "--url", url, "--data", "sums.jsonl", code=2).err
