import contextlib
import json
import re
import shutil
import sys
from xml.etree import ElementTree

import pytest

from builder.gate.quick import write_job
from builder.recipe.workspace import Workspace
from builder.tables.lookup import required_keys
from builder.tables.rules import JUNE_2026_RULES
from tests.helpers.cli import dayzero
from tests.helpers.releases import sglang_tree
from tests.helpers.reports import need_in
from tests.helpers.repos import write_files
from tests.helpers.scripted_image import scripted_base
from tests.helpers.scripted_server import MOE_MISS, scripted
from tests.helpers.tools import free_port, sh
from tests.helpers.toy import AITER, base_layer


def results(report, result):
    return {check["name"]: check["detail"] for check in report["checks"] if check["result"] == result}


def test_a_healthy_image_passes_and_the_report_says_what_ran(scripted_toy, amd_gpu, tmp_path):
    digest = scripted_toy.build().digest
    report = scripted_toy.run("smoke", "--out", "out", "--json").json
    assert (report["verdict"], report["image_digest"], report["hardware"]["gpus"]) == ("pass", digest, ["gfx950"])
    depths = [server["speculative_num_steps"] for server in report["settings"]["servers"].values()]
    assert depths == [4, 5, 3, None]
    assert {
        "kernel",
        "depth-4/accepts",
        "depth-5/not-slower-than-depth-3",
        "depth-4/agrees-with-no-speculation",
    } <= results(report, "pass").keys()
    assert len(ElementTree.parse(tmp_path / "out/junit.xml").findall("testcase")) == len(report["checks"])
    assert "Load weight" in (tmp_path / "out/depth-4.log").read_text()
    assert "hunter2" not in (tmp_path / "out/smoke.json").read_text()


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        ("crash-at-load", "depth-4/starts", "status 1 before it was ready; the last exception in its log: Assert"),
        ("crash-at-load", "depth-4/log", "shape-mismatch"),
        ("depth-lowered", "depth-4/depth", "runs at depth 3"),
        ("moe-fallback", "depth-4/log", "moe tune"),
        ("wrong-under-load", "depth-4/soak", "a wrong answer"),
    ],
)
def test_a_fault_in_an_image_fails_the_gate_for_its_own_reason(scripted_toy, amd_gpu, fault, check, words):
    scripted_toy.set(env={"SCRIPT": json.dumps({"fault": fault})})
    scripted_toy.build()
    failed = results(scripted_toy.run("smoke", "--depth", "4", "--json", code=1).json, "fail")
    assert words in failed[check]
    assert "depth-4/known-answers" not in failed


def test_an_image_is_gated_by_its_own_recipe_with_no_workspace(scripted_toy, amd_gpu, tmp_path):
    shallow = {"tp": 4, "speculation": {"steps": 2, "topk": 1, "draft_tokens": 3}, "args": ["--log-level=error"]}
    accepted = {"token": 8, "inter_dim": 512, "reason": "nobody sends 8"}
    scripted_toy.set(
        profiles={"plain": {"tp": 4}, "cpu": {"args": ["--device=cpu"]}, "shallow": shallow},
        env={"SCRIPT": json.dumps({"fault": "moe-fallback"}), "AITER_LOG_LEVEL": "ERROR"},
        accept={"untuned": [accepted]},
    )
    built = scripted_toy.build()
    shutil.rmtree(scripted_toy.root)
    result = dayzero("smoke", "--image", f"oci:{built.layout}", "--out", "out")
    report = json.loads((tmp_path / "out/smoke.json").read_text())
    assert sorted(check["id"] for check in report["checks"]) == sorted(need_in(built.digest).checks)
    assert {name: server["speculative_num_steps"] for name, server in report["settings"]["servers"].items()} == {
        "depth-2": 2,
        "depth-4": 4,
        "depth-3": 3,
        "no-speculation": None,
        "plain-no-speculation": None,
    }
    soaked = [name for name in results(report, "pass") if name.endswith("/soak")]
    assert soaked == ["depth-2/soak", "plain-no-speculation/soak"]
    assert (report["release"]["counts"], report["release"]["ready"]) == (True, True)
    assert report["accepted"]["untuned"] == [accepted] and report["log_findings"][0]["accepted"] == "nobody sends 8"
    assert "nobody sends 8" in result.out and "nobody sends 8" in (tmp_path / "out/junit.xml").read_text()
    assert "log level: INFO info" in (tmp_path / "out/depth-2.log").read_text()


