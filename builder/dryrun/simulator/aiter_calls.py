"""What is asked of aiter. Each call is kept with its shapes and types, so that aiter's own code can be given it later."""

import re
from typing import Any

import torch

from .events import AiterCalled
from .recorder import Name, listeners
from .reporting import emit, here, state

_HAS_A_TABLE = re.compile(r"fused_moe|mm|.*gemm.*")
_PLANS_ATTENTION = re.compile(r"get_\w+_metadata_info\w*")  # takes only sizes, and refuses those that it cannot serve


def described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return {"shape": list(value.shape), "dtype": str(value.dtype), "shuffled": getattr(value, "is_shuffled", False)}
    if isinstance(value, torch.dtype):
        return {"type": str(value)}
    if isinstance(value, Name):
        return {"name": repr(value)}
    return value if value is None or isinstance(value, bool | int | float | str) else {"unknown": True}


def _listen(path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    name = path.rpartition(".")[2]
    has_table = bool(_HAS_A_TABLE.fullmatch(name))
    if path.startswith("aiter.") and (has_table or _PLANS_ATTENTION.fullmatch(name)):
        values = [described(value) for value in (*args, *kwargs.values())]
        emit(AiterCalled(path, values, list(kwargs), has_table, state.role, state.layer, here()))


def install() -> None:
    listeners.insert(0, _listen)
