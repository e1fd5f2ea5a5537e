"""Our patches and their proofs, on real sglang releases."""

import json
import sys

import pytest

from builder.patches.patched_tree import apply_series
from builder.patches.series import load_series
from builder.proofs.glm_config import glm_config
from builder.proofs.quark import MXFP4
from builder.recipe.manifest import SeriesChoice
from tests.helpers.cli import dayzero
from tests.helpers.releases import CONTEXT, WHEELS, release_key, sglang_tree, sglang_wheel
from tests.helpers.repos import Repo, read_files
from tests.helpers.tools import PROJECT, sh

pytestmark = pytest.mark.upstream

BUILD = """
import json, sys, pathlib
from builder.proofs.model_probe import NotUnderstood, Prober
try:
    model = Prober(pathlib.Path(sys.argv[1]), "gfx950").build(json.load(sys.stdin), draft=True)
    layers = {name: layer.scheme if layer.quantised else "plain" for name, layer in model.layers.items()}
    experts = model.layers["model.decoder.mlp.experts"].sizes["num_experts"]
    print(json.dumps({**layers, "experts": experts, "loader fuses": model.fused_shared_experts}))
except NotUnderstood as error:
    print(json.dumps({"error": str(error)}))
"""
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
SHARED = ["model.decoder.mlp.shared_experts.gate_up_proj", "model.decoder.mlp.shared_experts.down_proj"]


def shared_of(layer):
    return [f"model.layers.{layer}.mlp.shared_experts.{name}" for name in PROJECTIONS]


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    result, folder = (
        apply_series(sglang_tree(), load_series(SeriesChoice(PROJECT / "patches/sglang")).patches),
        tmp_path_factory.mktemp("patched"),
    )
    result.tree.copy_to(folder, result.changes)
    return folder / "python/sglang"


def draft(package, config):
    return json.loads(sh(sys.executable, "-c", BUILD, package, input=json.dumps(config)))


def plain(layers):
    return {name for name, scheme in layers.items() if scheme == "plain" and "weights_proj" not in name}


@pytest.mark.parametrize(
    ("layer", "exclude"),
    [
        (78, shared_of(78)),
        (45, shared_of(45)),
        (78, [r"re:model\.layers\.78\.mlp\.shared_experts\..*"]),
        (78, [r"re:.*layers\.7[89]\..*shared_experts"]),
        (78, [r"re:model\.decoder\.mlp\.shared_experts"]),
    ],
)
def test_every_form_of_exclude_reaches_the_shared_expert_which_is_then_not_fused(patched, layer, exclude):
    layers = draft(patched, glm_config(exclude, num_hidden_layers=layer))
    assert plain(layers) == set(SHARED)
    assert (layers["experts"], layers["loader fuses"]) == (256, 0)


def test_a_wholly_excluded_mtp_layer_stays_fused(patched):
    routed = [f"model.layers.78.mlp.experts.{index}.{name}" for index in range(256) for name in PROJECTIONS]
    attention = [f"model.layers.78.self_attn.{name}" for name in ("q_a_proj", "kv_a_proj_with_mqa")]
    layers = draft(patched, glm_config([*shared_of(78), *routed, *attention, "model.layers.78.eh_proj"]))
    assert plain(layers) == {
        "model.decoder.mlp.experts",
        "model.eh_proj",
        "model.decoder.self_attn.fused_qkv_a_proj_with_mqa",
    }
    assert (layers["experts"], layers["loader fuses"]) == (257, 1)
    assert "only some" in draft(patched, glm_config(routed[:3]))["error"]


def test_glms_own_layer_61_no_longer_lends_its_excludes(patched):
    config = glm_config(["model.layers.61.self_attn.o_proj", "model.layers.7.self_attn.kv_b_proj"])
    assert plain(draft(sglang_tree().package_folder, config)) == {"model.decoder.self_attn.o_proj"}
    assert plain(draft(patched, config)) == set()


def test_per_layer_schemes_follow_the_checkpoints_names(patched):
    config = glm_config()
    fp8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
    config["quantization_config"]["layer_quant_config"] = {
        "model.layers.78.self_attn*": {**MXFP4, "weight": fp8, "input_tensors": fp8}
    }
    layers = draft(patched, config)
    assert (layers["model.decoder.self_attn.o_proj"], layers["model.eh_proj"]) == ("QuarkW8A8Fp8", "QuarkW4A4MXFP4")


def test_deepseek_is_built_as_before(patched):
    config = glm_config(
        [*shared_of(61), "model.layers.61.eh_proj"], num_hidden_layers=61, architectures=["DeepseekV3ForCausalLM"]
    )
    assert draft(patched, config) == draft(sglang_tree().package_folder, config)


