"""What a plan needs to know of this Quark: its templates, and the config that it writes for each scheme."""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from quark.torch import LLMTemplate
from safetensors.torch import save_file

from .shards import run_quark


def _template(template: Any) -> dict[str, Any]:
    converters = getattr(template, "f2f_weight_converters", None) or ()
    splits = {converter.source_patterns[0]: list(converter.target_patterns) for converter in converters}
    return {"exclude": list(template.exclude_layers_name), "splits": splits}


def _scheme(name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.safetensors")
        save_file({"layer.weight": torch.ones(32, 32, dtype=torch.bfloat16)}, file)
        made = run_quark(file, Path(scratch, "work"), {"scheme": name, "dtype": "bfloat16", "device": "cpu"}, [])
        return dict(json.loads(made.with_name("config.json").read_bytes())["quantization_config"])


def quark(schemes: list[str]) -> dict[str, Any]:
    return {
        "version": version("amd-quark"),
        "torch": torch.__version__,
        "templates": {name: _template(LLMTemplate.get(name)) for name in LLMTemplate.list_available()},
        "schemes": {name: _scheme(name) for name in schemes if name in LLMTemplate.get_supported_schemes()},
    }
