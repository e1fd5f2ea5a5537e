"""Giving recorded calls to aiter's own Python, and hearing which keys it looks up in its tables."""

import enum
import functools
import importlib
import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas
import torch

from .events import CallFailed, CallRefused, JobFinished, KeyLookedUp
from .libraries import hooks
from .recorder import Unknown
from .reporting import emit, state

_lookups: list[dict[str, Any]] = []
_files_read: list[str] = []


class _KernelReached(BaseException):
    """The lookups are over: what follows is compiled code."""


class _Table(dict[Any, Any]):
    def __init__(self, rows: dict[Any, Any], columns: list[str]) -> None:
        super().__init__(rows)
        self._name = Path(_files_read[-1]).stem
        self._columns = columns

    def get(self, key: Any, default: Any = None) -> Any:
        values = [
            int(value) if isinstance(value, int) and not isinstance(value, enum.Enum) else str(value) for value in key
        ]
        _lookups.append(
            {"table": self._name, "key": dict(zip(self._columns, values, strict=False)), "found": key in self}
        )
        if "fmoe" in self._name:  # the build's own merge says which rows there are
            raise _KernelReached
        return super().get(key, default)


def _listen_to_tables() -> None:
    read = pandas.read_csv
    to_dict = pandas.DataFrame.to_dict

    def read_csv(file: Any, *args: Any, **kwargs: Any) -> Any:
        _files_read.append(str(file))
        return read(file, *args, **kwargs)

    def heard(frame: Any, orient: str = "dict", **kwargs: Any) -> Any:
        if orient != "index":
            return to_dict(frame, orient, **kwargs)
        return _Table(to_dict(frame[~frame.index.duplicated()], orient, **kwargs), list(frame.index.names))

    pandas.read_csv = read_csv
    pandas.DataFrame.to_dict = heard


def _merging_here(configs: Any) -> Any:
    """aiter's own merge writes to a folder that all users share, and rewrites its sources when rows repeat."""

    def update_config_files(_: Any, files: str, name: str) -> str:
        tables = [pandas.read_csv(file) for file in files.split(":") if Path(file).is_file()]
        pandas.concat(tables, ignore_index=True).to_csv(f"{name}.csv", index=False)
        return str(Path(f"{name}.csv").absolute())

    configs.update_config_files = update_config_files
    return configs


class _Compiled(enum.Enum):
    def __int__(self) -> int:
        return int(self.value)


@functools.cache
def _enum(name: str) -> Any:
    """One of the compiled module's enums, from the header that it is compiled from."""
    root = Path(state.job["packages"]["aiter"]).parent
    for header in (*root.glob("csrc/include/*.h"), *root.glob("aiter_meta/csrc/include/*.h")):
        text = re.sub(r"//.*", "", header.read_text(encoding="utf-8", errors="replace"))
        if body := re.search(rf"enum class {name}\b[^{{;]*{{([^}}]*)}}", text):
            members = {}
            value = -1
            for member, given in re.findall(r"(\w+)\s*(?:=\s*(-?\d+))?\s*(?:,|$)", body[1].strip()):
                members[member] = value = int(given) if given else value + 1
            return _Compiled(name, members)  # type: ignore[call-arg]
    raise LookupError(f"aiter's csrc/include has no enum {name}")


def _compile_ops(_: Any) -> Callable[..., Any]:
    def compile_ops(module: str, fc_name: str | None = None, *_: Any, **__: Any) -> Callable[..., Any]:
        def decorator(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def compiled(*args: Any, **kwargs: Any) -> Any:
                if function.__name__ == "get_padded_m":  # the caller copies tables/gemm_padding.py here
                    return importlib.import_module(".gemm_padding", __package__).padded_m(*args, **kwargs)
                if fc_name and function.__name__ == f"_{fc_name}" and fc_name[0].isupper():
                    return next(iter(_enum(fc_name)))
                if state.stage == "keys":
                    raise _KernelReached
                return Unknown()

            return compiled

        return decorator

    return compile_ops


def _named(path: str) -> Any:
    parts = path.split(".")
    value: Any = importlib.import_module(parts[0])
    for count, part in enumerate(parts[1:], 2):
        value = getattr(value, part) if hasattr(value, part) else importlib.import_module(".".join(parts[:count]))
    return value


def _rebuilt(value: Any, rows: tuple[int, int] | None) -> Any:
    if not isinstance(value, dict):
        return value
    if "shape" in value:
        shape = value["shape"]
        if rows and shape[:1] == [rows[0]]:
            shape = [rows[1], *shape[1:]]
        tensor = torch.empty(shape, dtype=_named(value["dtype"]), device="cuda")
        tensor.is_shuffled = value["shuffled"]
        return tensor
    if "unknown" in value:
        return Unknown()
    return _named(value.get("type") or value["name"])


def _ask(call: dict[str, Any], tokens: int) -> None:
    values = call["values"]
    recorded = values[0]["shape"][0]
    # The weights follow the activations: two of them for a MoE, and one for a GEMM.
    weights = (1, 2) if call["function"].endswith("fused_moe") else (1,)
    rebuilt = [_rebuilt(value, None if place in weights else (recorded, tokens)) for place, value in enumerate(values)]
    _call(call, rebuilt)


def _call(call: dict[str, Any], values: list[Any]) -> None:
    count = len(values) - len(call["keywords"])
    _named(call["function"])(*values[:count], **dict(zip(call["keywords"], values[count:], strict=True)))


def _try_plan(index: int, call: dict[str, Any]) -> None:
    try:
        _call(call, [_rebuilt(value, None) for value in call["values"]])
    except _KernelReached:
        pass
    except AssertionError as error:
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        rule = linecache.getline(frame.f_code.co_filename, line).strip()
        sizes = [f"{name} = {value}" for name, value in frame.f_locals.items() if re.search(rf"\b{name}\b", rule)]
        emit(CallRefused(index, f"{str(error) or rule} ({', '.join(sizes)})".removesuffix(" ()")))
    except Exception as error:
        emit(CallFailed(index, _in_a_line(error)))


def _in_a_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


@functools.cache
def _memos(module_count: int) -> list[Any]:
    """aiter's functions that would answer a repeated shape without a lookup."""
    values = [
        value for name, module in sys.modules.items() if name.startswith("aiter") for value in vars(module).values()
    ]
    memos = [value for value in values if isinstance(value, functools._lru_cache_wrapper)]
    return [memo for memo in memos if len(inspect.signature(memo).parameters) > 2]


def _answer(index: int, call: dict[str, Any]) -> None:
    for tokens in state.job["tokens"]:
        _lookups.clear()
        for memo in _memos(len(sys.modules)):
            memo.cache_clear()
        try:
            _ask(call, tokens)
        except _KernelReached:
            pass
        except Exception as error:
            if not _lookups:
                emit(CallFailed(index, _in_a_line(error)))
                return
        if _lookups:
            is_found = any(lookup["found"] for lookup in _lookups)
            emit(KeyLookedUp(index, tokens, _lookups[0]["table"], _lookups[0]["key"], is_found))


def run() -> None:
    hooks.update(compile_ops=_compile_ops, AITER_CONFIG=_merging_here)
    hooks["get_module"] = lambda _: lambda name: SimpleNamespace()
    _listen_to_tables()
    importlib.import_module("aiter")
    state.stage = "keys"
    for index, call in enumerate(state.job["calls"]):
        if call["has_table"]:
            _answer(index, call)
        else:
            _try_plan(index, call)
    emit(JobFinished())
