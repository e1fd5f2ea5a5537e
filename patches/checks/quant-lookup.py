"""The image's sglang leaves the MTP layer's experts unquantised when the checkpoint excludes them."""

# architectures: GlmMoeDsaForCausalLM

import json
from pathlib import Path

from _glm import glm_config

from builder.proofs.model_probe import Prober

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
SHARED = [f"model.layers.78.mlp.shared_experts.{name}" for name in PROJECTIONS]
ROUTED = [f"model.layers.78.mlp.experts.{index}.{name}" for index in range(256) for name in PROJECTIONS]


def check(request):
    prober = Prober(Path(request["sglang"]), request["gpu"])

    def quantised(exclude, **flags):
        draft = prober.build(glm_config(exclude), draft=True, **flags)
        return {name: layer.quantised for name, layer in draft.layers.items() if "experts" in name}

    mixed, whole = quantised(SHARED, disable_shared_experts_fusion=True), quantised(SHARED + ROUTED)
    is_right = len(mixed) > 1 and all(value != (".shared_experts." in name) for name, value in mixed.items())
    is_right = is_right and bool(whole) and not any(whole.values())
    evidence = f"with the MTP shared expert excluded, quantised: {json.dumps(mixed)}; with all: {json.dumps(whole)}"
    return "pass" if is_right else "fail", evidence
