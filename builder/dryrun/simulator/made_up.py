"""Which values are of our making. An error that rests on one says nothing about a real server."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from .state import is_ours_or_torchs, state

# Set on a tensor's storage, and handed on to what is computed from it.
SHAPE = "has_made_up_shape"
VALUES = "has_made_up_values"


class Substitute:
    """The base of each object that we give in place of a real one."""


def parts_of(value: Any, depth: int = 3) -> Iterator[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, tuple | list):
        yield value
    elif depth:
        for part in value[:64]:
            yield from parts_of(part, depth - 1)


def _storages_in(value: Any) -> list[Any]:
    with torch._C.DisableTorchFunction():
        return [part.untyped_storage() for part in parts_of(value) if isinstance(part, torch.Tensor)]


def mark(value: Any, what: str, is_made_up: bool = True) -> Any:
    for storage in _storages_in(value):
        setattr(storage, what, is_made_up)
    return value


def has(value: Any, what: str) -> bool:
    return any(getattr(storage, what, False) for storage in _storages_in(value))


def hand_on(operands: list[torch.Tensor], result: Any, changed: Any, is_fresh: bool) -> None:
    """A tensor that is changed in place keeps its shape, and a fresh one takes no values from its pattern."""
    storages = [operand.untyped_storage() for operand in operands]
    if changed is None and any(getattr(storage, SHAPE, False) for storage in storages):
        mark(result, SHAPE)
    if not is_fresh and any(getattr(storage, VALUES, False) for storage in storages):
        mark(result if changed is None else changed, VALUES)


def note_kernel(args: Any, kwargs: Any) -> None:
    """A kernel did not run, so any tensor that it was given may lack what it would have written."""
    mark([*args, *kwargs.values()], VALUES)


def _asking_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and is_ours_or_torchs(frame):
        frame = frame.f_back
    return frame


def note_guess() -> None:
    frame = _asking_frame()
    state.guessed[id(frame)] = frame


def note_reading() -> None:
    frame = _asking_frame()
    state.read_made_up_values[id(frame)] = frame