def attached(toy, *options, code, **script):
    write_files(toy.folder, {"server.log": "The server is fired up\n" + script.pop("log", "")})
    with contextlib.ExitStack() as stack:
        seeds = {depth: script.get("seed", 0) * 10 + depth for depth in (5, 3, 0)}
        # At depth 5 a step gives a third more tokens than at depth 3, and here takes as much longer: a tie.
        paces = {5: 0.00031, 3: 0.0002, 0: 0.0001}
        deep, *others = (
            stack.enter_context(scripted(**{**script, "depth": d, "seed": seeds[d], "step_seconds": paces[d]}))
            for d in seeds
        )
        baselines = [word for url in others for word in ("--baseline-url", url)]
        return toy.run("smoke", "--url", deep, *baselines, "--log", "server.log", *options, "--json", code=code).json


@pytest.mark.parametrize(
    ("fault", "check", "words", "also"),
    [
        ("nothing-accepted", "accepts", "accept length 1.00", ["not-slower"]),
        ("step-4-unused", "accepts", "; 0 of", ["not-slower"]),
        ("step-4-rare", "accepts", "; 4 of 2048 steps had 4 or more drafts accepted; 2.0% must", ["not-slower"]),
        ("step-5-unused", "accepts", "draft 5 was accepted in 0 of", ["not-slower"]),
        ("slowdown", "not-slower-than-depth-3", "tok/s", ["not-slower"]),
        ("erratic", "steady", "erratic: 16 of 32", ["not-slower"]),
        ("garbage", "long-context", "!!!", []),
        ("dies-at-32k", "responds", "was cut", []),
        ("unverified-from-4", "accepts", "draft 4 was never rejected", []),
        ("wrong-after-a-long-prompt", "agrees-with-no-speculation", "tokens are not the target's (after a long", []),
        ("always-greedy", "sampling", "takes the top token", []),
        ("no-temperature", "sampling", "unlikely tokens come too often", []),
        ("no-top-p", "sampling", "lie outside top_p", []),
        ("chat-fails", "chat", "HTTP 400", []),
        ("no-end", "chat", "did not end by itself", []),
        ("reasoning-left-in-content", "chat", "left </think> in the content", []),
        ("all-is-reasoning", "chat", "took the whole reply for reasoning", []),
        ("call-left-in-content", "chat", "not streamed: the tool-call parser found no call", []),
        ("streamed-call-is-cut", "chat", "streamed: expected a call of get_weather", []),
        ("turns-to-bangs", "whole-replies", "repetition: '!' appears 244 times", []),
        ("ends-in-bangs", "whole-replies", "repetition: '!' appears 26 times", []),
        ("loops", "whole-replies", "24 of 24 replies end in a loop", []),
        ("broken-characters", "whole-replies", "broken characters", []),
        ("ends-early", "responds", "early end: a reply has 20 tokens", ["not-slower"]),
        ("stops-when-free", "responds", "early end: 3 of 3", []),
        ("hang", "responds", "hangs", []),
        ("cut-stream", "responds", "was cut", []),
        ("wrong-under-load", "soak", "a wrong answer", ["healthy"]),
        ("wrong-on-hit", "soak", "a wrong answer: expected '739214'", []),
        ("hangs-under-load", "soak", "hangs; under load", ["healthy"]),
        ("dies-under-load", "soak", "was cut; under load", ["healthy"]),
        ("unhealthy-after-abort", "healthy-after-soak", "/health answers 503", []),
        ("slow-after-abort", "healthy-after-soak", "3.0 times as long", []),
    ],
)
def test_each_fault_fails_the_gate_for_its_own_reason(toy, fault, check, words, also):
    options = ["--soak-seconds=0.3", *(["--request-timeout=2"] if "hang" in fault else [])]
    failed = results(attached(toy, *options, fault=fault, code=1), "fail")
    assert words in failed.pop(f"server/{check}")
    assert [name for name in failed if not name.startswith(tuple(f"server/{start}" for start in also))] == []


