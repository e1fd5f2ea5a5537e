"""What stands for a GPU library's names, and for the results that only a GPU could give."""

import ast
import dis
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .made_up import Substitute, note_guess, note_kernel
from .statements import statement_of

# By dotted name. A value here is what the library has; a listener hears a call, and may answer it.
KNOWN: dict[str, Any] = {}
listeners: list[Callable[[str, tuple[Any, ...], dict[str, Any]], Any]] = []


class _Absorbing(Substitute):
    """Takes part in any expression, and gives an unknown result."""

    def _absorb(self, *_: Any, **__: Any) -> "Unknown":
        return Unknown()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _absorb
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __matmul__ = __rmatmul__ = _absorb
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __lshift__ = __rshift__ = _absorb
    __rlshift__ = __rrshift__ = __neg__ = __invert__ = _absorb
    __lt__ = __le__ = __gt__ = __ge__ = __getitem__ = __enter__ = _absorb

    def __setitem__(self, *_: Any) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        pass

    def __mro_entries__(self, _: Any) -> tuple[type, ...]:
        return (type("Recorded", (), {"__init__": lambda *_, **__: None}),)

    def __instancecheck__(self, _: Any) -> bool:
        return False

    def __deepcopy__(self, _: Any) -> Any:
        return self

    def __iter__(self) -> Iterator["Unknown"]:
        """As many as the caller unpacks."""
        frame = sys._getframe(1)
        opcode, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        counts = {"UNPACK_SEQUENCE": count, "UNPACK_EX": count + 1}
        return iter([Unknown() for _ in range(counts.get(dis.opname[opcode], 0))])

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> "Unknown":
        return Unknown()


class Unknown(_Absorbing):
    """A result of a recorded call. A branch on it is a guess, and is noted as one."""

    def __init__(self, truth: bool = True) -> None:
        self._truth = truth

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "dtype":
            note_guess()
            return torch.bfloat16
        return torch.device("cuda", 0) if name == "device" else Unknown()

    def __call__(self, *args: Any, **kwargs: Any) -> "Unknown":
        note_kernel(args, kwargs)
        return Unknown()

    def __eq__(self, _: object) -> Any:
        return Unknown(False)

    def __ne__(self, _: object) -> Any:
        return Unknown(True)

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> bool:
        statement = statement_of(sys._getframe(1))
        if isinstance(statement, ast.Assert):
            return True
        note_guess()
        return self._truth and not isinstance(statement, ast.While)

    def __index__(self) -> int:
        note_guess()
        return 1

    __len__ = __index__

    def __float__(self) -> float:
        note_guess()
        return 1.0

    def __format__(self, _: str) -> str:
        return "<unknown>"

    def __repr__(self) -> str:
        return "<unknown>"


class Name(_Absorbing):
    """A function, class or constant of a recorded library."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.__name__ = self.__qualname__ = path.rpartition(".")[2]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return named(f"{self._path}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        note_kernel(args, kwargs)
        for listener in listeners:
            if (answer := listener(self._path, args, kwargs)) is not None:
                return answer
        return Unknown()

    def __repr__(self) -> str:
        return self._path


def named(path: str) -> Any:
    if path not in KNOWN:
        KNOWN[path] = Name(path)
    return KNOWN[path]


def is_unknown(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(is_unknown, value))
    return isinstance(value, Unknown)
