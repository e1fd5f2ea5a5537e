"""The dry run's time and memory, the answers that public reports give, and every model at hand on three releases."""

import json
import os
import sys

from tests.benchmarks.audits import (
    NEWEST_AITER,
    PINNED_AITER,
    Case,
    audit_each,
    errors_in,
    homes,
    models_in,
)
from tests.benchmarks.measuring import command, install_alone, median_time, show, timed
from tests.helpers import checkpoints
from tests.helpers.dry_runs import moe_keys, of_kind
from tests.helpers.models import write_model
from tests.helpers.tools import amd_data, sh, tool

# The newest aiter at hand is four months older than sglang 1.0.1.
AITER_FOR = {"0.5.14": PINNED_AITER, "0.5.19": NEWEST_AITER, "1.0.1": NEWEST_AITER}
OLD_AITER = "6a0e7b26ccf33164785531212cc2ec2cde0b9243"  # v0.1.10.post3, of the time of sglang 0.5.9
MAY_AITER = "995007d18a77968aac9260c6f4d9ba693f91710a"


def _case(model, release, *rest, **options):
    return Case(model, release, *rest, **{"aiter": AITER_FOR.get(release, NEWEST_AITER), **options})


def says(kind, *words):
    return lambda report: any(all(word in found["message"] for word in words) for found in of_kind(report, kind))


def has_key(*key):
    columns = ("act_type", "q_dtype_w")[: len(key) - 4]
    return lambda report: key in moe_keys(report, *columns)


def has_no_kernel(report):
    return report["dry_runs"][0]["passes"] and not of_kind(report, "cuda-only-kernel")


def starts(report):
    return report["dry_runs"][0]["outcome"] == "starts"


