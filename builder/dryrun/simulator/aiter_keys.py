"""Giving the kept calls to aiter again at each batch size, and hearing which keys it looks up in its tables."""

import enum
import functools
import inspect
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas
import torch

from . import aiter_ops
from .aiter_calls import KeptCall, kept
from .blame import described, resting_on
from .events import CallFailed, KeyLookedUp
from .hooks import hooks
from .reporting import emit, in_a_line
from .state import state
from .tensors import GPU

_lookups: list[dict[str, Any]] = []
_files_read: list[str] = []


class _LookupsAreOver(BaseException):
    pass


def _stop() -> None:
    raise _LookupsAreOver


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
        merged = pandas.concat([table for table in tables if not table.empty] or tables, ignore_index=True)
        for column in merged.columns:
            if any(column not in table for table in tables):
                merged[column] = merged[column].fillna(_cell_for(column, merged))
        merged.to_csv(f"{name}.csv", index=False)
        return str(Path(f"{name}.csv").absolute())

    configs.update_config_files = update_config_files
    return configs


def _cell_for(column: str, merged: Any) -> Any:
    """In a table that lacks the column. A row with no architecture is for the one with its compute units."""
    if column == "gfx":
        return merged["cu_num"].map(lambda count: "gfx950" if count == 256 else "gfx942")
    return "" if column == "_tag" else 0


def _resized(value: Any, recorded: int, tokens: int) -> Any:
    if not isinstance(value, torch.Tensor) or value.shape[:1] != (recorded,):
        return value
    return torch.empty((tokens, *value.shape[1:]), dtype=value.dtype, device=GPU)


def _ask(call: KeptCall, tokens: int) -> None:
    event = call.event
    recorded = len(call.values[0])
    names = [*[""] * (len(call.values) - len(event.keywords)), *event.keywords]
    values = [
        value if event.is_a_weight(place) else _resized(value, recorded, tokens)
        for place, value in enumerate(call.values)
    ]
    if event.function.endswith(".mm"):  # it flattens what it gets, such as a vision tower's one batch of patches
        values[0] = call.values[0].new_empty((tokens, call.values[0].shape[-1]))
    named = {name: value for name, value in zip(names, values, strict=True) if name}
    with resting_on(*call.values):
        call.function(*values[: len(values) - len(named)], **named)


@functools.cache
def _memos(module_count: int) -> list[Any]:
    """aiter's functions that would answer a repeated shape without a lookup."""
    modules = [module for name, module in sys.modules.items() if name.startswith("aiter")]
    values = [value for module in modules for value in vars(module).values()]
    memos = [value for value in values if isinstance(value, functools._lru_cache_wrapper)]
    tabled = [memo for memo in memos if "config" in memo.__name__.lower() or "cfg" in memo.__name__.lower()]
    return [memo for memo in tabled if len(inspect.signature(memo).parameters) > 2]


def _answer(call: KeptCall, tokens: int, is_served: bool) -> bool:
    """A batch of a size that the server makes goes all the way, so that aiter can refuse it too."""
    _lookups.clear()
    state.has_failed = False
    for memo in _memos(len(sys.modules)):
        memo.cache_clear()
    aiter_ops.before_a_kernel[:] = [] if is_served else [_stop]
    event = call.event
    try:
        _ask(call, tokens)
    except _LookupsAreOver:
        pass
    except Exception as error:
        if is_served:
            failure = described(error)
            message = f"{failure.message} (in a batch of {tokens} tokens)"
            emit(replace(failure, message=message, role=event.role, site=event.site, layer=event.layer))
        if not _lookups:
            emit(CallFailed(event.question, in_a_line(error)))
            return False
    if _lookups:
        is_found = any(lookup["found"] for lookup in _lookups)
        emit(KeyLookedUp(event.question, tokens, _lookups[0]["table"], _lookups[0]["key"], is_found))
    return True


def ask_about_each_size(sizes: list[int], largest_batch: int) -> None:
    state.request = "other sizes"
    for call in kept.values():
        if call.event.has_shapes and ".triton." not in call.event.function:
            for tokens in sizes:
                if not _answer(call, tokens, tokens <= largest_batch):
                    break


def install() -> None:
    hooks["AITER_CONFIG"] = _merging_here
    _listen_to_tables()