@pytest.mark.parametrize(("fault", "words"), [("all-bangs", "repetition"), ("empty", "empty"), ("loops", "a loop")])
def test_a_broken_reply_fails_even_when_the_baseline_has_it_too(toy, fault, words):
    report = attached(toy, fault=fault, faulty_from=0, code=1)
    failed = results(report, "fail")
    assert list(failed) == [f"{server}/whole-replies" for server in ("server", "depth-3", "no-speculation")]
    assert words in failed["server/whole-replies"]
    assert "server/agrees-with-no-speculation" in results(report, "pass")


@pytest.mark.parametrize("seed", range(20))
def test_a_healthy_noisy_server_passes(toy, seed):
    assert attached(toy, code=0, seed=seed, noise=0.15)["verdict"] == "pass"


def test_a_model_that_thinks_only_when_given_an_effort_passes(toy):
    attached(toy, code=0, fault="thinks-only-with-effort")


def test_a_server_without_speculation_scores_its_own_samples(toy):
    toy.set(profiles={"plain": {}})
    with scripted() as healthy, scripted(fault="no-top-p", faulty_from=0) as broken:
        assert "server/sampling" in results(toy.run("smoke", "--url", healthy, "--json", code=3).json, "pass")
        assert list(results(toy.run("smoke", "--url", broken, "--json", code=1).json, "fail")) == ["server/sampling"]


@pytest.mark.parametrize(
    ("chunk", "longest_input", "at_least"),
    [(16384, 200_000, [8000, 16385, 32769]), (131072, 200_000, [8000, 131073]), (-1, 200_000, [8000, 32769])],
)
def test_long_prompts_go_past_the_prefill_chunk_and_32k_tokens(toy, chunk, longest_input, at_least):
    detail = results(attached(toy, code=0, chunk=chunk, longest_input=longest_input), "pass")["server/long-context"]
    sizes = sorted(set(map(int, re.findall(r"\d+", detail.partition(";")[0]))))
    assert all(least <= size < 1.1 * least for least, size in zip(at_least, sizes, strict=True))


def test_a_short_context_cuts_the_long_prompts_and_the_report_says_so(toy):
    passed = results(attached(toy, code=0, chunk=2048, longest_input=4090), "pass")
    assert "the context allows only 4090" in passed["server/long-context"] and "server/soak" in passed


def test_a_base_model_may_skip_chat(toy):
    toy.set(smoke={**toy.recipe["smoke"], "skip": ["chat"]})
    assert attached(toy, code=0, fault="chat-fails")["settings"]["skipped_by_manifest"] == ["chat"]
    assert not [check for check in need_in(toy.build().digest).checks if check.endswith("/chat")]


def test_an_accepted_depth_is_gated_alone_and_every_report_shows_it(scripted_toy, amd_gpu, registry, tmp_path):
    toy, reason = scripted_toy, "the MLA kernels stop at four tokens"
    toy.set(
        profiles={"fast": {"tp": 4, "speculation": {"steps": 3, "topk": 1, "draft_tokens": 4}}},
        env={"SCRIPT": json.dumps({"fault": "cut-stream"})},  # from depth 4 on
    )
    toy.build()
    assert "depth-4/responds" in results(toy.run("smoke", "--json", code=1).json, "fail")

    toy.set(accept={"depth": [{"profile": "fast", "reason": reason}]})
    target = f"{registry.host}/team/image:1"
    said = [toy.run(*words).out for words in (["build"], ["smoke", "--out", "out"], ["publish", target])]
    said.append(toy.run("verify", target, code=None).out)
    said += [(tmp_path / "out" / name).read_text() for name in ("smoke.json", "junit.xml")]
    assert all(reason in text for text in said)
    report = json.loads((tmp_path / "out/smoke.json").read_text())
    assert list(report["settings"]["servers"]) == ["depth-3", "no-speculation"]
    assert {"depth-3/accepts", "depth-3/agrees-with-no-speculation"} <= results(report, "pass").keys()