FP8_CACHE = ("--attention-backend", "aiter", "--kv-cache-dtype", "fp8_e4m3")
FP4 = "torch.float4_e2m1fn_x2"
KNOWN = [
    (_case("GLM-5.2-MXFP4", "0.5.14"), says("cuda-only-kernel", "fused_metadata_copy.cuh")),
    (_case("GLM-5.2-MXFP4", "0.5.14"), says("quant-prefix", "model.layers.78")),
    (_case("GLM-5.2-MXFP4", "0.5.15"), says("cuda-only-kernel", "topk_v2.cuh")),
    (_case("GLM-5.2-MXFP4", "1.0.1"), has_no_kernel),
    (_case("GLM-5.2-MXFP4", "1.0.1", ("--enable-dp-attention",)), says("launch-args", "--attn-dp-size")),
    (_case("GLM-5.2-MXFP4", "1.0.1", ("--attn-dp-size", "8")), has_key(6144, 256, 257, 9)),
    (_case("GLM-5.2-MXFP4", "0.5.14", gpu="gfx942"), says("start-up", "gfx942 has no FP4")),
    (_case("MiniMax-M2.5-MXFP4", "0.5.14"), has_key(3072, 256, 256, 8)),
    (_case("Qwen3.5-397B-MXFP4", "0.5.14"), has_key(4096, 256, 512, 10)),
    (_case("Qwen3.5-397B-MXFP4", "0.5.14", ()), says("start-up", "extra_buffer needs CUDA")),
    (_case("Qwen3.5-397B-MXFP4", "1.0.1"), lambda report: not of_kind(report, "quant-prefix")),
    (_case("DeepSeek-V4-Pro", "0.5.14"), has_key(7168, 512, 384, 6, "ActivationType.Silu", FP4)),
    (_case("DeepSeek-R1", "0.5.19"), has_no_kernel),
    (_case("Kimi-K2.5", "0.5.14"), says("moe-untuned", "int4_w4a16")),
    (
        _case("Kimi-K3", "0.5.17", env=(("SGLANG_AITER_K3_OPT", "1"),)),
        has_key(3584, 384, 896, 16, "ActivationType.Situv2"),
    ),
    (_case("qwen3.5-mtp-experts", "0.5.19"), says("quant-prefix", "mtp.layers.0.mlp.experts", "stored quantised")),
    (_case("deepseek-v4-cuda-import", "0.5.12.post1"), says("cuda-only-import", "deep_gemm")),
    (_case("deepseek-v4-cuda-import", "0.5.12.post1"), says("cuda-only-kernel", "topk_v2.cuh")),
    (
        _case("mla-heads", "0.5.9", ("--attention-backend", "aiter"), aiter=OLD_AITER),
        says("start-up", "num_head_qo = 8"),
    ),
    (_case("aiter-missing-name", "0.5.14", (), aiter=MAY_AITER, depth=0), says("start-up", "'shuffle_scale'")),
    (_case("GLM-5.2-MXFP4", "1.0.1", aiter=PINNED_AITER), says("start-up", "'moe_shuffle_scale'")),
    (_case("deep-draft-mla", "0.5.14", FP8_CACHE, gpu="gfx942", depth=4), says("start-up", "qseqlen:5")),
    (_case("deep-draft-mla", "0.5.14", FP8_CACHE, gpu="gfx942", depth=3), starts),
    (_case("fused-decode-mla", "0.5.14", depth=0), says("start-up", "cannot unpack")),
    (_case("no-moe_layer_freq", "0.5.14"), says("start-up", "no attribute 'moe_layer_freq'")),
    (_case("mxfp4-on-gfx942", "0.5.14", (), gpu="gfx942", depth=0), lambda report: not of_kind(report, "moe-untuned")),
    (
        _case("text-only-shared-expert", "0.5.19", (), depth=0, layout=(4, 1, 1)),
        says("skipped-weights", "shared_expert"),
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
    assert run["weights_loaded"] == ["draft", "target"] and run["depths"] == dict.fromkeys("5430", "starts")
    show("a profile of GLM-5.2, with its weights, at four depths", f"{seconds:.1f} s", "under 60 s", seconds < 60)
    show("  peak memory", f"{run['peak_bytes'] / 1e9:.2f} GB", "under 2 GB", run["peak_bytes"] < 2e9)
    show("  a repeat", f"{repeat:.2f} s, 1/{seconds / repeat:.0f} of that", "under 1 s", repeat < 1)


def _outcome(report):
    if not report["dry_runs"]:
        return report["findings"][0]["message"]
    (run,) = report["dry_runs"]
    keys = " ".join("/".join(map(str, key)) for key in moe_keys(report)) or "Triton"
    causes = [finding["message"].partition(": ")[2][:150] for finding in errors_in(report) if finding["stops"]]
    causes += [finding["kind"] for finding in of_kind(report, "quant-prefix")][:1]
    gaps = [line[:150] for line in report["not_checked"] if line.startswith("tp8")]
    return "; ".join([keys, run["outcome"], *causes, *gaps])


def _derived_models(folder):
    """Two that the reports call for, made from those at hand."""
    models = models_in(*homes())
    derived = {}
    if home := models.get("GLM-5.2"):
        config = json.loads((home / "config.json").read_bytes())
        del config["moe_layer_freq"]
        derived["no-moe_layer_freq"] = write_model(folder / "no-moe_layer_freq", config)
    if home := models.get("text-only-shared-expert"):
        derived[home.name] = write_model(folder / home.name, json.loads((home / "config.json").read_bytes()))
        sh(sys.executable, home / "make_weights.py", cwd=derived[home.name])
    return derived


def run(folder):
    tool("micromamba")
    os.environ["DAYZERO_MIRROR"] = os.pathsep.join([os.environ.get("DAYZERO_MIRROR", ""), str(amd_data("mirror"))])
    _speed(folder)
    matrix = [_case(model, release) for model in models_in(homes()[0]) for release in AITER_FOR]
    reports = audit_each(matrix, folder, "--own-depth")
    for case in matrix:
        outcome = _outcome(reports[case])
        show(
            f"{case.model}, {case.release}",
            outcome,
            "a start or a cause",
            not outcome.endswith("in part") and "simulator" not in outcome,
        )
    peak = max(run["peak_bytes"] or 0 for case in matrix for run in reports[case]["dry_runs"])
    show("the most memory that one of them took", f"{peak / 1e9:.2f} GB", "under 2 GB", peak < 2e9)
    for kind in ("moe_lookups", "gemm_lookups"):
        lookups = [lookup for case in matrix if reports[case]["dry_runs"] for lookup in reports[case][kind]]
        rows = {str([lookup.get("kind"), lookup["key"]]): lookup["table"] for lookup in lookups}
        assumed = sum(lookup.get("assumed", False) for lookup in lookups)
        show(
            f"distinct keys of {kind} with a row", f"{sum(map(bool, rows.values()))} of {len(rows)}; {assumed} assumed"
        )
    reports = audit_each([case for case, _ in KNOWN], folder, "--own-depth", models=_derived_models(folder))
    wrong = [case for case, is_right in KNOWN if case not in reports or not is_right(reports[case])]
    show("known answers", f"{len(KNOWN) - len(wrong)} of {len(KNOWN)}", "all", not wrong)
    for case in wrong:
        show(f"  {case.model}, {case.release} {' '.join(case.args)}", "wrong" if case in reports else "no such model")
