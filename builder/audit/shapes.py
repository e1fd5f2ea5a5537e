"""`moe-untuned`: the keys that aiter will look up for a model, and which of them have no tuned row."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from builder.audit.checkpoint import Checkpoint
from builder.audit.findings import Finding
from builder.proofs.model_probe import Model
from builder.recipe.manifest import MoeShape, Profile
from builder.tables.columns import KEY_COLUMNS, key_json
from builder.tables.lookup import Coverage

EXPERT_COUNT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")


class ShapeUnknown(Exception):
    pass


def _quant_kind(checkpoint: Checkpoint) -> str:
    config = checkpoint.quantization
    method = str(config.get("quant_method", "")).lower()
    if not config:
        return "none"
    if method == "fp8":
        return "fp8-block" if config.get("weight_block_size") else "fp8-tensor"
    groups = list((config.get("config_groups") or {}).values())
    weight = (
        (config.get("global_quant_config") or {}).get("weight") or (groups[0].get("weights") if groups else None) or {}
    )
    if method == "quark" and weight.get("dtype", "fp4") == "fp4":
        return "mxfp4"
    granularity = str(weight.get("qscheme") or weight.get("strategy")).removeprefix("per_")
    is_fp8 = str(weight.get("dtype")).startswith("fp8") or (weight.get("type"), weight.get("num_bits")) == ("float", 8)
    if is_fp8 and granularity in ("block", "channel", "tensor"):
        return f"fp8-{granularity}"
    raise ShapeUnknown(f"the data types that aiter gets for this {method} quantisation are not known")


def shape_of(checkpoint: Checkpoint, model: Model | None) -> MoeShape | None:
    """None for a dense model. The built model, where there is one, says whether the shared expert is fused."""
    experts = checkpoint.number(*EXPERT_COUNT_KEYS)
    layers = [layer for layer in model.layers.values() if layer.kind == "moe"] if model else []
    if not experts or experts < 2 or (model and not layers):
        return None
    sizes = (
        checkpoint.number("hidden_size"),
        checkpoint.number("moe_intermediate_size", "intermediate_size"),
        checkpoint.number("num_experts_per_tok", "moe_topk", "experts_per_token"),
    )
    if not (sizes[0] and sizes[1] and sizes[2]):
        raise ShapeUnknown("the config lacks the hidden size, the MoE intermediate size or the top-k")
    is_quantised = not layers or 2 * sum(layer.quantised for layer in layers) >= len(layers)
    fused = layers[-1].sizes.get("num_experts", experts) - experts if layers else 0
    activation = "Gelu" if "gelu" in str(checkpoint.language.get("hidden_act")) else "Silu"
    stored = checkpoint.language.get("dtype") or checkpoint.language.get("torch_dtype")
    quant = _quant_kind(checkpoint) if is_quantised else "none"
    return MoeShape(
        sizes[0],
        sizes[1],
        experts,
        sizes[2],
        quant,
        fused,
        activation,
        "float16" if stored == "float16" else "bfloat16",
    )


def fits(shape: MoeShape | None, profile: Profile) -> bool:
    return shape is None or not (shape.inter_dim % (profile.tp // profile.ep) or shape.experts % profile.ep)


def for_model(profiles: Sequence[Profile], checkpoint: Checkpoint) -> list[Profile]:
    """A model without an MTP layer cannot be its own draft."""
    return [profile if checkpoint.has_mtp else replace(profile, speculation=None) for profile in profiles]


def untuned_findings(
    checkpoint: Checkpoint, coverage: Sequence[Coverage], part: str, is_certain: bool
) -> Iterator[Finding]:
    for layout in coverage:
        if missing := [bucket for bucket in layout.buckets if bucket.table is None]:
            key = dict(zip(KEY_COLUMNS, missing[0].key, strict=True))
            yield Finding(
                "moe-untuned",
                checkpoint.file,
                max(map(checkpoint.line_of, EXPERT_COUNT_KEYS)),
                f"{layout.profile.name} ({layout.profile.layout}), {part}: no tuned row{'' if is_certain else ' in the tables at hand'} for "
                f"{key['model_dim']} x {key['inter_dim']}, {key['expert']} experts, top-{key['topk']}, at tokens {', '.join(map(str, layout.untuned))}",
                "aiter falls to its heuristic for batches of these sizes: slower, with no error",
                "run `dayzero moe tune` on the GPU, or pin a table that has these rows",
                {
                    "profile": layout.profile.name,
                    "part": part,
                    "tokens": layout.untuned,
                    "keys": [key_json(bucket.key) for bucket in missing],
                },
            )
