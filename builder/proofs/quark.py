"""The quantisation config that AMD Quark writes for MXFP4, for proofs and checks."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

_FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
MXFP4 = {"weight": {**_FP4, "is_dynamic": False}, "input_tensors": {**_FP4, "is_dynamic": True}}


def quark_config(exclude: Sequence[str]) -> dict[str, Any]:
    return {
        "quant_method": "quark",
        "exclude": list(exclude),
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "global_quant_config": MXFP4,
        "layer_quant_config": {},
        "layer_type_quant_config": {},
    }


def completed_quark(config: Mapping[str, Any]) -> dict[str, Any]:
    """A model's config written by hand often holds only what decides names; Quark's exporter writes all of these."""
    completed = copy.deepcopy(dict(config))
    for part in filter(None, (completed, completed.get("text_config"))):
        if (quantization := part.get("quantization_config") or {}).get("quant_method") == "quark":
            part["quantization_config"] = quark_config([]) | {
                key: value for key, value in quantization.items() if value
            }
    return completed
