"""aiter's compiled functions. Its own wrappers run up to the kernel, and its own shape rules give the result."""

import enum
import functools
import importlib
import inspect
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from . import aiter_asm, made_up
from .aiter_source import meta_folder, sources_of
from .blame import LackingType
from .events import NotChecked
from .hooks import hooks
from .recorder import Unknown
from .reporting import emit
from .state import state

# aiter's jit/core.py defines it for a GPU that has the type.
_FP4_GUARD = "defined(__Float4_e2m1fn_x2)"
before_a_kernel: list[Callable[[], None]] = []


class _CompiledEnum(enum.Enum):
    def __index__(self) -> int:
        return int(self.value)


@functools.cache
def _enum(name: str) -> Any:
    """One of the compiled module's enums, from the header that it is compiled from."""
    for header in meta_folder().glob("csrc/include/*.h"):
        text = re.sub(r"//.*", "", header.read_text(encoding="utf-8", errors="replace"))
        if body := re.search(rf"enum class {name}\b[^{{;]*{{([^}}]*)}}", text):
            members = {}
            value = -1
            for member, given in re.findall(r"(\w+)\s*(?:=\s*(-?\d+))?\s*(?:,|$)", body[1].strip()):
                members[member] = value = int(given) if given else value + 1
            return _CompiledEnum(name, members)  # type: ignore[call-arg]
    raise FileNotFoundError(f"aiter's csrc/include has no enum {name}")


class _CompiledModule(ModuleType, made_up.Substitute):
    def __getattr__(self, name: str) -> Any:
        if re.match("__|k[A-Z]", name):  # aiter compares a C++ constant with its own only if there is one
            raise AttributeError(name)
        return Unknown()


@functools.cache
def _is_built_without_fp4(module: str, name: str) -> bool:
    texts = [file.read_text(encoding="utf-8", errors="replace") for file in sources_of(module)]
    return any(_FP4_GUARD in text and re.search(rf"\b{name}\b", text) for text in texts)


def _check_types(module: str, name: str, values: list[Any]) -> None:
    gpu = state.job["gpu"]
    if gpu["has_fp4"] or not any(isinstance(each, torch.Tensor) and "float4" in str(each.dtype) for each in values):
        return
    if _is_built_without_fp4(module, name):
        raise LackingType(
            f"{gpu['arch']} has no FP4: aiter's {name} gets a tensor of that type, and is built without it"
        )
    emit(NotChecked(f"whether aiter's {name} takes FP4 on {gpu['arch']}, which cannot multiply in it"))


def _result(stub: Callable[..., Any], shape_rule: Callable[..., Any] | None, args: Any, kwargs: Any) -> Any:
    try:
        result = (shape_rule or stub)(*args, **kwargs)
    except Exception:  # the rule is for torch.compile, and a server may never run it
        return Unknown()
    if result is None and stub.__annotations__.get("return") not in (None, "None"):
        return Unknown()
    return made_up.mark(result, made_up.VALUES)


def _compile_ops(original: Callable[..., Any]) -> Callable[..., Any]:
    def compile_ops(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        options = inspect.signature(original).bind(*args, **kwargs).arguments
        module = options.pop("_md_name")
        uses_ctypes = options.pop("ffi_type", None) == "ctypes"

        def decorator(stub: Callable[..., Any]) -> Callable[..., Any]:
            name = options.get("fc_name") or stub.__name__
            if stub.__name__ == f"_{name}" and name[0].isupper():
                return lambda *_: next(iter(_enum(name)))
            if name in ("get_padded_m", "getPaddedM"):  # the caller copies tables/gemm_padding.py here
                padded_m: Callable[..., Any] = importlib.import_module(".gemm_padding", __package__).padded_m
                return padded_m
            wrapper = original(module, **options)(stub)
            vars(stub)["arg_checked"] = True  # against the compiled module's docstring
            choose_kernel = aiter_asm.chooser(original.__globals__, module, name, stub, uses_ctypes)

            @functools.wraps(wrapper)
            def compiled(*args: Any, **kwargs: Any) -> Any:
                for step in before_a_kernel:
                    step()
                wrapper(*args, **kwargs)
                _check_types(module, name, [*args, *kwargs.values()])
                choose_kernel(args, kwargs)
                made_up.note_kernel(args, kwargs)
                return _result(stub, options.get("gen_fake"), args, kwargs)

            vars(compiled)["declared_as"] = stub
            return compiled

        return decorator

    return compile_ops


def _torch_compile_guard(original: Callable[..., Any]) -> Callable[..., Any]:
    """Its wrapper takes any arguments, and hides the signature."""

    def torch_compile_guard(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        def decorator(function: Callable[..., Any]) -> Any:
            wrapper = original(*args, **kwargs)(function)
            wrapper.declared_as = function
            return wrapper

        return decorator

    return torch_compile_guard


def _not_here(_: Any) -> Callable[..., Any]:
    def build(name: str, *_: Any, **__: Any) -> None:
        raise OSError(f"a dry run does not build {name}")

    return build


def install() -> None:
    hooks.update(compile_ops=_compile_ops, torch_compile_guard=_torch_compile_guard, build_module=_not_here)
    hooks["get_module"] = lambda _: _CompiledModule
    hooks["compile_template_op"] = lambda _: lambda *_, **__: Unknown()
    hooks["_get_pci_chip_id"] = lambda _: lambda *_: 0  # it tells an MI308X from the rest
