"""Quark's lookup leaves the MTP layer's experts unquantised when the checkpoint excludes them."""

# reads: srt/
from _glm import glm_config

from builder.proofs import kit
from builder.proofs.model_probe import Prober

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
SHARED = [f"model.layers.78.mlp.shared_experts.{name}" for name in PROJECTIONS]
ROUTED = [f"model.layers.78.mlp.experts.{index}.{name}" for index in range(256) for name in PROJECTIONS]
config = glm_config(exclude=SHARED)
prober = Prober(kit.package_dir(), kit.gpu())

# Fusion is off, so that the shared expert is a module of its own and the lookup is asked about it.
draft = prober.build(config, draft=True, disable_shared_experts_fusion=True)
shared = [layer for layer in draft.layers.values() if ".shared_experts." in layer.prefix]
routed = [layer for layer in draft.layers.values() if layer.kind == "moe"]
if not shared or not routed:
    kit.cannot_run(f"{draft.architecture} built no shared or no routed experts")

for layer in shared:
    assert not layer.quantised, f"{draft.architecture} builds the excluded {layer.prefix} as {layer.scheme}"
assert all(layer.quantised for layer in routed), "the MTP layer's routed experts lost their quantisation"

# AMD's checkpoint keeps the whole layer in bf16, and lists each expert.
whole = prober.build(glm_config(exclude=SHARED + ROUTED), draft=True)
experts = [layer for layer in whole.layers.values() if "experts" in layer.prefix]
assert experts and not any(layer.quantised for layer in experts), "an MTP layer that is all bf16 is built quantised"

target = prober.build(config, disable_shared_experts_fusion=True)
ordinary = [layer for layer in target.layers.values() if ".mlp." in layer.prefix]
assert ordinary and all(layer.quantised for layer in ordinary), "an ordinary layer lost its quantisation"
print(f"{draft.architecture} leaves {shared[0].prefix} unquantised, and a whole bf16 layer; the rest stays MXFP4")
