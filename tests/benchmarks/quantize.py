"""How `quantize` grows with the count of shards, and what MXFP4 costs a real model."""

import json
import os

from builder.measure.prompts import read_text
from builder.quantize.environment import quark_environment
from builder.recipe.quantize_section import QUARK_VERSION
from builder.recipe.sources.hub import snapshot_of
from tests.benchmarks.measuring import command, show, time_and_peak_megabytes
from tests.helpers import dry_runs
from tests.helpers.tools import sh, tool
from tests.helpers.weights import write_weights

MODEL = "HuggingFaceTB/SmolLM2-135M"
TENSORS_A_SHARD, SHAPE = 8, [2048, 4096]
# Quark's own loader, which also quantises the activations as the GPU will.
PERPLEXITY = """
import sys, torch
from quark.torch import import_model_from_safetensors
from transformers import AutoModelForCausalLM, AutoTokenizer

source, *quantised = sys.argv[2:]
model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
if quantised:
    model = import_model_from_safetensors(model, quantised[0])
ids = AutoTokenizer.from_pretrained(source)(open(sys.argv[1]).read(), return_tensors="pt").input_ids[0]
with torch.no_grad():
    losses = [model(window[None], labels=window[None]).loss for window in ids[: 16 * 512].view(16, 512)]
print(torch.stack(losses).mean().exp().item())
"""


def scaling(folder):
    def measure(shards):
        shapes = {f"layers.{n}.up.weight": ("BF16", SHAPE) for n in range(TENSORS_A_SHARD * shards)}
        source = write_weights(folder / f"in-{shards}", {"architectures": ["A"], "model_type": "llama"}, shapes, shards)
        return time_and_peak_megabytes("quantize", source, "--no-check", "--out", folder / f"out-{shards}")

    measure(1)  # Quark's templates are read once
    (few, least), (many, most) = map(measure, (4, 40))
    start = few - 4 * (many - few) / 36
    show("4 and 40 shards of 134 MB", f"{few:.0f} s and {many:.0f} s, of which {start:.0f} s to start")
    show(
        "their ratio",
        f"{many / few:.1f}x",
        "10x",
        many < 11 * few,
    )
    show("peak memory", f"{least:.0f} MB and {most:.0f} MB", "the same", most < 1.15 * least)


def perplexity(folder, python):
    (text := folder / "text").write_text(read_text(None, 0))
    for scheme in ("fp8", "mxfp6", "mxfp4"):
        made = json.loads(command("quantize", MODEL, "--no-check", "--scheme", scheme, "-o", folder / scheme, "--json"))
        source = snapshot_of(MODEL, made["source"]["revision"])
        if scheme == "fp8":
            show("SmolLM2-135M's perplexity in bf16", f"{float(sh(python, '-c', PERPLEXITY, text, source)):.2f}")
        after = float(sh(python, "-c", PERPLEXITY, text, source, folder / scheme))
        show(f"in {scheme}", f"{after:.2f}; the worst tensor's error is {made['errors'][0]['error']:.1%}")


def run(folder):
    tool("micromamba")
    os.environ.update(DAYZERO_CACHE=str(dry_runs.CONTEXT.cache.root), HF_HUB_CACHE=str(folder / "hub"))
    python = quark_environment(QUARK_VERSION, dry_runs.CONTEXT) / "bin/python"
    perplexity(folder, python)
    scaling(folder)
