import json
import random

import pytest

from builder.audit.includes import IncludeScanner
from builder.proofs.quark import quark_config
from tests.helpers import models, releases
from tests.helpers.cli import dayzero
from tests.helpers.dry_runs import moe_keys, of_kind
from tests.helpers.images import SGLANG_AT, Built
from tests.helpers.models import write_model
from tests.helpers.tools import amd_data
from tests.helpers.verdicts import kernel_verdicts

pytestmark = pytest.mark.upstream


@pytest.fixture
def audit(real_releases, tmp_path):
    def run(config, *options, code=1):
        return dayzero(
            "audit", write_model(tmp_path / "model", config), *options, "--static", "--offline", "--json", code=code
        ).json

    return run


def shapes(report):
    return [key[1:] for key in moe_keys(report, "q_type")]


def test_stock_0_5_14_shows_the_three_glm_faults(audit, tmp_path):
    report = audit(models.GLM, "--stock")
    (kernel,), (prefix,) = of_kind(report, "cuda-only-kernel"), of_kind(report, "quant-prefix")
    assert (kernel["file"], kernel["line"], kernel["compiler"]) == (
        "sglang/jit_kernel/csrc/elementwise/fused_metadata_copy.cuh",
        38,
        "confirmed",
    )
    assert (
        "layers.78.mlp.shared_experts" in (tmp_path / "model/config.json").read_text().splitlines()[prefix["line"] - 1]
    )
    assert shapes(report) == [(256, 257, 9, "QuantType.per_1x32"), (512, 257, 9, "QuantType.per_1x32")]
    assert len(report["unreached_kernels"]) > 20
    assert any("aiter's own tables" in line for line in report["not_checked"]) and not of_kind(report, "moe-untuned")


@pytest.fixture
def amds_table(monkeypatch):
    """The pinned aiter's own tables are out of reach. They have no row for GLM's shapes."""
    monkeypatch.setenv("DAYZERO_MIRROR", str(amd_data("mirror")))
    monkeypatch.setattr("builder.tables.recipe_tables.RecipeTables.has_every_moe_row", True)


def test_with_our_recipe_only_untuned_buckets_remain(audit, amds_table):
    findings = audit(models.GLM)["findings"]
    assert audit(models.GLM, "--fail-on", "error", code=3)["findings"] == findings
    assert {(finding["kind"], finding["severity"]) for finding in findings} == {("moe-untuned", "slow")}
    assert [finding["tokens"] for finding in findings[1:]] == [[1, 2, 4, 8, 32, 128, 256, 512], [1, 2]]
    assert (findings[0]["part"], findings[0]["keys"][0]["expert"]) == ("draft layer", 256)  # the others are accepted


def test_the_recipe_accepts_the_gaps_of_amds_checkpoint_and_what_was_not_checked_is_no_pass(audit, amds_table):
    quantization = {**models.GLM["quantization_config"], "exclude": ["re:model.layers.78.*"]}
    report = audit({**models.GLM, "quantization_config": quantization}, code=3)
    assert [finding["accepted"].partition(":")[0][:20] for finding in report["findings"]] == [
        "small batches at TP8",
        "small batches at TP4",
        "the draft layer is b",
    ]
    assert report["verdict"] == "not-run" and report["not_checked"]


def test_a_dense_bf16_model_has_no_findings(audit):
    assert audit(models.LLAMA, code=0)["findings"] == []


@pytest.mark.parametrize(
    ("config", "tp8"),
    [
        (models.QWEN3_MOE, (192, 128, 8, "QuantType.per_1x32")),
        (models.DEEPSEEK_V3, (256, 257, 9, "QuantType.per_1x128")),
        (models.MIXTRAL, (1792, 8, 2, "QuantType.No")),
        (models.KIMI_K25, (256, 385, 9, "QuantType.per_1x32")),
    ],
    ids=["qwen3", "deepseek", "mixtral", "kimi-nested"],
)
def test_other_families_get_their_own_keys(audit, config, tp8):
    report = audit(config, code=None)
    assert shapes(report)[0] == tp8
    assert of_kind(report, "quant-prefix") == []


@pytest.mark.parametrize(
    ("exclude", "words"),
    [
        (["model.language_model.layers.3.self_attn.o_proj"], "does not match"),
        (["model.layers.3.self_attn.q_proj"], "qkv_proj"),
    ],
    ids=["wrapper-prefix", "part-of-a-fused-projection"],
)
def test_excludes_that_cannot_match(audit, exclude, words):
    (finding,) = audit({**models.LLAMA, "quantization_config": quark_config(exclude)})["findings"]
    assert (finding["kind"], finding["entries"]) == ("quant-prefix", exclude)
    assert words in finding["message"]


