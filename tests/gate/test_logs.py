import os
import re
from pathlib import Path

import pytest

from builder.gate.logcheck import AllowedFindings, examine_log
from builder.image.requirements.signatures import load_signatures
from builder.recipe.accept import accept_from
from builder.recipe.workspace import Workspace
from builder.tables.columns import key_json
from builder.tables.lookup import lookup_key, required_keys
from builder.tables.rules import JUNE_2026_RULES
from tests.helpers.log_messages import log_messages
from tests.helpers.releases import sglang_tree
from tests.helpers.scripted_server import MOE_MISS
from tests.helpers.tools import PROJECT

pytestmark = pytest.mark.quick

GEMM = "[aiter] shape is M:{}, N:512, K:6144, not found tuned config in /tmp/aiter_configs/{}.csv, will use default config!"
TRITON = "Using default MoE kernel config. Performance might be sub-optimal! Config file not found at /c/E=8,N=64,block_shape=[128, 128].json, you"
NOT_MARKED = "[aiter] [fused_moe] tuned config found for (256, {}) but is_shuffled=False. Tuned kernels"
BATON = "[aiter] [pid=7 pname=MainProcess] waiting for baton release at /aiter/jit/build/lock_module_rmsnorm"
# For each signature, lines as their programs print them.
FAULTS = {
    "crash": ["[TP3] Scheduler hit an exception: Traceback (most recent call last):", "Fatal Python error: Aborted"],
    "watchdog": ["[TP0] Scheduler watchdog timeout (self.watchdog_timeout=300, self.soft=False)"],
    "memory-fault": ["Memory access fault by GPU node-4 (Agent handle: 0x55) on address 0x7f. Reason: Write access"],
    "out-of-memory": ["torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB."],
    "memory-leak": ["ValueError: req_to_token_pool memory leak detected!available_size=3"],
    "missing-module": ["ModuleNotFoundError: No module named 'flashinfer'", "[rank1]: ImportError: libcuda.so.1"],
    "stale-build-lock": [BATON],
    "kernel-compile": ["a.cuh:9: error: use of undeclared identifier 'cudaFoo'", "ninja: build stopped: interrupted."],
    "kernel-fallback": [
        "Multi-backend fused metadata copy kernel failed with error: x, falling back to loop.",
        "Warning: Triton reduce failed (out of resources), falling back to PyTorch",
        "[aiter] Triton ops only: CK and HIP ops (and their JIT build) are skipped.",
    ],
    "graph-fallback": [
        "Metadata glue-graph capture failed for key 4; falling back to eager metadata prep permanently."
    ],
    "tuned-row-ignored": [
        "[aiter WARNING] ck kernel not found: moe_ck2stages_gemm1_256x32",
        "[aiter] opus tuned config found but opus is not available; falling back to torch",
    ],
    "weight-skipped": [
        "[TP2] Parameter model.layers.3.mlp.gate.weight not found in params_dict",
        "[TP0] Parameter visual.merger.weight not found while loading Next VL weights",
        "[TP0] model.layers.3.self_attn.o_proj.weight_scale not found in params_dict.",
    ],
    "sampling-ignored": ["DFLASH non-greedy verification is unavailable; falling back to greedy argmax verification."],
    "setting-ignored": ["speculative_adaptive disabled: top-k is 2. Falling back to static speculative params."],
    "moe-runner-fallback": ["aiter CK fused-MoE does not support intermediate_size_per_partition=96; using triton"],
    "no-kernel": [
        "wrong! device_gemm with the specified compilation parameters does not support this",
        "get_heuristic_kernel_mla: cannot get heuristic kernel! q_type:fp8 kv_type:fp8 gqa:8",
        "fmoe_g1u1 not find kernel _ZN5aiter",
    ],
    "moe-kernel-name": ["ValueError: Invalid FlyDSL kernel name: x"],
    "duplicate-rows": ["RuntimeError: Found 2 duplicate shape entries during merge of 'tuned_fmoe'."],
    "shape-mismatch": ["  assert param_data.size() == loaded_weight.size(), name"],
    "weights-not-loaded": ["Some weights are not initialized from checkpoints: {'lm_head.weight'}"],
    "nan": ["NaN detected in logits; values were sanitized before sampling."],
    "moe-not-shuffled": [NOT_MARKED.format("'torch.bfloat16', 'torch.float4_e2m1fn_x2'"), NOT_MARKED.format("1")],
    "moe-fallback": [MOE_MISS.format(tokens=2)],
    "gemm-untuned": [GEMM.format(3, "a4w4_blockscale_tuned_gemm")],
    "triton-untuned": [TRITON],
    "flydsl-missing": ["[fused_moe] flydsl unavailable, using fallback config for (256, 1)"],
    "all-reduce-fallback": ["[AR] Aiter custom all-reduce not available; falling back to sglang CustomAllreduce."],
    "attention-fallback": ["ROCm DSA indexer: aiter preshuffle paged-MQA path is unavailable (needs Triton>=3.5.0"],
    "transformers-fallback": ["NewForCausalLM has no SGLang implementation, falling back to Transformers"],
}
HEALTHY = f"""
[TP0] Ignore import error when loading sglang.srt.models.x: No module named 'y'
server_args=ServerArgs(watchdog_timeout=1800, enable_nan_detection=False)
{BATON}
[aiter] waiting for baton release at /tmp/aiter_configs/tuned_fmoe.csv.lock
[aiter] \x1b[32mfinish build [module_rmsnorm], cost 21.0s \x1b[0m
[aiter] shape is M:16, N:512, K:6144, found padded_M: 16, N:512, K:6144 is tuned on cu_num = 256
Using FP8 KV cache but no scaling factors provided. Defaulting to scaling factors of 1.0. This may
[TP0] model.decoder.self_attn.attn_mqa.k_scale not found in params_dict.
[TP0] Parameter lm_head.weight not found in params_dict
Multimodal is disabled for this checkpoint: vision_config/audio_config not found in the model config
[aiter] a8w8_tuned_gemm.csv has no 'gfx' column — falling back to cu_num-only key.
{NOT_MARKED.format("'torch.bfloat16', 'torch.bfloat16'")}
{NOT_MARKED.format("'torch.bfloat16', 'torch.float8_e4m3fnuz'")}
Using MoE kernel config with down_moe=False. Performance might be sub-optimal! Config file not found at /c/E=8,N=64_down.json, you
Down MoE config file not found at /c/E=8,N=64_down.json; reusing the tuned up-projection config without TMA. Performance might be sub-optimal.
Config file not found at /c/E=8,N=64.json. Fallback to triton version 3.4.0 and use MoE kernel config from /d/E=8,N=64.json. Performance might be sub-optimal!
"""


