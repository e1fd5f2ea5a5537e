"""The dry run's time and memory, the answers that public reports give, and every model at hand on three releases."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.benchmarks.measuring import command, install_alone, median_time, show, timed
from tests.helpers import checkpoints
from tests.helpers.dry_runs import moe_keys, of_kind, recipe_text
from tests.helpers.repos import write_files
from tests.helpers.tools import amd_data, tool

RELEASES = ("0.5.14", "0.5.19", "1.0.1")
AITER = "e4048607a535ace3a2b51ded31b1c8c2d45c0879"  # of 2026-08-22
OLD_AITER = "6a0e7b26ccf33164785531212cc2ec2cde0b9243"  # v0.1.10.post3, of the time of sglang 0.5.9
PLAIN = ("--trust-remote-code", "--disable-radix-cache")


class Case(NamedTuple):
    model: str
    release: str
    args: tuple = PLAIN
    env: tuple = ()
    gpu: str = "gfx950"
    aiter: str = AITER


def says(kind, *words):
    return lambda report: any(all(word in found["message"] for word in words) for found in of_kind(report, kind))


def has_key(*key):
    columns = ("act_type", "q_dtype_w")[: len(key) - 4]
    return lambda report: key in moe_keys(report, *columns)


def has_no_kernel(report):
    return report["dry_runs"][0]["passes"] and not of_kind(report, "cuda-only-kernel")


FP4 = "torch.float4_e2m1fn_x2"
KNOWN = [
    (Case("GLM-5.2-MXFP4", "0.5.14"), says("cuda-only-kernel", "fused_metadata_copy.cuh")),
    (Case("GLM-5.2-MXFP4", "0.5.14"), says("quant-prefix", "model.layers.78")),
    (Case("GLM-5.2-MXFP4", "0.5.15"), says("cuda-only-kernel", "topk_v2.cuh")),
    (Case("GLM-5.2-MXFP4", "1.0.1"), has_no_kernel),
    (Case("GLM-5.2-MXFP4", "1.0.1", ("--enable-dp-attention",)), says("launch-args", "--attn-dp-size")),
    (Case("GLM-5.2-MXFP4", "1.0.1", ("--attn-dp-size", "8")), has_key(6144, 256, 257, 9)),
    (Case("GLM-5.2-MXFP4", "0.5.14", gpu="gfx942"), lambda report: "hands aiter the FP4" in str(report["notes"])),
    (Case("MiniMax-M2.5-MXFP4", "0.5.14"), has_key(3072, 256, 256, 8)),
    (Case("Qwen3.5-397B-MXFP4", "0.5.14"), has_key(4096, 256, 512, 10)),
    (Case("Qwen3.5-397B-MXFP4", "0.5.14", ()), says("start-up", "extra_buffer needs CUDA")),
    (Case("Qwen3.5-397B-MXFP4", "1.0.1"), lambda report: not of_kind(report, "quant-prefix")),
    (Case("DeepSeek-V4-Pro", "0.5.14"), has_key(7168, 512, 384, 6, "ActivationType.Silu", FP4)),
    (Case("DeepSeek-R1", "0.5.19"), has_no_kernel),
    (Case("Kimi-K2.5", "0.5.14"), says("moe-untuned", "int4_w4a16")),
    (
        Case("Kimi-K3", "0.5.17", env=(("SGLANG_AITER_K3_OPT", "1"),)),
        has_key(3584, 384, 896, 16, "ActivationType.Situv2"),
    ),
    (Case("qwen3.5-mtp-experts", "0.5.19"), says("quant-prefix", "mtp.layers.0.mlp.experts", "stored quantised")),
    (Case("deepseek-v4-cuda-import", "0.5.12.post1"), says("cuda-only-import", "deep_gemm")),
    (Case("deepseek-v4-cuda-import", "0.5.12.post1"), says("cuda-only-kernel", "topk_v2.cuh")),
    (
        Case("mla-heads", "0.5.9", ("--attention-backend", "aiter"), aiter=OLD_AITER),
        says("start-up", "num_head_qo = 8"),
    ),
]


def _speed(folder):
    program, model = install_alone(folder / "alone"), checkpoints.write_glm(folder / "glm", layers=78)

    def audit(profile):
        words = ("audit", model, "--profile", profile, "--json")
        return json.loads(command(*words, codes=(0, 1, 3), program=program, PYTHONDONTWRITEBYTECODE=""))

    show("the first audit, which makes the environment", f"{timed(lambda: audit('throughput')):.0f} s")
    seconds, repeat = timed(lambda: audit("single-stream")), median_time(lambda: audit("single-stream"))
    (run,) = audit("single-stream")["dry_runs"]
    assert run["weights_loaded"] == ["draft", "target"]
    show("a profile of GLM-5.2, with its draft and its weights", f"{seconds:.1f} s", "under 30 s", seconds < 30)
    show("  peak memory", f"{run['peak_bytes'] / 1e9:.2f} GB", "under 2 GB", run["peak_bytes"] < 2e9)
    show("  a repeat", f"{repeat:.2f} s, 1/{seconds / repeat:.0f} of that", "under 1 s", repeat < 1)


def _outcome(report):
    if not report["dry_runs"]:
        return report["findings"][0]["message"]
    (run,) = report["dry_runs"]
    stops = [f["message"] for f in report["findings"] if f["kind"] in ("start-up", "memory", "launch-args")]
    partly = ", a layer in part" * any("the simulator does not support" in line for line in report["not_checked"])
    keys = " ".join("/".join(map(str, key)) for key in moe_keys(report)) or "Triton"
    return f"{keys}; {stops[0][:160] if stops else 'runs' if run['started'] else 'DID NOT START'}{partly}"


def run(folder):
    tool("micromamba")
    os.environ["DAYZERO_MIRROR"] = os.pathsep.join([os.environ.get("DAYZERO_MIRROR", ""), str(amd_data("mirror"))])
    _speed(folder)
    if "DAYZERO_TEST_MODELS" not in os.environ:
        pytest.skip("DAYZERO_TEST_MODELS names no folders of models")
    homes = [Path(home) for home in os.environ["DAYZERO_TEST_MODELS"].split(os.pathsep)]
    models = {file.parent.name: file.parent for home in homes for file in home.glob("*/config.json")}
    matrix = [
        Case(file.parent.name, release) for file in sorted(homes[0].glob("*/config.json")) for release in RELEASES
    ]
    cases = list(dict.fromkeys([*matrix, *(case for case, _ in KNOWN if case.model in models)]))

    def audit(case):
        text = recipe_text(case.release, f'commit = "{case.aiter}"', case.args, dict(case.env), gpu=case.gpu)
        write_files(folder, {(name := f"manifests/{cases.index(case)}.toml"): text})
        words = ("audit", models[case.model], "--workspace", folder, "-m", name, "--stock", "--json")
        return json.loads(command(*words, codes=(0, 1, 3)))

    with ThreadPoolExecutor(2) as pool:
        reports = dict(zip(cases, pool.map(audit, cases), strict=True))
    for case in matrix:
        outcome = _outcome(reports[case])
        show(f"{case.model}, {case.release}", outcome, "a start or a reason", "DID NOT START" not in outcome)
    peak = max(run["peak_bytes"] or 0 for case in matrix for run in reports[case]["dry_runs"])
    show("the most memory that one of them took", f"{peak / 1e9:.2f} GB", "under 2 GB", peak < 2e9)
    for kind in ("moe_lookups", "gemm_lookups"):
        lookups = [lookup for case in matrix if reports[case]["dry_runs"] for lookup in reports[case][kind]]
        rows = {str([lookup.get("kind"), lookup["key"]]): lookup["table"] for lookup in lookups}
        assumed = sum(lookup.get("assumed", False) for lookup in lookups)
        show(
            f"distinct keys of {kind} with a row", f"{sum(map(bool, rows.values()))} of {len(rows)}; {assumed} assumed"
        )
    wrong = [case for case, is_right in KNOWN if case not in reports or not is_right(reports[case])]
    show("known answers", f"{len(KNOWN) - len(wrong)} of {len(KNOWN)}", "all", not wrong)
    for case in wrong:
        show(f"  {case.model}, {case.release} {' '.join(case.args)}", "wrong" if case in reports else "no such model")
