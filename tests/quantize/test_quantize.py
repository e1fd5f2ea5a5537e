"""Real Quark, and real sglang for the dry runs."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from builder.quantize.environment import quark_environment
from builder.recipe.quantize_section import QUARK_VERSION
from builder.recipe.sources import hub
from builder.support.errors import Unavailable
from builder.support.files import sha256
from tests.helpers import checkpoints, dry_runs, models, weights
from tests.helpers.cli import COMMAND, dayzero
from tests.helpers.repos import read_files, write_files
from tests.helpers.tools import eventually, lacking, sh, tool
from tests.helpers.weights import assert_errors_are_true, read_weights, write_weights

pytestmark = pytest.mark.upstream
LLAMA = {**models.LLAMA, "num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512, "vocab_size": 256}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}
PLAIN_QUARK = """
import sys
from quark.torch import LLMTemplate, ModelQuantizer
config = LLMTemplate.get("glm_moe_dsa").get_config(scheme="mxfp4")
ModelQuantizer(config).direct_quantize_checkpoint(*sys.argv[1:], device="cpu")
"""


@pytest.fixture(autouse=True)
def quark(shipped, tmp_path, monkeypatch):
    tool("micromamba")  # or torch would come with CUDA
    tool("c++")
    for name, value in dry_runs.settings_for(tmp_path / "wheels", "0.5.14").items():
        monkeypatch.setenv(name, value)
    return quark_environment(QUARK_VERSION, dry_runs.CONTEXT) / "bin/python"


@pytest.fixture
def llama(tmp_path):
    return write_weights(tmp_path / "llama", LLAMA, checkpoints.llama_tensors(LLAMA), shards=2)


def quantize(*arguments, code=0):
    return dayzero("quantize", *arguments, "--json", code=code).json


def plan(model, *options, code=0):
    return quantize(model, "--out", "planned", "--no-check", "--dry-run", *options, code=code)


def results(report):
    return [check["result"] for check in report["checks"]]


@pytest.mark.long
def test_stock_sglang_fails_on_quarks_plain_output_and_loads_ours_and_the_repaired_one(quark, tmp_path):
    source = write_weights(tmp_path / "bf16/glm", *weights.tiny_glm(), shards=3)
    before, plain, ours = read_files(source), tmp_path / "plain/glm", tmp_path / "ours/glm"
    sh(quark, "-c", PLAIN_QUARK, source, plain)
    made = quantize(source, "--out", ours)
    assert results(made) == ["pass", "pass"] and made["checks"][0]["sglang"] == "stock sglang 0.5.14"
    assert "model.decoder.self_attn.o_proj" in made["aliases"] and read_files(source) == before
    assert_errors_are_true(made["errors"], read_weights(source), ours)
    assert made["files"] == {name: sha256(data) for name, data in read_files(ours).items() if "dayzero" not in name}
    assert all(file.read_bytes() == (ours / file.name).read_bytes() for file in plain.glob("*.safetensors"))

    audit = dayzero("audit", plain, "--stock", "--profile", "single-stream", "--offline", "--json", code=1).json
    assert any("loading the draft model's weights" in each["message"] for each in dry_runs.of_kind(audit, "start-up"))

    old = read_files(plain)
    repaired = quantize("--repair", plain)
    assert repaired["added"] == made["aliases"] and results(repaired) == ["pass", "pass"]
    assert read_files(plain) == old | {
        "config.json.orig": old["config.json"],
        "config.json": (plain / "config.json").read_bytes(),
    }
    assert quantize("--repair", plain)["added"] == []


@pytest.mark.long
def test_smollm2_from_the_hub_at_the_locked_revision(shipped, context):
    try:
        hub.listing("HuggingFaceTB/SmolLM2-135M", context)
    except Unavailable as error:
        lacking(error.message)
    recipe = 'extends = "glm-5.2-mi355x"\n[quantize]\nsource = "HuggingFaceTB/SmolLM2-135M"\nexclude = ["*.0.mlp.*"]\n'
    write_files(shipped, {"manifests/smol.toml": recipe})
    made = quantize("-m", "smol", "--out", "smol", "--no-check")
    locked = json.loads((shipped / "manifests/smol.lock.json").read_text())["quantize"]
    assert (locked["revision"], locked["quark"]) == (made["source"]["revision"], made["quark"])
    snapshot = next(Path().resolve().parent.glob(f"**/snapshots/{locked['revision']}"))
    assert_errors_are_true(made["errors"], read_weights(snapshot), Path("smol"))
    assert len(made["errors"]) == 30 * 7 - 3 and "tokenizer.json" in made["files"] and results(made) == ["not-run"]
    assert "lm_head" in made["exclude"]
    assert quantize("-m", "smol", "--out", "smol", "--no-check", "--offline")["written"] == 0


@pytest.mark.long
def test_fp8_with_fused_experts_killed_and_resumed_gives_the_same_bytes(tmp_path):
    """Each scale is in the shard after its weight's."""
    shapes = {"lm_head.weight": ("F8_E4M3", [200, 256]), "lm_head.weight_scale_inv": ("F32", [2, 2])}
    for layer in range(4):
        name = f"model.layers.{layer}.mlp.experts.gate_up_proj"
        shapes |= {name: ("F8_E4M3", [24, 320, 256]), f"{name}_scale_inv": ("F32", [24, 3, 2])}
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = {"architectures": ["Any"], "model_type": "qwen3_5_moe", "quantization_config": quantization}
    source = write_weights(tmp_path / "fp8", config, {"model.norm.weight": ("BF16", [256]), **shapes}, shards=5)
    command = ["quantize", str(source), "--no-check", "--out"]
    with subprocess.Popen([*COMMAND, *command, "cut"], stderr=subprocess.DEVNULL) as run:
        eventually(lambda: len(list(Path("cut.partial").glob("*receipts/*"))) >= 2, 200)
        run.send_signal(signal.SIGKILL)
    assert not Path("cut").exists()
    assert 0 < dayzero(*command, "cut", "--json").json["written"] < 4
    whole = dayzero(*command, "whole", "--workers", "2", "--json").json
    assert read_files(Path("cut")) == read_files(Path("whole")) and not list(Path().glob("*.partial"))

    written = json.loads(Path("whole/config.json").read_text())["quantization_config"]
    assert list(written) == sorted(written)  # whether Quark's answer came from the cache or not

    stored, originals = read_weights(source), {}
    for name in (name for name in shapes if f"{name}_scale_inv" in shapes):
        blocks = np.kron(stored[f"{name}_scale_inv"], np.ones((128, 128)))
        originals[name] = stored[name] * blocks[..., : stored[name].shape[-2], :]
        for expert, both in enumerate(originals[name] if "experts" in name else ()):
            stem = name.replace("gate_up_proj", str(expert))
            originals[f"{stem}.gate_proj.weight"], originals[f"{stem}.up_proj.weight"] = np.split(both, 2)
    made = assert_errors_are_true(whole["errors"], originals, Path("whole"))
    assert len(whole["errors"]) == 4 * 24 * 2 and not any("scale_inv" in name for name in made)
    assert np.allclose(made["lm_head.weight"], originals["lm_head.weight"], rtol=2**-8, atol=0)


