"""Configurations that serve on AMD GPUs every day must get no false `error`.

The flags and variables are those of SemiAnalysisAI/InferenceX at 843c6254, benchmarks/single_node, at a concurrency of 32.
Left out: its switches that fake acceptance, its chat template, and its metrics. Each release is the one that its image
names. It does not say which aiter that image holds, so each is a commit from the weeks before the image was made.
"""

import json

from tests.benchmarks.audits import Case, audit_each, errors_in, homes, models_in
from tests.benchmarks.measuring import show
from tests.helpers.models import write_model

APRIL = "a6bb499375849eec45d68c5ccaebc8865fd422c0"
JUNE = "9127c94a18e4398e1eba91f6639e910f0994ad02"


def _case(model, release, aiter, flags, variables="", **options):
    env = tuple(tuple(pair.split("=")) for pair in variables.split())
    return Case(model, release, ("--trust-remote-code", *flags.split()), env, aiter=aiter, **options)


_V4 = (
    "--disable-radix-cache --attention-backend dsv4 --cuda-graph-max-bs 32 --max-running-requests 32 "
    "--mem-fraction-static 0.90 --swa-full-tokens-ratio 0.15 --page-size 256 --kv-cache-dtype fp8_e4m3 "
    "--context-length 9472 --disable-shared-experts-fusion --tool-call-parser deepseekv4 --reasoning-parser deepseek-v4"
)
_V4_VARIABLES = (
    "SGLANG_DEFAULT_THINKING=1 SGLANG_DSV4_REASONING_EFFORT=max SGLANG_USE_ROCM700A=0 "
    "SGLANG_HACK_FLASHMLA_BACKEND=unified_kv_triton AITER_BF16_FP8_MOE_BOUND=0"
)
_GLM = (
    "--dsa-prefill-backend tilelang --dsa-decode-backend tilelang --tool-call-parser glm47 --reasoning-parser glm45 "
    "--mem-fraction-static 0.85 --max-running-requests 64 --cuda-graph-max-bs 64"
)
CONFIGURATIONS = {
    "dsr1_fp8_mi355x_mtp": _case(
        *("DeepSeek-R1", "0.5.12", APRIL),
        "--attention-backend aiter --chunked-prefill-size 196608 --mem-fraction-static 0.8 --disable-radix-cache "
        "--num-continuous-decode-steps 8 --max-prefill-tokens 196608 --kv-cache-dtype fp8_e4m3 "
        "--cuda-graph-max-bs 32 --max-running-requests 32",
        "SGLANG_AITER_MLA_PERSIST=1 SGLANG_ENABLE_SPEC_V2=1 RCCL_MSCCL_ENABLE=0 ROCM_QUICK_REDUCE_QUANTIZATION=INT4",
        depth=3,
    ),
    "dsr1_fp8_mi300x": _case(
        *("DeepSeek-R1", "0.5.12", APRIL),
        "--mem-fraction-static 0.8 --cuda-graph-max-bs 128 --chunked-prefill-size 131072 --num-continuous-decode-steps 4 "
        "--max-prefill-tokens 131072 --kv-cache-dtype fp8_e4m3 --attention-backend aiter --disable-radix-cache",
        "SGLANG_AITER_MLA_PERSIST=1",
        depth=0,
        gpu="gfx942",
    ),
    "dsv4_fp4_mi355x_sglang_mtp": _case(
        "DeepSeek-V4-Pro", "0.5.14", JUNE, f"{_V4} --chunked-prefill-size 8192", _V4_VARIABLES, depth=3
    ),
    "dsv4_fp4_mi355x_sglang_mtp, with attention DP": _case(
        *("DeepSeek-V4-Pro", "0.5.14", JUNE),
        f"{_V4} --chunked-prefill-size 65536 --enable-dp-attention --enable-prefill-delayer",
        f"{_V4_VARIABLES} SGLANG_SHARED_EXPERT_TP1=1 SGLANG_DP_SHARED_EXPERT_LOCAL=1 SGLANG_DP_USE_GATHERV=1 "
        "SGLANG_DP_USE_REDUCE_SCATTER=1",
        depth=3,
        layout=(8, 8, 1),
    ),
    "qwen3.5_fp4_mi355x_mtp": _case(
        *("Qwen3.5-397B-MXFP4", "0.5.16", JUNE),
        "--attention-backend aiter --mem-fraction-static 0.8 --disable-radix-cache --enable-aiter-allreduce-fusion "
        "--max-running-requests 32 --page-size 16",
        "SGLANG_USE_AITER_UNIFIED_ATTN=1 AITER_FLYDSL_FORCE=1 SGLANG_MAMBA_SSM_DTYPE=bfloat16",
        depth=3,
        layout=(4, 1, 1),
    ),
    "qwen3.5_fp8_mi325x_mtp": _case(
        *("Qwen3.5-397B-FP8", "0.5.12", APRIL),
        "--attention-backend aiter --tokenizer-worker-num 6 --enable-aiter-allreduce-fusion --cuda-graph-max-bs 32 "
        "--disable-radix-cache --max-prefill-tokens 32768 --scheduler-recv-interval 30 --mem-fraction-static 0.75 "
        "--context-length 9236",
        depth=3,
        gpu="gfx942",
    ),
    "glm5.2_fp4_mi355x_sglang_mtp": _case(
        *("GLM-5.2-MXFP4", "0.5.16", JUNE),
        f"{_GLM} --kv-cache-dtype fp8_e4m3 --chunked-prefill-size 32768",
        "SGLANG_OPT_USE_TOPK_V2=false",
        layout=(4, 1, 4),
    ),
    "glm5.2_fp8_mi325x_mtp": _case(
        *("GLM-5.2-FP8", "0.5.16", JUNE),
        f"{_GLM} --dsa-topk-backend torch --kv-cache-dtype bfloat16 --context-length 1048576 "
        "--max-total-tokens 1048576 --chunked-prefill-size 131072",
        "SGLANG_DSA_FUSE_TOPK=false SGLANG_OPT_USE_TOPK_V2=false",
        depth=3,
        gpu="gfx942",
    ),
}


def _qwen_in_fp8(folder):
    """The bf16 model's config, with blocks of 128 for all but the layers that are too narrow for them."""
    if (home := models_in(*homes()).get("Qwen3.5-397B-A17B")) is None:
        return {}
    config = json.loads((home / "config.json").read_bytes())
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    quantization["modules_to_not_convert"] = ["lm_head", "visual", "in_proj_a", "in_proj_b", "in_proj_ba", "conv1d"]
    return {
        "Qwen3.5-397B-FP8": write_model(folder / "Qwen3.5-397B-FP8", {**config, "quantization_config": quantization})
    }


def run(folder):
    reports = audit_each(CONFIGURATIONS.values(), folder, "--compile", "--own-depth", models=_qwen_in_fp8(folder))
    for name, case in CONFIGURATIONS.items():
        if case not in reports:
            show(name, "no such model", "an audit", False)
            continue
        report = reports[case]
        # These releases do verify drafts greedily on ROCm, as patch 0003's proof shows.
        errors = [each["message"] for each in errors_in(report) if each["kind"] != "sampling-ignored"]
        result = f"{report['dry_runs'][0]['outcome']}, {len(report['compiled_kernels'])} kernels, {len(errors)} errors"
        show(name, result, "no error", not errors)
        for line in [*errors, *report["not_checked"]]:
            if not line.startswith("loading the weights"):
                print(f"    {line[:400]}")
