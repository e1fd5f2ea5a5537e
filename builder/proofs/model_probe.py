"""Building a model with sglang's own classes, and recording what its quant lookup decides for each layer.

The model class, the choice of draft class, the loader's preparation of the quant config and the lookup are
upstream's code. The layers only record. Run it in a process of its own. Standard library only.
"""

import copy
import importlib
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import standins
from .standins import StandIn

_QUANT = "sglang.srt.layers.quantization"
_QUANT_CLASSES = {
    "quark": "quark.quark.QuarkConfig",
    "fp8": "fp8.Fp8Config",
    "compressed-tensors": "compressed_tensors.compressed_tensors.CompressedTensorsConfig",
}
_REAL = (
    r"sglang\.srt\.(models\..+|configs\.model_config|model_loader\.(loader|auto_loader|weight_utils|checkpoint_quantization)"
    r"|layers\.attention\.([dn]sa)\.[dn]sa_indexer\w*"
    r"|layers\.quantization\.(base_config|utils|fp8|quark\.(?!schemes)\w+|compressed_tensors\.(compressed_tensors|utils)))"
)
_LINEAR_CLASSES = ("Replicated", "ColumnParallel", "RowParallel", "MergedColumnParallel", "QKVParallel")
_MOST_DEFAULTS = 60


class NotUnderstood(Exception):
    """This sglang, or this model, cannot be built among stand-ins."""


@dataclass(frozen=True)
class Layer:
    prefix: str
    kind: str  # "linear" or "moe"
    quantised: bool
    scheme: str = ""
    sizes: Mapping[str, int] = field(default_factory=dict)
    error: str = ""  # what the lookup raised


@dataclass(frozen=True)
class Model:
    architecture: str
    file: str
    layers: Mapping[str, Layer]
    fused_projections: Mapping[str, list[str]]
    fused_shared_experts: int  # as the weight loader will assume


class _MissingSetting(AttributeError):
    pass


