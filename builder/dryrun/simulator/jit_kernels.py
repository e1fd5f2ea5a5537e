"""The kernels of sglang's JIT. A call is recorded, perhaps compiled, and never loaded."""

import importlib
from collections.abc import Callable
from typing import Any

from .events import JitKernelCompiled, JitKernelLoaded, NotChecked
from .recorder import Unknown
from .reporting import emit, here
from .state import state
from .statements import sglang_survives

_with_made_up_values: list[str] = []  # the arguments of the template that is about to be loaded


def _cause_in(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines()]
    return next((line for line in lines if "error:" in line), f"{type(error).__name__}: {' '.join(lines)}")[-300:]


def _compile(load: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> None:
    module = "_".join(["sgl_kernel_jit", *map(str, args)])
    if _with_made_up_values:
        emit(NotChecked(f"the compile of {module}: some of its arguments are not known"))
        return
    try:
        for name in ("tvm_ffi", "tvm_ffi.cpp.extension"):  # loading it would need ROCm's driver
            importlib.import_module(name).load_module = lambda *_, **__: Unknown()  # type: ignore[attr-defined]
        load(*args, **options)
    except Exception as error:
        emit(JitKernelCompiled(module, _cause_in(error)))
    else:
        emit(JitKernelCompiled(module))


def loading_nothing(load: Callable[..., Any]) -> Callable[..., Any]:
    def load_jit(*args: Any, **options: Any) -> Any:
        wrappers = [pair[-1] for pair in options.get("cuda_wrappers") or ()]
        emit(JitKernelLoaded(list(options.get("cuda_files") or ()), wrappers, here(), sglang_survives(RuntimeError())))
        if state.job["bakes"]:
            _compile(load, args, options)
        _with_made_up_values.clear()
        return Unknown()

    return load_jit


def with_any_value(make: Callable[..., Any]) -> Callable[..., Any]:
    """For a template's argument that is not known. Such a kernel is not compiled."""

    def make_cpp_args(*args: Any) -> Any:
        made = make(*(1 if isinstance(value, Unknown) else value for value in args))
        _with_made_up_values[:] = made if any(isinstance(value, Unknown) for value in args) else ()
        return made

    return make_cpp_args