def test_an_exclude_takes_in_all_that_sglang_holds_in_one_format(tmp_path):
    source = write_weights(tmp_path / "glm", *weights.tiny_glm())
    found = plan(source, "--exclude", "model.layers.1.mlp.experts.3.up_proj.weight", "--include", "*.o_proj")
    assert sum(".1.mlp.experts." in name for name in found["exclude"]) == 16 * 3
    assert "and 46 more stay unquantised" in found["notes"][0] and not any("o_proj" in n for n in found["exclude"])
    assert "matches '*.o_prog'" in plan(source, "--exclude", "*.o_prog", code=2)["error"]["message"]
    assert "left to quantise" in plan(source, "--exclude", "*", code=2)["error"]["message"]
    assert not list(Path().glob("planned*"))


def test_what_quark_would_write_wrongly_or_pass_over_is_named(tmp_path):
    shapes = {
        "a.weight": [32, 64],
        "odd.weight": [32, 48],
        "conv.weight": [8, 1, 32],
        "mlp.experts.down_proj": [2, 32, 32],
    }
    config = {"architectures": ["New"], "model_type": "unheard_of"}
    found = plan(write_weights(tmp_path / "new", config, {name: ("BF16", shape) for name, shape in shapes.items()}))
    assert (found["tensors"], found["exclude"]) == (1, ["conv", "odd"])
    assert [words in " ".join(found["notes"]) for words in ("no template", "cannot hold", "fused experts")] == [
        True
    ] * 3