def test_the_proofs_fail_without_and_pass_with(real_releases):
    kernel, lookup, sampling = dayzero("prove", "--json").json["proofs"]
    assert [(proof["before"], proof["after"]) for proof in (kernel, lookup, sampling)] == [("fail", "pass")] * 3
    assert "'cuda_runtime.h' file not found" in kernel["before_evidence"]
    assert "shared_experts" in lookup["before_evidence"]
    assert "without its temperatures and top_ps" in sampling["before_evidence"]


def test_cuda_headers_in_the_environment_do_not_hide_the_fault(real_releases, tmp_path, monkeypatch):
    (tmp_path / "cuda_runtime.h").write_text("")
    monkeypatch.setenv("CPATH", str(tmp_path))
    (real_releases / "patches/proofs/_fresh").write_text(str(tmp_path))  # a helper's content is part of the cache key
    (real_releases / "patches/proofs/0002-alias-mtp-quant-prefix.py").unlink()
    assert dayzero("prove", "--json").json["proofs"][0]["before"] == "fail"


def test_the_matrix_agrees_with_upstreams_history(real_releases):
    before = read_files(real_releases)
    matrix = dayzero("patch", "status", "--sglang", "0.5.14,0.5.15", "--sglang", "0.5.17", "--json").json["matrix"]
    assert [list(states.values()) for states in matrix.values()] == [
        ["applies"] * 3,
        ["upstream", "rebased", "rebased"],
        ["upstream", "upstream", "rebased"],
    ]
    assert (
        "| sglang 0.5.17 | upstream | upstream | rebased |"
        in dayzero("patch", "status", "--sglang", "0.5.17", "--markdown").out
    )
    assert read_files(real_releases) == before


def test_a_rebase_to_0_5_15_retires_the_guard_and_keeps_the_others(real_releases):
    header = (real_releases / "patches/sglang/0002-alias-mtp-quant-prefix.patch").read_text().split("\n---\n")[0]
    report = dayzero("rebase", "--sglang", "0.5.15", "--offline", "--json").json
    assert [patch["proof"] for patch in report["patches"]] == [
        {"before": "pass", "after": "pass"},
        {"before": "fail", "after": "pass"},
        {"before": "fail", "after": "pass"},
    ]
    kept, _ = sorted((real_releases / "patches/sglang").glob("*.patch"))
    assert kept.read_text().startswith(header)
    manifest = (real_releases / "manifests/glm-5.2-mi355x.toml").read_text()
    assert 'image = "lmsysorg/sglang:v0.5.15-rocm720-mi35x"' in manifest and "49e384ce" not in manifest
    assert "# AMD withdrew these rows" in manifest
    lock = dayzero("lock", "--check", "--offline", "--json").json
    assert (lock["values"]["sglang.wheel"], lock["values"]["sglang.commit"]) == (WHEELS["0.5.15"].sha256, None)
    assert dayzero("build", "--partial", "--offline", "--json").json["sources"]["sglang"]["version"] == "0.5.15"


@pytest.mark.parametrize("release", ["0.5.23", "1.0.1"])
def test_the_sampling_patch_retires_where_upstream_has_its_own_fix(real_releases, release):
    sglang_wheel(release)
    CONTEXT.cache.remember("wheel", release_key(release), vars(WHEELS[release]))
    for other in real_releases.glob("patches/sglang/000[12]-*"):
        other.unlink()
    (patch,) = dayzero("rebase", "--sglang", release, "--offline", "--json").json["patches"]
    assert (patch["state"], patch["proof"]["before"]) == ("upstream", "pass")
    assert list(real_releases.glob("patches/sglang/*.patch")) == []


def test_a_patch_to_another_kernel_follows_the_move_of_0_5_17(real_releases, tmp_path):
    path = "python/sglang/jit_kernel/csrc/elementwise/concat_mla.cuh"
    original = sglang_tree().read(path).data
    lines = original.splitlines(keepends=True)
    lines.insert(len(lines) // 2, b"  // carried across the move\n")
    Repo(tmp_path / "author", {path: original}).patch(
        real_releases / "patches/sglang/0004-mine.patch", {path: b"".join(lines)}
    )
    report = dayzero("rebase", "--sglang", "0.5.17", "--offline", "--json").json
    assert [patch["state"] for patch in report["patches"]] == ["upstream", "upstream", "rebased", "rebased"]
    result = apply_series(sglang_tree("0.5.17"), load_series(SeriesChoice(real_releases / "patches/sglang")).patches)
    assert b"carried across" in result.changes["python/sglang/kernels/jit/csrc/elementwise/concat_mla.cuh"].data
