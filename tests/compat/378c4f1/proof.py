"""Quark's lookup leaves the MTP layer's shared expert unquantised when the checkpoint excludes it."""

# reads: srt/
from builder.proofs import kit
from builder.proofs.glm_config import glm_config
from builder.proofs.model_probe import Prober

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
config = glm_config(exclude=[f"model.layers.78.mlp.shared_experts.{name}" for name in PROJECTIONS])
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

target = prober.build(config, disable_shared_experts_fusion=True)
ordinary = [layer for layer in target.layers.values() if ".mlp." in layer.prefix]
assert ordinary and all(layer.quantised for layer in ordinary), "an ordinary layer lost its quantisation"
print(f"{draft.architecture} leaves {shared[0].prefix} unquantised; routed experts and ordinary layers stay MXFP4")
