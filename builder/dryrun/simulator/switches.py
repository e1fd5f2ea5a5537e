"""What the run knows that prunes the static search for kernels: its platform tests, variables and built classes."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch

from .device import models
from .events import SwitchesRead
from .reporting import emit


def _switches() -> Iterator[tuple[str, Any]]:
    modules = {name: vars(module) for name, module in list(sys.modules.items()) if name.startswith("sglang.")}
    for module, names in modules.items():
        for name, value in list(names.items()):
            if isinstance(value, bool):
                yield f"{module}:{name}", value
            elif name.startswith("is_") and module == "sglang.srt.utils" and callable(value):
                with contextlib.suppress(Exception):  # not every one is a test of the platform
                    if not inspect.signature(value).parameters:
                        yield f"{name}()", value()
    for name, field in vars(type(modules.get("sglang.srt.environ", {}).get("envs"))).items():
        if type(field).__name__ == "EnvBool":
            with contextlib.suppress(Exception):  # a default may need a server's state
                yield f"envs.{name}.get()", field.get()


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, type.__subclasses__(kind)))


def _names(kinds: set[type]) -> list[str]:
    return sorted(f"{kind.__module__}:{kind.__name__}" for kind in kinds if kind.__module__.startswith("sglang."))


def describe() -> None:
    built = {base for model in models for module in model.modules() for base in type(module).__mro__}
    switches = {name: value for name, value in _switches() if isinstance(value, bool)}
    emit(SwitchesRead(switches, _names(built), _names(_subclasses(torch.nn.Module) - built)))
