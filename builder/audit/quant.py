"""`quant-prefix`: layers whose format in the checkpoint is not the one that sglang's lookup chooses."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from builder.dryrun.findings import Finding
from builder.proofs.model_probe import Layer, Model
from builder.recipe.sources.checkpoint import Checkpoint
from builder.support.errors import BadInput

_EXCLUDE_KEYS = ("exclude", "ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
USUAL_FUSIONS = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj_with_mqa": ["q_a_proj", "kv_a_proj_with_mqa"],
}
_EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
_WRAPPERS = ("model.language_model.", "language_model.model.", "model.llm.", "model.")
_PLAIN_TYPES = ("BF16", "F16", "F32")
_QUANT_TENSORS = ("weight_scale", "weight_scale_inv", "weight_packed", "qweight")
_REMEDY = "alias the name in sglang's lookup, as patch 0002 does, or add the run-time name to the checkpoint's list"


def _format_word(is_quantised: bool) -> str:
    return "quantised" if is_quantised else "unquantised"


def excludes_of(checkpoint: Checkpoint) -> list[str]:
    lists = [checkpoint.quantization.get(key) or [] for key in _EXCLUDE_KEYS]
    if not all(isinstance(entries, list) and all(isinstance(entry, str) for entry in entries) for entries in lists):
        raise BadInput(
            f"{checkpoint.file}: the exclude list is not a list of names", hint="correct quantization_config"
        )
    return [entry for entries in lists for entry in entries]


def stored_names(layer: Layer, model: Model, mtp_layer: int | None) -> list[str]:
    """The names that the layer's weights may have in a checkpoint."""
    parent, _, last = layer.prefix.rpartition(".")
    if layer.kind == "moe":
        names = [layer.prefix, *(f"{layer.prefix}.0.{part}" for part in _EXPERT_PARTS)]
        if model.fused_shared_experts:
            names += [f"{parent}.shared_experts.{part}" for part in _EXPERT_PARTS[:3]]
    else:
        names = [
            layer.prefix,
            *(f"{parent}.{part}" for part in {**USUAL_FUSIONS, **model.fused_projections}.get(last, ())),
        ]
    inner = [re.sub(rf"^({'|'.join(map(re.escape, _WRAPPERS))})", "", name) for name in names]
    if mtp_layer is None:
        return [*names, *(wrapper + name for wrapper in _WRAPPERS for name in inner)]
    inner = [re.sub(r"^(mtp\.)?(decoder\.|layers\.\d+\.)?", "", name) for name in inner]
    homes = [*(f"{wrapper}layers.{mtp_layer}." for wrapper in _WRAPPERS), "mtp.layers.0.", "mtp."]
    return [home + name for home in homes for name in inner]


def _matcher(checkpoint: Checkpoint) -> Callable[[str], str | None]:
    """A function that gives the exclude entry which means a stored name."""
    entries = excludes_of(checkpoint)
    exact = set(entries)
    patterns = []
    for entry in entries:
        try:
            if entry.startswith("re:") or "*" in entry:
                patterns.append((entry, re.compile(entry[3:] if entry.startswith("re:") else fnmatch.translate(entry))))
        except re.error as error:
            raise BadInput(
                f"{checkpoint.file}:{checkpoint.line_of(entry)}: {entry!r} is not a pattern: {error}", hint="correct it"
            ) from error
    return lambda name: (
        name if name in exact else next((entry for entry, pattern in patterns if pattern.match(name)), None)
    )


def is_stored_quantised(name: str, tensors: Mapping[str, str]) -> bool | None:
    if any(f"{name}.{suffix}" in tensors for suffix in _QUANT_TENSORS):
        return True
    stored = tensors.get(f"{name}.weight")
    return None if stored is None else stored not in ("", *_PLAIN_TYPES)


def audit_quant(checkpoint: Checkpoint, model: Model, is_draft: bool) -> Iterator[Finding]:
    """One finding for each kind of layer, however many layers have it."""
    entry_for = _matcher(checkpoint)
    tensors = checkpoint.tensors or {}
    mtp_layer = checkpoint.number("num_hidden_layers") if is_draft else None
    groups: dict[tuple[str, str], list[tuple[Layer, str]]] = defaultdict(list)
    for layer in model.layers.values():
        names = stored_names(layer, model, mtp_layer)
        kind = re.sub(r"\.\d+\.", ".N.", layer.prefix)
        entry = next(filter(None, map(entry_for, names)), None)
        differing = (name for name in names if is_stored_quantised(name, tensors) not in (None, layer.quantised))
        if layer.error:
            groups["raises", kind].append((layer, entry or ""))
        elif entry and layer.quantised:
            groups["missed", kind].append((layer, entry))
        elif name := next(differing, None):
            groups["stored", kind].append((layer, name))
    for (cause, _), members in groups.items():
        layer, name = members[0]
        built = f"{model.architecture} builds {layer.prefix}" + (
            f" and {len(members) - 1} more like it" if len(members) > 1 else ""
        )
        message = {
            "raises": f"{built}, and the lookup raises: {layer.error}",
            "missed": f"the exclude entry {name} does not match: {built} quantised",
            "stored": f"{name} is stored {_format_word(not layer.quantised)}, but {built} {_format_word(layer.quantised)}",
        }[cause]
        yield Finding(
            "quant-prefix",
            checkpoint.file,
            checkpoint.line_of(name if cause != "stored" and name else "quantization_config"),
            message,
            "loading stops on a shape mismatch, or the weights load wrongly and accuracy drops with no error",
            _REMEDY
            if cause == "missed"
            else "make the exclude list agree with the tensors, for every part of a fused projection",
            {
                "entries": [name for _, name in members],
                "modules": [layer.prefix for layer, _ in members],
                "built_in": f"sglang/{model.file}",
            },
        )
