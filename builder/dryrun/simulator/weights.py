"""sglang's own `load_weights`, on tensors that have the stored shapes and types and no values."""

import inspect
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from . import tensors
from .blame import described
from .events import WeightsLoaded
from .processes import finish
from .reporting import emit
from .state import enter, state

_TYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_read: set[str] = set()


def _watch(name: str, operands: list[torch.Tensor], changed: Any) -> None:
    for tensor in operands:
        if stored_as := getattr(tensor.untyped_storage(), "stored_as", None):
            _read.add(stored_as)
    if isinstance(changed, torch.Tensor):
        changed.untyped_storage().is_filled = True


def stored(*_: Any, **__: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, (dtype, shape) in state.job["tensors"].items():
        if dtype == "F4":  # safetensors counts values, and torch pairs of them
            shape = [*shape[:-1], shape[-1] // 2]
        tensor = torch.empty(shape, dtype=getattr(torch, _TYPES[dtype]), device="cpu")
        tensor.untyped_storage().stored_as = name
        yield name, tensor


def _tensor_at(error: Exception) -> str:
    """The stored tensor in the innermost function that failed. The last one handed out may be far ahead of it."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for value in frame.f_locals.values():
            if isinstance(value, torch.Tensor) and hasattr(storage := value.untyped_storage(), "stored_as"):
                return str(storage.stored_as)
    return ""


def watch_loading(model: Any) -> None:
    load = model.load_weights

    def load_weights(*args: Any, **kwargs: Any) -> Any:
        enter("load")
        _read.clear()
        before = {name: parameter.untyped_storage() for name, parameter in model.named_parameters()}
        tensors.watchers.append(_watch)
        try:
            result = load(*args, **kwargs)
        except Exception as error:
            emit(replace(described(error), tensor=_tensor_at(error)))
            finish()
        tensors.watchers.remove(_watch)
        empty = [
            name
            for name, parameter in model.named_parameters()
            if parameter.untyped_storage() is before.get(name) and not hasattr(before[name], "is_filled")
        ]
        emit(WeightsLoaded(state.role, sorted(_read), empty))
        enter("prepare")
        return result

    model.load_weights = load_weights


def finish_loading(model: Any, config: Any) -> None:
    """With no tensors. Some releases' dummy loader takes this step after it converts the weights, and a real one before."""
    loader = vars(sys.modules["sglang.srt.model_loader.loader"])
    step = loader.get("_post_load_weights") or loader.get("post_load_weights")
    if step and hasattr(model, "post_load_weights"):
        step(*[model, config][: len(inspect.signature(step).parameters)])
        model.post_load_weights = lambda *_, **__: None
