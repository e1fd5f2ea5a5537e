"""Paired comparisons, local questions, real text, and accuracy as a condition of release."""

import json
import random
from pathlib import Path

import pytest

from builder.measure.prompts import TextPrompts, read_text
from builder.recipe.evaluation import Evaluation
from builder.recipe.sources.questions import questions_for
from builder.runners.server.client import Server
from builder.support.errors import BadInput
from builder.support.statistics import paired_shares_interval
from tests.helpers import releases
from tests.helpers.cli import dayzero
from tests.helpers.questions import GPQA_HEADER, write_gpqa, write_tau2
from tests.helpers.reports import as_option, smoke_report
from tests.helpers.repos import write_files
from tests.helpers.scripted_server import scripted

METHOD = {"limit": 200, "shots": 5}


def report_of(scores, **changes):
    mean = sum(scores) / len(scores)
    result = {"task": "gsm8k", "metric": "exact", "score": mean, "higher_is_better": True, "questions": len(scores)}
    result |= {"stderr": (mean * (1 - mean) / len(scores)) ** 0.5, "answers": dict(enumerate(scores))}
    return {"format": 1, "kind": "eval", "settings": METHOD, "results": [result], **changes}


def compared(old, new, code=0):
    write_files(".", {"a.json": json.dumps(report_of(old)), "b.json": json.dumps(report_of(new))})
    return dayzero("compare", "a.json", "b.json", code=code).out


def test_the_write_ups_gsm8k_figures_are_too_few_to_tell_and_so_are_equal_answers():
    said = compared([0] * 7 + [1] * 193, [0] * 9 + [1] * 191)
    assert "0.965 +/- 0.013  0.955 +/- 0.015  -0.010" in said and "0 better, 2 worse  too few questions to tell" in said
    assert "too few questions to tell" in compared([1] * 50, [1] * 50)
    assert "no loss over 0.01" in compared([0, 1] * 660, [0, 1] * 660)


def test_pairing_finds_a_loss_that_the_two_scores_alone_would_hide():
    assert "regression" in compared([0] * 100 + [1] * 100, [0] * 112 + [1] * 88, code=1)
    compared([1] * 50, [1] * 51, code=2)


@pytest.mark.parametrize(("count", "worse", "better"), [(20, 0.05, 0.01), (198, 0.05, 0.03), (198, 0.01, 0)])
def test_the_paired_interval_holds_the_truth_95_times_in_100(count, worse, better):
    rng = random.Random(0)
    draws = (rng.choices([-1, 1, 0], [worse, better, 1 - worse - better], k=count) for _ in range(600))
    intervals = [paired_shares_interval([draw], 0.95) for draw in draws]
    assert sum(each.low <= better - worse <= each.high for each in intervals) / 600 >= 0.94


def test_gpqa_questions_as_people_save_them():
    def read(text, encoding="utf-8"):
        Path("q.csv").write_bytes(text.encode(encoding))
        return questions_for(Evaluation(("gpqa-diamond",), Path("q.csv")))

    clean = f'{GPQA_HEADER}\n"Größe, a\nb?",1,2,3,4\n'
    odd = f'Our questions\r\n\r\n{GPQA_HEADER.upper().replace(",", ";")};note\r\n;;;;\r\n"Größe, a\r\nb?";1;2;3;4;\r\n'
    assert read(clean) == read(odd, "utf-8-sig") == read(odd, "utf-16")
    for bad, words in ((f"{GPQA_HEADER}\na, b?,1,2,3,4", "q.csv:2"), ("a,b\n1,2", "Question"), (GPQA_HEADER, "no q")):
        with pytest.raises(BadInput, match=words):
            read(bad)


def test_a_release_needs_the_recipes_accuracy(toy, registry):
    write_files(toy.root, {"manifests/fp8.json": json.dumps(report_of([1] * 96 + [0] * 4))})
    toy.set(eval={"require": [{"floor": 0.9}, {"task": "gsm8k", "reference": "fp8.json", "max_drop": 0.02}]})
    digest, target = toy.build().digest, f"{registry.host}/team/sglang:1"

    def publish(right, *options, code=1, **changes):
        report = report_of([1] * right + [0] * (100 - right), image_digest=digest, **{"model": "toy/model", **changes})
        return toy.run("publish", target, *as_option(report, "eval.json"), *options, code=code).err

    assert "missing: accuracy/gsm8k: not run" in toy.run("publish", target, *smoke_report(digest), code=1).err
    assert "it served toy/model-FP8" in publish(99, model="toy/model-FP8")
    assert "'limit': 5" in publish(99, settings={"limit": 5, "shots": 5})
    assert "0.9000 is under 0.9400, the reference's 0.9600 less 0.02" in publish(90)
    assert "the mean of 2 runs" in publish(95)
    publish(97, "--candidate", code=0, model="/models/model/")
    for kept in toy.folder.glob("cache/reports/*/eval-*"):
        kept.unlink()
    toy.run("promote", f"{target}-candidate")
    checks = toy.run("verify", target, "--json", code=None).json["checks"]
    assert [check["result"] for check in checks if check["name"] == "smoke"] == ["pass"]


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"require": [{"max_drop": 0.1}]}, "incomplete"),
        ({"require": [{"floor": 95}]}, "floor"),
        ({"require": [{"task": "gpqa-diamond", "floor": 0.9}]}, "does not run gpqa-diamond"),
        ({"limit": 0, "require": [{"reference": "fp8.json", "max_drop": 0.1}]}, "the recipe asks for"),
        ({"tasks": ["tau2"], "data": "fp8.json"}, "for one task"),
    ],
)
def test_a_condition_that_cannot_be_met_stops_the_build(toy, section, words):
    write_files(toy.root, {"manifests/fp8.json": json.dumps(report_of([1, 0]))})
    toy.set(eval=section)
    assert words in toy.run("build", code=2).err