def test_the_soak_mixes_its_load_and_lasts_as_long_as_it_was_asked_to(toy):
    detail = results(attached(toy, "--soak-seconds=1", "--soak-clients=5", code=0), "pass")["server/soak"]
    requests, clients, seconds, answers, hits, aborts = map(int, re.findall(r"\d+", detail))
    assert (clients, answers, aborts) == (5, requests * 3 / 5, requests / 5) and seconds >= 1 and 0 < hits < answers


def test_glms_published_acceptance_passes(toy):
    with scripted(depth=5, fault="real-acceptance") as url:
        assert "server/accepts" in results(toy.run("smoke", "--url", url, "--json", code=3).json, "pass")


def test_log_signatures_can_be_extended_and_untuned_shapes_allowed_unless_required(toy):
    write_files(
        toy.folder,
        {"mine.toml": "[[signature]]\nname = 'ecc'\npattern = 'ECC err'\ncause = 'bad memory'\nremedy = 'swap it'\n"},
    )
    assert (
        "swap it" in results(attached(toy, "--signatures", "mine.toml", log="ECC error", code=1), "fail")["server/log"]
    )
    toy.set(moe={**toy.recipe["moe"], "require": {"fast": [16]}})
    assert (
        "1 allowed"
        in results(attached(toy, "--allow-untuned", log=MOE_MISS.format(tokens=2), code=0), "pass")["server/log"]
    )
    attached(toy, "--allow-untuned", log=MOE_MISS.format(tokens=16), code=1)


def test_the_output_shows_an_exception_in_the_log(toy):
    write_files(toy.folder, {"server.log": "ZeroDivisionError: division by zero\n"})
    with scripted(depth=4) as url:
        said = toy.run("smoke", "--url", url, "--log", "server.log", code=3).out
    assert "note: other-exception (server, line 1): ZeroDivisionError: division by zero" in said


def test_one_server_alone_is_never_a_pass_but_its_slowdown_still_shows(toy):
    with scripted(depth=4) as healthy, scripted(depth=4, fault="slowdown") as slow:
        report = toy.run("smoke", "--url", healthy, "--json", code=3).json
        assert (report["verdict"], results(report, "fail")) == ("not-run", {})
        assert "server/step-time" in results(
            toy.run("smoke", "--url", slow, "--max-step-ms", "3", "--json", code=1).json, "fail"
        )


def test_no_gpu_and_no_server_mean_not_run(toy, no_gpu, monkeypatch):
    monkeypatch.setenv("DAYZERO_CONNECT_TIMEOUT", "0.3")
    for options in ([], ["--quick"], ["--url", f"http://127.0.0.1:{free_port()}"]):
        assert toy.run("smoke", *options, "--json", code=3).json["verdict"] == "not-run"
    assert toy.build("--smoke").report["smoke"]["verdict"] == "not-run"


def test_a_build_goes_on_to_the_quick_level_on_a_gpu(scripted_toy, amd_gpu):
    assert scripted_toy.build("--smoke").report["smoke"]["verdict"] == "pass"
    scripted_toy.set(env={"QUICK": json.dumps({"kernel": ["fail", "output 2 differs"]})})
    assert "output 2 differs" in scripted_toy.run("build", "--smoke", code=1).out


def test_without_a_gpu_an_image_is_checked_as_far_as_it_can_be_once_it_is_in_the_engine(scripted_toy, docker, no_gpu):
    scripted_toy.build()
    assert list(results(scripted_toy.run("smoke", "--json", code=3).json, "not-run")) == ["machine"]
    assert not docker.images()
    scripted_toy.build("--load")
    report = scripted_toy.run("smoke", "--json", code=3).json
    assert list(results(report, "pass")) == ["patched-files", "quant-lookup"]
    assert list(results(report, "not-run")) == ["gpu", "kernel", "machine"]