class _Config:
    """config.json as attributes, as transformers gives it."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        for name, value in copy.deepcopy(dict(values or {})).items():
            setattr(self, name, _Config(value) if name.endswith(("text_config", "vision_config")) and value else value)

    def __getattr__(self, name: str) -> Any:
        raise _MissingSetting(name)

    def to_dict(self) -> dict[str, Any]:
        return {name: value.to_dict() if isinstance(value, _Config) else value for name, value in vars(self).items()}


class _Module:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("register_", "add_module", "named_", "requires_grad")) or name in (
            "to",
            "modules",
            "parameters",
        ):
            return StandIn()
        raise AttributeError(name)


class _ModuleList(list[Any]):
    def __init__(self, modules: Any = ()) -> None:
        super().__init__(modules)


class Prober:
    def __init__(self, package: Path, gpu: str) -> None:
        self._package = package
        self._layers: dict[str, Layer] = {}
        self._fusion_is_off = False
        self._fused_count = 0
        layers = self._layers

        class Recorder(StandIn):
            kind = "linear"

            def __init__(self, *args: Any, quant_config: Any = None, prefix: str = "", **sizes: Any) -> None:
                quantised, error = _look_up(quant_config, self, prefix)
                scheme = type(vars(self)["scheme"]).__name__ if "scheme" in vars(self) else ""
                numbers = {name: value for name, value in sizes.items() if type(value) is int}
                layers[prefix] = Layer(prefix, self.kind, quantised, scheme, numbers, error)

        linear = type("LinearBase", (Recorder,), {})
        moe = type("FusedMoE", (Recorder,), {"kind": "moe"})
        capability = (9, int(gpu[4]))
        known = {
            **{f"{name}Linear": type(f"{name}Linear", (linear,), {}) for name in _LINEAR_CLASSES},
            "LinearBase": linear,
            "FusedMoE": moe,
            "get_moe_impl_class": lambda *args, **kwargs: moe,
            "is_shared_experts_fusion_disabled": lambda: self._fusion_is_off,
            "get_num_fused_shared_experts": lambda *args: self._fused_count,
            "PretrainedConfig": _Config,
            "make_pp_layers": lambda *args, **kwargs: _make_layers(*args, **kwargs, pp_size=1),
            "ordinary_tp_group": None,
            "ep_num_redundant_experts": 0,
            "Module": _Module,
            "MultiPlatformOp": _Module,
            "ModuleList": _ModuleList,
            "is_hip": lambda: True,
            "_is_hip": True,
            "get_device_capability": lambda *args: capability,
            "is_first_rank": True,
            "is_last_rank": True,
            "add_prefix": _add_prefix,
            "make_layers": _make_layers,
        }
        standins.install(package, _REAL, known)

    def draft_architecture(self, config: Mapping[str, Any]) -> str:
        """The class that sglang picks to run the checkpoint as its own draft model."""
        model_config = self._model_config(_Config(config))
        model_config.is_draft_model = True
        model_config.speculative_algorithm = "EAGLE"
        try:
            importlib.import_module("sglang.srt.configs.model_config").ModelConfig._config_draft_model(model_config)
        except Exception as error:
            raise NotUnderstood(f"choosing the draft class raised {error!r}") from error
        return str(model_config.hf_config.architectures[0])

    def build(self, config: Mapping[str, Any], *, draft: bool = False, **server_args: Any) -> Model:
        architecture = self.draft_architecture(config) if draft else config["architectures"][0]
        standins.know(**{"disable_shared_experts_fusion": False, **server_args})
        defaults: dict[str, Any] = {"hidden_act": "silu"}
        for _ in range(_MOST_DEFAULTS):
            hf_config = _Config({**config, "architectures": [architecture]})
            for target in (hf_config, *(v for v in vars(hf_config).values() if isinstance(v, _Config))):
                vars(target).update({name: value for name, value in defaults.items() if name not in vars(target)})
            try:
                return self._construct(architecture, hf_config)
            except _MissingSetting as missing:  # transformers would supply a default, which no layer's name depends on
                defaults[missing.args[0]] = StandIn()
            except NotUnderstood:
                raise
            except Exception as error:
                raise NotUnderstood(f"building {architecture} raised {error!r}") from error
        raise NotUnderstood(f"{architecture} reads too many settings that the config lacks")

    def _model_config(self, hf_config: _Config) -> Any:
        model_config: Any = StandIn()
        text_config = getattr(hf_config, "text_config", None) or hf_config
        quantization = getattr(hf_config, "quantization_config", None) or getattr(
            text_config, "quantization_config", None
        )
        model_config.hf_config = hf_config
        model_config.hf_text_config = text_config
        model_config.quantization = quantization["quant_method"].lower() if quantization else None
        model_config.dtype = importlib.import_module("torch").bfloat16
        model_config.nvfp4_moe_meta = None
        return model_config

    def _model_class(self, architecture: str) -> Any:
        defines = re.compile(rb"^class %s\b" % re.escape(architecture.encode()), re.MULTILINE)
        for file in sorted((self._package / "srt" / "models").glob("*.py")):
            if defines.search(file.read_bytes()):
                entries = getattr(importlib.import_module(f"sglang.srt.models.{file.stem}"), "EntryClass", [])
                for entry in entries if isinstance(entries, list) else [entries]:
                    if entry.__name__ == architecture:
                        return entry
        raise NotUnderstood(f"this sglang has no {architecture}")

    def _quant_config(self, model_class: Any, model_config: Any) -> Any:
        if model_config.quantization is None:
            return None
        if model_config.quantization not in _QUANT_CLASSES:
            raise NotUnderstood(
                f"the lookup of {model_config.quantization} quantisation is not among those that can be run"
            )
        module, _, name = _QUANT_CLASSES[model_config.quantization].rpartition(".")
        quant_class = getattr(importlib.import_module(f"{_QUANT}.{module}"), name)
        loader = importlib.import_module("sglang.srt.model_loader.loader")
        vars(loader)["get_model_architecture"] = lambda config: (model_class, model_class.__name__)
        vars(importlib.import_module("sglang.srt.model_loader.weight_utils"))["get_quantization_config"] = (
            lambda method: quant_class
        )
        return loader._get_quantization_config(model_config, StandIn())

    def _construct(self, architecture: str, hf_config: _Config) -> Model:
        model_class = self._model_class(architecture)
        # A stand-in here would silently empty the exclude list, and that would look like upstream's fault.
        if isinstance(inspect.getattr_static(model_class, "hf_to_sglang_mapper", None), StandIn):
            raise NotUnderstood(f"the name mapper of {architecture} is in a module that was not loaded")
        quant_config = self._quant_config(model_class, self._model_config(hf_config))
        self._fusion_is_off, self._fused_count = _decide_fusion(model_class, hf_config, quant_config)
        self._layers.clear()
        model = model_class(config=hf_config, quant_config=quant_config)
        if not self._layers:
            raise NotUnderstood(f"{architecture} built no layer that we know")
        fused = {
            **(getattr(model_class, "packed_modules_mapping", None) or {}),
            **(getattr(quant_config, "packed_modules_mapping", None) or {}),
        }
        file = f"srt/models/{model_class.__module__.rpartition('.')[2]}.py"
        return Model(architecture, file, dict(self._layers), fused, int(getattr(model, "num_fused_shared_experts", 0)))


def _look_up(quant_config: Any, layer: Any, prefix: str) -> tuple[bool, str]:
    try:
        method = quant_config.get_quant_method(layer, prefix) if quant_config is not None else None
    except ValueError as error:  # the parts of a fused projection disagree
        return True, str(error)
    except (NotImplementedError, RuntimeError):  # not excluded, and its scheme depends on the hardware
        return True, ""
    return method is not None and not type(method).__name__.startswith("Unquantized"), ""


def _decide_fusion(model_class: Any, hf_config: _Config, quant_config: Any) -> tuple[bool, int]:
    """From 0.5.18 the loader asks the class about fusing shared experts, and the layers read the answer."""
    flags: Any = StandIn()
    veto = inspect.getattr_static(model_class, "shared_experts_fusion_disable_reason", None)
    disabled = bool(
        flags.disable_shared_experts_fusion
        or (veto and model_class.shared_experts_fusion_disable_reason(hf_config, quant_config))
    )
    counts = veto and inspect.getattr_static(model_class, "num_fusable_shared_experts", None)
    fused = model_class.num_fusable_shared_experts(hf_config) if counts and not disabled else 0
    return disabled, fused


def _add_prefix(name: str, prefix: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _make_layers(count: int, layer_fn: Callable[..., Any], *args: Any, prefix: str = "", **kwargs: Any) -> Any:
    layers = _ModuleList(layer_fn(idx=index, prefix=_add_prefix(str(index), prefix)) for index in range(count))
    return (layers, 0, count) if kwargs.get("pp_size") is not None or args else layers