def test_eval_takes_the_recipes_settings_and_fails_under_its_floor(toy):
    sums = [json.dumps({"question": f"What is {n} + 1?", "answer": n + 1}) for n in range(8)]
    write_files(toy.root, {"manifests/sums.jsonl": "\n".join(sums)})
    toy.set(eval={"data": "sums.jsonl", "shots": 0, "require": [{"floor": 0.9}]})
    with scripted(wrong_share=0.02) as url:
        (result,) = toy.run("eval", "--url", url, "--json", code=1).json["results"]
    assert list(result["answers"].values()) == [0, 0, 1, 1, 1, 1, 1, 1]
    assert "parses none" in toy.run("eval", "--task", "tau2", code=2).err


def test_prompts_of_text_have_exact_lengths_and_share_only_their_prefix():
    with scripted() as url:
        text = " ".join(f"w{n}" for n in range(900))
        made, tokens = TextPrompts(text, Server(url)).make(100, 60, 50, random.Random(0)), Server(url).tokenize(text)
    assert {len(prompt) for prompt in made} == {100} and all(prompt[:60] == tokens[:60] for prompt in made)
    assert len({tuple(prompt[60:62]) for prompt in made}) == 50
    assert all(str(prompt[60:])[1:-1] in str(tokens[60:]) for prompt in made)


def test_bench_on_text_is_not_compared_with_one_on_random_ids(toy):
    brief = ["--input-tokens=50", "--output-tokens=20", "--rates=20", "--seconds=0.3", "--requests=2"]
    write_files(
        ".", {"short.txt": "too few words", "chat.jsonl": '{"messages": [{"role": "user", "content": "Hi"}]}\r\n'}
    )
    with scripted(depth=3) as url:
        report = toy.run("bench", "--url", url, *brief, "--out", "text", "--json").json
        assert (
            "another speed than on real text"
            in toy.run("bench", "--url", url, *brief, "--prompts=random", "--out", "ids").err
        )
    assert (
        report["sweep"][0]["cache_hit_rate"] == pytest.approx(0.6, abs=0.01)
        and report["single_stream"]["tokens_a_step"] > 3
    )
    assert "different workloads" in dayzero("compare", "ids", "text", code=2).err
    assert "too few for 50 tokens" in toy.run("bench", *brief, "--data", "short.txt", code=2).err
    assert read_text("chat.jsonl", 0) == "Hi" and len(read_text(None, 20_000)) > 200_000


@pytest.mark.long
@pytest.mark.upstream
def test_gpqa_and_tau2_through_the_real_harness(toy, monkeypatch):
    monkeypatch.setenv("DAYZERO_CACHE", str(releases.SHARED_CACHE))

    def evaluate(*options, code=0, **script):
        with scripted(**script) as url:
            return toy.run("eval", "--url", url, *options, "--json", code=code).json

    gpqa, tau2 = (
        ["--task=gpqa-diamond", "--data", write_gpqa(".", 40)],
        ["--task=tau2-airline", "--data", write_tau2(".")],
    )
    assert evaluate(*gpqa, "--out", "good")["results"][0]["score"] == 1
    (result,) = evaluate(*gpqa, "--out", "bad", wrong_share=0.2)["results"]
    assert list(result["answers"].values()).count(0.5) == 20 and result["score"] == 0.75
    assert "0 better, 20 worse" in dayzero("compare", "good", "bad", code=1).out
    assert [evaluate(*tau2, wrong_share=share)["results"][0]["score"] for share in (0, 1)] == [1, 0]
    assert "no chat template" in evaluate(*tau2, fault="chat-fails", depth=4, code=1)["error"]["message"]

    *domains, macro = evaluate("--task=tau2", "--limit=2", "--out", "all")["results"]
    assert macro["score"] == pytest.approx(sum(each["score"] for each in domains) / 3) and macro["questions"] == 6
    assert "tau2 macro (6 questions)" in dayzero("compare", "all", "all").out


@pytest.mark.parametrize("value", ["null", '""', "true", "[1]", "NaN"])
@pytest.mark.parametrize("line", ['{"question": %s, "answer": 1}', '{"question": "1?", "answer": %s}'])
def test_a_question_or_an_answer_that_is_no_text_or_number_is_refused(toy, line, value):
    write_files(".", {"sums.jsonl": '{"question": "1?", "answer": 1}\n' + line % value})
    assert "sums.jsonl:2" in toy.run("eval", "--data", "sums.jsonl", "--url", "http://127.0.0.1:1", code=2).err