@pytest.fixture
def examine(tmp_path):
    def run(text, excuses=None):
        (tmp_path / "server.log").write_text(text)
        return examine_log("log", tmp_path / "server.log", load_signatures(), excuses or AllowedFindings())

    return run


def test_each_signature_is_seen_alone(examine):
    assert FAULTS.keys() == {signature.name for signature in load_signatures() if not signature.note}
    for name, lines in FAULTS.items():
        for line in lines:
            check, sightings = examine(f"starting\r\n{line}\r\n")
            assert (check.result, [each.signature.name for each in sightings]) == ("fail", [name])


def test_what_a_healthy_server_says_fails_nothing(examine):
    check, _ = examine(HEALTHY)
    assert check.result == "pass" and "the note kv-scale-default" in check.detail


def test_more_faults_from_outside(examine):
    if "DAYZERO_TEST_LOGS" not in os.environ:
        pytest.skip("DAYZERO_TEST_LOGS does not name a folder with logs of faults")
    logs = sorted(Path(os.environ["DAYZERO_TEST_LOGS"]).rglob("*.log"))
    assert logs and [log.name for log in logs if examine(log.read_text())[0].result != "fail"] == []


@pytest.mark.upstream
def test_sglang_still_says_what_its_signatures_look_for():
    source = "".join(file.read_text() for file in sglang_tree().package_folder.glob("srt/**/*.py"))
    for words in (
        "Scheduler hit an exception: ",
        " watchdog timeout ",
        "memory leak detected!",
        "NaN detected in ",
        "Performance might be sub-optimal",
        "Aiter custom all-reduce not available",
        "preshuffle paged-MQA path is unavailable",
        "has no SGLang implementation",
        "Defaulting to scaling factors of 1.0",
    ):
        assert words in source


_ABOUT_WEIGHTS = (
    r"not found (in (params_dict|(the )?model)|while loading)|not initialized from|no matching param"
    r"|(unexpected|unrecognized|unmapped) (\w+ )?weight"
)
_ABOUT_KERNELS = r"failed to (load|compile) [\w ]*JIT |kernel (not available|failed)"


@pytest.mark.upstream
@pytest.mark.parametrize("release", ["0.5.14", "0.5.23"])
def test_every_message_of_sglang_on_lost_weights_or_kernels_fails_and_every_fallback_is_shown(examine, release):
    must_fail = re.compile(f"{_ABOUT_WEIGHTS}|{_ABOUT_KERNELS}", re.IGNORECASE)
    about = re.compile(rf"{must_fail.pattern}|fall(s|ing)? back", re.IGNORECASE)
    elsewhere = re.compile(r"multimodal_gen/|test/|hardware_backend/|flashinfer|lora/|model config")
    messages = log_messages(sglang_tree(release).package_folder, about)
    texts = {text for file, text in messages if not elsewhere.search(f"{file} {text}")}
    assert len(texts) > 60
    for text in texts:
        check, sightings = examine(text)
        assert sightings and (check.result == "fail" or not must_fail.search(text)), text