def test_a_server_on_the_cpu_is_never_a_pass_and_never_replaces_evidence(scripted_toy, amd_gpu, tmp_path):
    scripted_toy.set(profiles={"plain": {}, "cpu": {"args": ["--device", "cpu"]}})
    scripted_toy.build()
    scripted_toy.run("smoke", "--profile", "plain")
    report = scripted_toy.run("smoke", "--profile", "cpu", "--json", code=3).json
    assert (list(results(report, "not-run")), results(report, "fail")) == (["no-speculation/on-gpu"], {})
    (kept,) = tmp_path.glob("cache/reports/*/*.json")
    assert json.loads(kept.read_text())["settings"]["profile"] == "plain"
    assert {"server/on-gpu", "server/step-time"} <= results(
        attached(scripted_toy, "--depth=5", device="cpu", code=3), "not-run"
    ).keys()


AITER_LOOKUP = """
import logging
def get_2stage_cfgs(token, inter_dim, q_type, activation, hidden_pad, is_shuffled=True):
    choice = "(kernelName1='a', kernelName2='b')" if token == 16 else "default"
    logging.getLogger("aiter").info(f"[fused_moe] using 2stage {choice} for ({token}, {inter_dim})")
"""
TORCH = """
from types import SimpleNamespace as S
bfloat16 = float4_e2m1fn_x2 = object()
cuda = S(is_available=lambda: True, get_device_properties=lambda i: S(name="X", gcnArchName="gfx942:sramecc+", multi_processor_count=304))
"""


@pytest.mark.upstream
def test_the_checks_inside_the_image_fail_on_stock_sglang_the_wrong_gpu_and_an_untuned_shape(toy, tmp_path):
    toy.set(moe={**toy.recipe["moe"], "require": {"fast": [16, 32]}}, smoke={"skip": ["kernel"]})
    aiter = "from types import SimpleNamespace as S\nActivationType, QuantType = S(Silu=0), S(per_1x32=3)\n"
    write_files(tmp_path / "job", {"torch.py": TORCH, "aiter/__init__.py": aiter, "aiter/fused_moe.py": AITER_LOOKUP})
    manifest = Workspace(toy.root).load()
    write_job(tmp_path / "job", manifest, required_keys(manifest, JUNE_2026_RULES))
    env = {"PYTHONPATH": str(sglang_tree().package_folder.parent), "PYTHONDONTWRITEBYTECODE": "1"}
    sh(sys.executable, "-S", "-m", "checks.in_image", cwd=tmp_path / "job", env=env)
    found = json.loads((tmp_path / "job/results.json").read_text())
    assert [result for result, _ in found.values()] == ["fail"] * 4
    assert "gfx942 with 304" in found["gpu"][1] and 'shared_experts.down_proj": true' in found["quant-lookup"][1]
    assert found["tuned-rows"][1] == "aiter falls to its heuristic for 32 tokens at inter_dim 512"


COARSE_LOOKUP = "def get_padded_M(tokens):\n    return 32 if tokens <= 32 else 1024\ndef get_2stage_cfgs(): ...\n"


@pytest.mark.parametrize(
    ("where", "tokens", "rules"), [("base", 32, "read"), ("git", 32, "read"), (None, 16, "assumed")]
)
def test_required_shapes_are_rounded_as_the_recipes_aiter_rounds_them(
    scripted_toy, docker, python_in_docker, amd_gpu, tmp_path, where, tokens, rules
):
    toy = scripted_toy
    toy.set(moe={**toy.recipe["moe"], "require": {"fast": [9]}})
    if where == "base":
        layer = base_layer(aiter={**AITER, "fused_moe.py": COARSE_LOOKUP})
        toy.set(base={"image": scripted_base(tmp_path / "coarse", python_in_docker, docker.labels, layer)})
    elif where == "git":
        toy.set(aiter={**toy.recipe["aiter"], "commit": toy.aiter.commit({"aiter/fused_moe.py": COARSE_LOOKUP})})
    toy.build()
    result = toy.run("smoke", "--quick", "--out", "out", "--json")
    assert [key["token"] for key in json.loads((tmp_path / "out/quick.log").read_text())["keys"]] == [tokens]
    assert result.json["settings"]["lookup_rules"] == rules
    assert ("assuming" in result.err) == (rules == "assumed")
