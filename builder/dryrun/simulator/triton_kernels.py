"""Real Triton with the simulated GPU as its target. A launch is bound, perhaps compiled, and never run."""

import os
import re
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from . import made_up
from .blame import Refused, described, resting_on
from .events import KernelCompiled, NotChecked
from .libraries import triton_properties
from .recorder import Unknown, is_unknown
from .reporting import emit
from .state import state
from .statements import sglang_survives

_tuning: list[Any] = []  # the autotuner, while it has another config to try


class _Driver(made_up.Substitute):
    def __init__(self, target: Any) -> None:
        self._target = target
        self.utils = SimpleNamespace(get_device_properties=lambda *_: triton_properties())

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, *_: Any) -> int:
        return 0

    def get_benchmarker(self) -> Any:
        return None


def _last_words(error: BaseException) -> str:
    """A compile error quotes the kernel's source above its cause, once for each function on the way."""
    while error.__cause__:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    return re.sub(r"\s+", " ", f"{type(error).__name__}: {text}")[:400]


def _about(name: str) -> str:
    return f"{name} for {state.job['gpu']['arch']}, with Triton {triton.__version__},"


def _load(kernel: Any) -> None:
    """A compile succeeds whatever the kernel's LDS. Only the driver would refuse it."""
    needed = kernel.metadata.shared
    if needed > (available := state.job["gpu"]["lds"]):
        raise Refused(f"{_about(kernel.name)} needs {needed} bytes of LDS, and the GPU has {available}")
    emit(KernelCompiled(kernel.name, kernel.hash[:16], needed, triton.__version__))


def _compile(run: Any, function: Any, args: Any, kwargs: Any) -> None:
    with resting_on(*args, *kwargs.values()):
        try:
            kernel = run(function, *args, **{**kwargs, "warmup": True})
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise Refused(f"{_about(function.__name__)} does not compile: {_last_words(error)}") from None
        if kernel is not None:
            _load(kernel)


def _launcher_of(kernel: Any, grid: Any) -> Any:
    """For a kernel that its caller has compiled by itself."""

    def launch(*args: Any, **kwargs: Any) -> None:
        made_up.note_kernel(args, kwargs)
        try:
            _load(kernel)
        except Refused as error:
            emit(replace(described(error), kernel=kernel.name))

    return launch


def _launching_nothing(run: Any) -> Any:
    def launch(function: Any, *args: Any, **kwargs: Any) -> Any:
        made_up.note_kernel(args, kwargs)
        if is_unknown([*args, *kwargs.values()]):
            if state.job["compiles"] and not state.has_failed:
                emit(NotChecked(f"the compile of {function.__name__}: some of its arguments are not known"))
            return Unknown()
        try:
            _compile(run, function, args, kwargs)
        except Refused as error:
            if _tuning or sglang_survives(error):
                raise
            # The pass goes on, so that every kernel is compiled.
            emit(replace(described(error), kernel=function.__name__))
        return Unknown()

    return launch


def _first_config_that_compiles(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """The autotuner passes over a config that does not fit, so a kernel fails only if all do."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    configs = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
    for config in configs:
        _tuning[:] = [] if config is configs[-1] else [tuner]
        try:
            tuner.best_config = config
            return tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        except Refused:
            continue
        finally:
            _tuning.clear()
    return Unknown()


def install() -> None:
    if not state.job["bakes"]:
        os.environ["TRITON_CACHE_DIR"] = os.path.join(state.job["kernel_cache"] or os.getcwd(), "triton")
    triton.runtime.driver.set_active(_Driver(GPUTarget("hip", state.job["gpu"]["arch"], 64)))
    triton.JITFunction.run = _launching_nothing(triton.JITFunction.run)
    triton.compiler.CompiledKernel.__getitem__ = _launcher_of
    triton.runtime.Autotuner.run = _first_config_that_compiles
    if not state.job["compiles"]:
        triton.knobs.runtime.jit_cache_hook = lambda **_: True  # Triton's own way to skip a compile