def test_an_exception_that_no_signature_names_is_shown_once_and_fails_nothing(examine):
    lines = [f"[rank{rank}]: ValueError: bad size {rank}" for rank in range(8)]
    lines += ["Traceback (most recent call last):", "  File 'x.py'", "AssertionError", "    | KeyError: 'a'"]
    check, sightings = examine("\n".join([*lines, "    raise ValueError(message)", "caught ValueError: x and went on"]))
    assert check.result == "pass" and "the note other-exception" in check.detail
    assert [(each.text, each.lines) for each in sightings] == [
        (lines[0], 8),
        ("AssertionError", 1),
        ("| KeyError: 'a'", 1),
    ]


@pytest.mark.parametrize(
    "line", ["Exception: no", "_queue.Empty", "starlette.requests.ClientDisconnect", "StopIteration"]
)
def test_an_exception_is_shown_whatever_its_class_is_called(examine, line):
    assert [each.text for each in examine(f"sglang.launch_server\n{line}\n")[1]] == [line]


def test_a_flood_of_different_exceptions_is_counted(examine):
    _, sightings = examine("\n".join(f"KeyError: {'x' * length}" for length in range(1, 150)))
    assert len(sightings) < 60 and sum(each.lines for each in sightings) == 149


def test_a_crash_is_given_with_its_cause_and_without_its_secrets(examine):
    text = f"{FAULTS['crash'][0]}\n  File 'x.py'\nRuntimeError: no route to https://u:hunter2@host/a\nKilled\n"
    detail = examine(text)[0].detail
    assert "RuntimeError: no route" in detail and "hunter2" not in detail


def test_slow_paths_are_listed_with_their_shapes_as_a_manifest_would_accept_them(examine, tmp_path):
    text = "\n".join([*[GEMM.format(m, "a8w8_tuned_gemm") for m in (3, 3, 5)], TRITON, MOE_MISS.format(tokens=2)])
    check, sightings = examine(text)
    assert [(each.shape, each.lines) for each in sightings[:3]] == [
        ({"table": "a8w8_tuned_gemm", "M": 3, "N": 512, "K": 6144}, 2),
        ({"table": "a8w8_tuned_gemm", "M": 5, "N": 512, "K": 6144}, 1),
        ({"config": "E=8,N=64,block_shape=[128, 128].json"}, 1),
    ]
    assert '{table = "a8w8_tuned_gemm", M = 3, N = 512, K = 6144}' in check.detail
    entries = [{**each.shape, "reason": "known"} for each in sightings]
    assert examine(text, AllowedFindings(accept_from({"untuned": entries}, tmp_path)))[0].result == "pass"
    for place in range(len(entries)):
        fewer = accept_from({"untuned": entries[:place] + entries[place + 1 :]}, tmp_path)
        assert examine(text, AllowedFindings(fewer))[0].result == "fail"


def test_a_flood_of_accepted_shapes_hides_no_other(examine, tmp_path):
    accept = accept_from({"untuned": [{"table": "bf16_*", "reason": "known"}]}, tmp_path)
    lines = [*(GEMM.format(m, "bf16_tuned_gemm") for m in range(3000)), GEMM.format(1, "a8w8_tuned_gemm")]
    check, sightings = examine("\n".join(lines), AllowedFindings(accept))
    assert check.result == "fail" and "a8w8_tuned_gemm" in check.detail and len(sightings) < 2100


def test_an_accepted_finding_needs_its_kind_and_its_words(examine, tmp_path):
    accept = accept_from({"findings": [{"kind": "missing-module", "match": "flashinfer", "reason": "x"}]}, tmp_path)
    assert [examine(line, AllowedFindings(accept))[0].result for line in FAULTS["missing-module"]] == ["pass", "fail"]


def miss(key):
    return f"[aiter] [fused_moe] using 2stage default for {tuple(key_json(key).values())}"


def test_the_shipped_recipe_accepts_its_known_gaps_and_no_other(examine):
    manifest = Workspace(PROJECT).load()
    required = required_keys(manifest, JUNE_2026_RULES)
    excuses = AllowedFindings(manifest.accept, required)
    for profile in manifest.profiles.values():
        for tokens in JUNE_2026_RULES.buckets[:-1]:
            key = lookup_key(manifest.moe_shape, profile, "gfx950", 256, tokens, JUNE_2026_RULES)
            assert (examine(miss(key), excuses)[0].result == "fail") == (key in required)
            assert examine(miss((*key[:4], "256", "8", *key[6:])), excuses)[0].result == "fail"
    for experts in (("256", "8"), ("257", "9")):
        draft = ("256", "16", "6144", "256", *experts, "ActivationType.Silu", *["torch.bfloat16"] * 3, "QuantType.No")
        assert examine(miss((*draft, "1", "0")), excuses)[0].result == "pass"
    assert examine(GEMM.format(1, "a8w8_tuned_gemm"), excuses)[0].result == "fail"


def test_nothing_excuses_a_required_shape(examine, tmp_path):
    text = MOE_MISS.format(tokens=16)
    key = tuple(map(str, examine(text)[1][0].shape.values()))
    entries = {"untuned": [{"token": 16, "reason": "x"}], "findings": [{"kind": "moe-fallback", "reason": "x"}]}
    assert examine(text, AllowedFindings(accept_from(entries, tmp_path), [key], lambda shape: True))[0].result == "fail"
