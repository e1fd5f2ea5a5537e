"""`moe-untuned`: the keys that aiter will look up for a model, and which of them have no tuned row."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from builder.dryrun.findings import Finding
from builder.proofs.model_probe import Model
from builder.recipe.manifest import Manifest, MoeShape
from builder.recipe.sources.checkpoint import Checkpoint
from builder.runners.server.profile import Profile
from builder.tables.columns import KEY_COLUMNS, key_json
from builder.tables.lookup import Coverage, lookup_key
from builder.tables.rules import JUNE_2026_RULES

EXPERT_COUNT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
PADDINGS = (128, 256)
_QUANT_KINDS = ("none", "mxfp4", "fp8-block", "fp8-channel", "fp8-tensor")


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
    named = str(checkpoint.language.get("hidden_act"))
    activation = next((name for name in ("Gelu", "Swiglu") if name.lower() in named), "Silu")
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


def shape_behind(
    coverage: Sequence[tuple[str, Coverage]], checkpoint: Checkpoint, manifest: Manifest
) -> MoeShape | None:
    """The [moe.shape] that gives exactly the recorded keys of each profile's first MoE layers, if one does."""
    layouts = list({layout.profile.name: layout for _, layout in reversed(coverage)}.values())
    if not layouts:
        return None
    profile = layouts[0].profile
    key = key_json(layouts[0].buckets[0].key)
    model_dim, inter_dim, experts, topk = (int(key[name]) for name in ("model_dim", "inter_dim", "expert", "topk"))
    activation, dtype = (str(key[name]).rpartition(".")[2] for name in ("act_type", "dtype"))
    recorded = inter_dim * profile.tp // profile.ep
    stored = checkpoint.number("moe_intermediate_size", "intermediate_size") or recorded
    widths = [*((stored, step) for step in (None, *PADDINGS)), (recorded, None)]
    for (width, step), quant, fused in product(widths, _QUANT_KINDS, (experts % 2, 1 - experts % 2)):
        sizes = (width, (experts - fused) * profile.ep, topk - fused)
        shape = MoeShape(model_dim, *sizes, quant, fused, activation, dtype, step)
        if all(fits(shape, layout.profile) for layout in layouts) and all(
            bucket.key
            == lookup_key(shape, layout.profile, manifest.gpu, manifest.compute_units, bucket.tokens, JUNE_2026_RULES)
            for layout in layouts
            for bucket in layout.buckets
        ):
            return shape
    return None


def fits(shape: MoeShape | None, profile: Profile) -> bool:
    return shape is None or not (shape.inter_dim % (profile.tp // profile.ep) or shape.experts % profile.ep)


def for_model(profiles: Sequence[Profile], checkpoint: Checkpoint) -> list[Profile]:
    """A model without an MTP layer cannot be its own draft."""
    return [
        profile
        if checkpoint.has_mtp or profile.value_of("--speculative-draft-model-path")
        else replace(profile, speculation=None)
        for profile in profiles
    ]


def untuned_findings(
    checkpoint: Checkpoint, coverage: Sequence[Coverage], part: str, has_every_row: bool, unchecked: list[str]
) -> Iterator[Finding]:
    for layout in coverage:
        if missing := [bucket for bucket in layout.buckets if bucket.table is None]:
            key = dict(zip(KEY_COLUMNS, missing[0].key, strict=True))
            about = f"{layout.profile.name} ({layout.profile.layout}), {part}"
            shape = f"{key['model_dim']} x {key['inter_dim']}, {key['expert']} experts, top-{key['topk']}"
            if not has_every_row:
                unchecked.append(f"{about}: whether {shape} is tuned: some of the tables are out of reach")
                continue
            yield Finding(
                "moe-untuned",
                checkpoint.file,
                max(map(checkpoint.line_of, EXPERT_COUNT_KEYS)),
                f"{about}: no tuned row for {shape}, at tokens {', '.join(map(str, layout.untuned))}",
                "aiter falls to its heuristic for batches of these sizes: slower, with no error, and some shapes crash it (aiter issues 915, 2059, 2191)",
                "try `dayzero tables find`, or run `dayzero tables tune` on the GPU",
                {
                    "profile": layout.profile.name,
                    "part": part,
                    "tokens": layout.untuned,
                    "keys": [key_json(bucket.key) for bucket in missing],
                },
                severity="slow",
            )
