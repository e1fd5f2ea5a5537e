"""Importing chosen modules of sglang for real, with all that they import stood in for.

This lets upstream's own logic run with no torch, no GPU and no installation. A stand-in is false, counts
as zero, and answers any call or attribute with another stand-in, so optional features read as "off".
It changes the interpreter for good: use it in a process of its own. Standard library only.
"""

import dis
import importlib.abc
import importlib.machinery
import inspect
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

_known: dict[str, Any] = {}
_classes: dict[str, type] = {}
_SIZES_OF_ONE = re.compile(r"(.*_)?(tp|ep|pp|dp|cp|world)_size")


def _attribute(name: str) -> Any:
    if name in _known:
        return _known[name]
    if name == "__version__":
        return "999.0.0"  # later than any that is asked for
    if name.startswith("__"):
        raise AttributeError(name)
    if _SIZES_OF_ONE.fullmatch(name):
        return 1 if not name.startswith("get_") else lambda *args, **kwargs: 1
    if name not in _classes:
        _classes[name] = _StandInType(name, (StandIn,), {})
    return _classes[name]


class _Absorbs:
    def _same(self, *args: Any, **kwargs: Any) -> Any:
        return self

    def __getattr__(self, name: str) -> Any:
        return _attribute(name)

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "<a value that is not known here>"

    def __index__(self) -> int:
        return 0

    def __float__(self) -> float:
        return 1.0

    def __iter__(self) -> Iterator[Any]:
        # In `a, b = f()` the caller's next instruction says how many are wanted.
        frame = sys._getframe(1)
        operation, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        return iter([self] * count if dis.opname[operation] == "UNPACK_SEQUENCE" else [])

    def __len__(self) -> int:
        return 0

    def __exit__(self, *details: Any) -> None:
        return None

    def __lt__(self, other: Any) -> bool:
        return isinstance(other, int | float) and other > 0

    def __gt__(self, other: Any) -> bool:
        return isinstance(other, int | float) and other < 0

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    __enter__ = __getitem__ = __setitem__ = __neg__ = __invert__ = _same


for _operator in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "or", "and", "matmul"):
    setattr(_Absorbs, f"__{_operator}__", _Absorbs._same)
    setattr(_Absorbs, f"__r{_operator}__", _Absorbs._same)


def _is_decorated(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    target = args[0] if len(args) == 1 and not kwargs else None
    return inspect.isfunction(target) or (inspect.isclass(target) and target.__module__ != __name__)


class _StandInType(_Absorbs, type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.__module__ == __name__ and _is_decorated(args, kwargs):
            return args[0]
        arguments = [*args, *kwargs.values()]
        if cls.__module__ == __name__ and any(isinstance(argument, Traced) for argument in arguments):
            return _traced_call(arguments)
        return type.__call__(cls, *args, **kwargs)


class StandIn(_Absorbs, metaclass=_StandInType):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __init_subclass__(cls, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return args[0] if _is_decorated(args, kwargs) else StandIn()

    def __eq__(self, other: object) -> bool:
        return other is self or (type(other) in (int, bool) and other == 0)

    __hash__ = object.__hash__


class Traced(StandIn):
    """A stand-in for a tensor, which knows the names of the inputs that it was computed from."""

    shape = (1, 1)

    def __init__(self, *inputs: str) -> None:
        self.inputs = set(inputs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return Traced() if name in ("dtype", "device") else self

    def __call__(self, *args: Any, **kwargs: Any) -> "Traced":
        return Traced(*_inputs_of([self, *args, *kwargs.values()]))

    __add__ = __sub__ = __mul__ = __truediv__ = __getitem__ = __call__


def _inputs_of(values: list[Any]) -> set[str]:
    return {name for value in values if isinstance(value, Traced) for name in value.inputs}


def _traced_call(arguments: list[Any]) -> Traced:
    """A kernel writes its results into the empty tensors that it is given."""
    inputs = _inputs_of(arguments)
    for argument in arguments:
        if isinstance(argument, Traced) and not argument.inputs:
            argument.inputs |= inputs
    return Traced(*inputs)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, package: Path, real: re.Pattern[str], keep: Collection[str]) -> None:
        self._package = package
        self._real = real
        self._keep = keep

    def _source(self, name: str) -> Path | None:
        path = self._package.joinpath(*name.split(".")[1:])
        found = (file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file())
        return next(found, None) if self._real.fullmatch(name) else None

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        top = fullname.partition(".")[0]
        if top in sys.stdlib_module_names or top.startswith("_") or top in ("builder", "org") or top in self._keep:
            return None
        source = self._source(fullname)
        return importlib.machinery.ModuleSpec(fullname, self, is_package=source is None or source.stem == "__init__")

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        source = self._source(module.__name__)
        if source is None:
            # For `from package import module`, the import system must find the real module.
            vars(module)["__getattr__"] = lambda attribute: (
                importlib.import_module(f"{name}.{attribute}")
                if self._source(f"{name}.{attribute}")
                else _attribute(attribute)
            )
            return
        module.__file__ = str(source)
        # Assertions about sizes and devices mean nothing among stand-ins.
        exec(compile(source.read_bytes(), source, "exec", dont_inherit=True, optimize=1), vars(module))


def install(package: Path, real: str, known: Mapping[str, Any] | None = None, keep: Collection[str] = ()) -> None:
    """Modules whose names match `real` load from the package. `known` gives attributes of any stand-in,
    by name. Packages in `keep` are imported as usual."""
    _known.update(known or {})
    sys.meta_path.insert(0, _Importer(package, re.compile(real), keep))


def know(**values: Any) -> None:
    _known.update(values)
