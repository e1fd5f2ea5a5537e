"""The image's sglang leaves the MTP layer's shared expert unquantised when the checkpoint excludes it."""

# architectures: GlmMoeDsaForCausalLM

import json
from pathlib import Path

from _glm import glm_config

from builder.proofs.model_probe import Prober


def check(request):
    config = glm_config([f"model.layers.78.mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")])
    draft = Prober(Path(request["sglang"]), request["gpu"]).build(
        config, draft=True, disable_shared_experts_fusion=True
    )
    got = {name: layer.quantised for name, layer in draft.layers.items() if "experts" in name}
    is_right = len(got) > 1 and all(quantised != (".shared_experts." in name) for name, quantised in got.items())
    return "pass" if is_right else "fail", f"with the MTP shared expert excluded, quantised: {json.dumps(got)}"