def test_what_cannot_work_is_refused_before_any_weight_is_read(llama, tmp_path, monkeypatch):
    def refusal(*arguments, code=2):
        return quantize(*arguments, "--no-check", code=code)["error"]["message"]

    write_files(".", {"mine/notes.txt": "keep", "other.partial/notes.txt": "keep"})
    assert "lie in each other" in refusal(llama, "--out", llama / "mxfp4")
    assert all("did not make it" in refusal(llama, "--out", name) for name in ("mine", "other"))
    assert "cannot use ssh" in refusal(llama, "--out", "x", "--runner", "ssh://127.0.0.1")
    assert "torch for the CPU" in refusal(llama, "--out", "x", "--device", "cuda")
    assert "that Quark wrote" in quantize("--repair", llama, code=2)["error"]["message"]
    packed = write_weights(tmp_path / "packed", LLAMA, {"a.weight": ("F8_E4M3", [32, 32])})
    assert "no scale" in refusal(packed, "--out", "x")
    with monkeypatch.context() as small:
        small.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 1000}))
        assert "1.0 kB free" in refusal(llama, "--out", "x", code=3)
    (shard := llama / "m-001.safetensors").write_bytes(shard.read_bytes()[:-1])
    assert "its header says" in refusal(llama, "--out", "x")
    shard.unlink()
    assert "lacks 1 shards" in refusal(llama, "--out", "x")
    assert not list(Path().glob("x*")) and Path("other.partial/notes.txt").exists()


@pytest.mark.long
def test_fp8_loads_and_mxfp6_is_refused_by_sglang_but_can_be_written(llama):
    made = quantize(llama, "--out", "fp8", "--scheme", "FP8")
    assert results(made) == ["pass", "pass"] and made["errors"][0]["error"] < 0.03
    assert_errors_are_true(made["errors"], read_weights(llama), Path("fp8"))
    assert "another scheme" in quantize(llama, "--out", "fp8", "--no-check", code=2)["error"]["message"]
    assert "No quark compatible scheme" in dayzero("quantize", llama, "-o", "fp6", "--scheme", "mxfp6", code=1).err
    made = quantize(llama, "--out", "fp6", "--scheme", "mxfp6", "--no-check")
    assert_errors_are_true(made["errors"], read_weights(llama), Path("fp6"))


@pytest.mark.long
def test_with_no_template_the_dry_run_finds_what_must_stay_unquantised(tmp_path):
    source = write_weights(tmp_path / "glm", *weights.tiny_glm())
    found = quantize(source, "--out", "x", "--dry-run", "--template", "llama")
    assert results(found) == ["pass", "pass"]
    assert {"model.layers.1.mlp.gate", "model.layers.2.self_attn.indexer.weights_proj"} <= set(found["exclude"])


@pytest.mark.long
def test_a_checkpoint_like_amds_with_its_whole_mtp_layer_in_bf16_is_repaired(tmp_path):
    repaired = quantize("--repair", checkpoints.write_glm(tmp_path / "glm", layers=78))
    assert results(repaired) == ["pass", "pass"]
    assert {"model.decoder.mlp.experts", "model.eh_proj"} <= set(repaired["added"])
