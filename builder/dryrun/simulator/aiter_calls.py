"""What sglang asks of aiter. Each call is bound to the real signature, and those with a tuned table are kept."""

import enum
import functools
import inspect
import re
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from . import answers
from .blame import is_our_fault, report, resting_on, step_over, unmet
from .events import AiterCalled, Need, NotChecked
from .hooks import hooks
from .recorder import Name, Unknown, is_unknown, listeners
from .reporting import emit, here
from .state import in_sglang, state

_HAS_A_TABLE = re.compile(r"fused_moe|mm|.*gemm.*")


class KeptCall(NamedTuple):
    event: AiterCalled
    function: Callable[..., Any]
    values: list[Any]


kept: dict[str, KeptCall] = {}  # the first for each question


def described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return {"shape": list(value.shape), "dtype": str(value.dtype), "shuffled": getattr(value, "is_shuffled", False)}
    if isinstance(value, torch.dtype):
        return {"type": str(value)}
    if isinstance(value, Name | enum.Enum):
        return {"name": str(value)}
    return value if value is None or isinstance(value, bool | int | float | str) else {"unknown": True}


def _record(path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AiterCalled | None:
    if not path.startswith("aiter.") or not _HAS_A_TABLE.fullmatch(path.rpartition(".")[2]):
        return None
    values = [described(value) for value in (*args, *kwargs.values())]
    event = AiterCalled(path, values, list(kwargs), state.role, state.layer, here())
    emit(event)
    return event


def _call(path: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values = [*args, *kwargs.values()]
    event = _record(path, args, kwargs)
    if is_unknown(values):
        if not state.has_failed:
            emit(NotChecked(f"aiter's own checks in {path}: some of its arguments are not known"))
        return _answer(path, args, kwargs)
    if event:
        kept.setdefault(event.question, KeptCall(event, function, values))
    try:
        with resting_on(*values):
            result = function(*args, **kwargs)
    except Exception as error:
        if not is_our_fault(error):
            raise
        report(error)
        return _answer(path, args, kwargs)
    return _answer(path, args, kwargs) if isinstance(result, Unknown) else result


def _answer(path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    answer = answers.answer(path, args, kwargs)
    return Unknown() if answer is None else answer


@functools.cache
def _watched(module: str, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(getattr(function, "declared_as", function))

    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            misfit = unmet(TypeError(f"{name}(): {error}"), Need(module, name, len(args), list(kwargs)))
            if not step_over(misfit):
                raise misfit from None
            return _answer(f"{module}.{name}", args, kwargs)
        return _call(f"{module}.{name}", function, args, kwargs)

    return watched


class WatchedModule(ModuleType):
    """One of aiter's modules as sglang sees it."""

    def __init__(self, module: ModuleType, stand_ins: dict[str, Any]) -> None:
        super().__init__(module.__name__)
        vars(self).update(stand_ins, _module=module, __spec__=module.__spec__)

    def __getattr__(self, name: str) -> Any:
        try:
            value = getattr(self._module, name)
        except AttributeError as error:
            raise unmet(error, Need(self.__name__, name)) from None
        if isinstance(value, ModuleType) and value.__name__.startswith("aiter.") and "__file__" in vars(value):
            return WatchedModule(value, {})
        return _watched(self.__name__, name, value) if isinstance(value, FunctionType) else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)


def _tuned_gemm(tuned_gemm: Any) -> Any:
    """sglang calls a method of this class's one object."""
    multiply = tuned_gemm.mm

    @functools.wraps(multiply)
    def mm(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not in_sglang(sys._getframe(1).f_code.co_filename):
            return multiply(self, *args, **kwargs)
        return _call("aiter.tuned_gemm.tgemm.mm", functools.partial(multiply, self), args, kwargs)

    tuned_gemm.mm = mm
    return tuned_gemm


def _listen(path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """For the calls of an aiter that is recorded."""
    if in_sglang(sys._getframe(2).f_code.co_filename):
        _record(path, args, kwargs)


def install() -> None:
    hooks["TunedGemm"] = _tuned_gemm
    listeners.insert(0, _listen)