def test_a_tensor_stored_in_another_type_than_the_lookup_chooses(audit, tmp_path):
    types = {"model.layers.0.mlp.down_proj.weight": "BF16", "model.layers.1.mlp.down_proj.weight": "U8"}
    header = json.dumps({name: {"dtype": dtype} for name, dtype in types.items()}).encode()
    (write_model(tmp_path / "model", {}) / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    (finding,) = audit({**models.LLAMA, "quantization_config": quark_config(["lm_head"])})["findings"]
    assert finding["modules"] == ["model.layers.0.mlp.down_proj"]


def test_a_missing_architecture_names_the_first_release_that_has_it(audit, monkeypatch):
    monkeypatch.setattr(
        "builder.audit.architectures.list_releases", lambda *_: ["0.5.14", "0.5.15", "0.5.16", "0.5.17"]
    )
    releases.CONTEXT.cache.remember("wheel", releases.release_key("0.5.16"), vars(releases.WHEELS["0.5.16"]))
    releases.sglang_wheel("0.5.16")
    (finding,) = audit({**models.LLAMA, "architectures": ["GlmMoeDsaForCausalLMNextN"]})["findings"]
    assert (finding["kind"], finding["first_release"]) == ("unknown-architecture", "0.5.16")


@pytest.mark.parametrize(
    "change",
    [
        {"architectures": []},
        {"num_experts": "many"},
        {"quantization_config": {"exclude": "x"}},
        {"quantization_config": 3},
    ],
)
def test_a_bad_config_is_exit_2(audit, change):
    assert "config.json" in audit({**models.QWEN3_MOE, **change}, code=2)["error"]["message"]


def test_conditions_and_includes_are_followed():
    files = {
        "csrc/k.cuh": '#include "own.h"\n#if defined(USE_ROCM) && LEVEL > 1\n#include <cuda.h>\n#elif 1\n#include <cub/a.cuh>\n#endif\n',
        "csrc/own.h": "/* #include <mma.h>\n*/\n#define LEVEL 2\n#ifndef USE_ROCM\n#if 1\n#include <nccl.h>\n#endif\n#endif\n#include <sgl/x.h>\n",
        "include/sgl/x.h": "#if __CUDA_ARCH__ >= 900 || !defined(__HIPCC__)\n#else\n# include <cuda_fp8.h>\n#endif\n",
    }
    found, _ = IncludeScanner(lambda name: files[name].encode() if name in files else None, "gfx950").scan("csrc/k.cuh")
    assert [(include.header, include.file, include.line) for include in found] == [
        ("cuda_fp8.h", "include/sgl/x.h", 3),
        ("cuda.h", "csrc/k.cuh", 3),
    ]


@pytest.mark.parametrize("release", ["0.5.14", "0.5.17"])
def test_kernel_verdicts_agree_with_the_compiler_on_a_sample(real_releases, release):
    """The benchmark compares every kernel."""
    verdicts = kernel_verdicts(release, lambda kernels: random.Random(0).sample(kernels, 16))
    assert set(verdicts.values()) == {(True, True), (False, False)}


def test_the_compiler_reads_on_past_torchs_headers_to_cudas(real_releases):
    kernel = "csrc/attention/kda_prefill.cu"
    assert kernel_verdicts("0.5.17", lambda kernels: [kernel]) == {kernel: (True, True)}


def test_new_drafts_a_guard_and_its_proof_where_the_series_has_none(real_releases, tmp_path):
    (real_releases / "patches/sglang/0001-guard-cuda-include.patch").unlink()
    report = dayzero("new", write_model(tmp_path / "next", models.GLM), "--static", "--offline", "--json").json
    assert report["patches"] == [
        "0002-alias-mtp-quant-prefix.patch",
        "0003-sample-under-speculation.patch",
        "0004-guard-elementwise-fused-metadata-copy-cuh.patch",
    ]
    proofs = dayzero("prove", "next-mi355x", "--json").json["proofs"]
    assert [(proof["before"], proof["after"]) for proof in proofs] == [("fail", "pass")] * 3
    built = Built(dayzero("build", "next-mi355x", "--partial", "--offline", "--json").json["layout"])
    assert b"hip/hip_runtime.h" in built.read(f"{SGLANG_AT}/jit_kernel/csrc/elementwise/fused_metadata_copy.cuh")
    assert "already" in dayzero("new", tmp_path / "next", "--offline", code=2).err
