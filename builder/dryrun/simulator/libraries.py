"""Imports as a ROCm image would answer them: its GPU libraries are recorded, and NVIDIA's are absent."""

import importlib.abc
import importlib.machinery
import re
import sys
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

from .recorder import KNOWN, named
from .reporting import CudaOnlyImport, here, state

# What upstream's docker/rocm.Dockerfile installs for the GPU.
RECORDED = frozenset(
    (
        *("aiter", "triton", "triton_kernels", "sgl_kernel", "tilelang", "flydsl", "torchao", "amdsmi", "mori"),
        "fast_hadamard_transform",
    )
)
_SLOW_TO_IMPORT = "aiter.ops.flydsl.gemm_kernels"  # it lists its kernels for 15 s, and holds no lookup
_AITER_COMPILED = re.compile(r"csrc|module_\w+")
_CUDA_ONLY = re.compile(
    r"(deep_gemm|deep_ep|flashinfer|flash_attn|flash_mla|cuda|cutlass|quack|pynvml|nvidia|nvshmem|humming|tokenspeed"
    r"|sgl_fa\d|sgl_nvidia|fmha_sm\d+)(_\w+)?"
)
# By a function's or a class's name, wherever in sglang it is: files move from release to release, and names stay.
hooks: dict[str, Callable[[Any], Any]] = {}


class _RecordedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and f"{self.__name__}.{name}" not in KNOWN:
            raise AttributeError(name)
        return named(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A submodule hides the function of the same name, which the real package exports."""
        return named(self.__name__)(*args, **kwargs)


class _HookingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for name in hooks.keys() & vars(module).keys():
            if getattr(vars(module)[name], "__module__", None) == module.__name__:
                setattr(module, name, hooks[name](vars(module)[name]))


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        top = name.partition(".")[0]
        if top in state.job["packages"] and name != _SLOW_TO_IMPORT:
            return self._hooked(name, path or [state.job["packages"][top].rpartition("/")[0]])
        if top in RECORDED or ("aiter" in state.job["packages"] and _AITER_COMPILED.fullmatch(top)):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        if _CUDA_ONLY.fullmatch(top):
            return self._cuda_only(name, top)
        return None

    def _hooked(self, name: str, search: Sequence[str]) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, search)
        if spec and spec.origin and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _HookingLoader(name, spec.origin)
        return spec

    def _cuda_only(self, name: str, top: str) -> Any:
        if sys._getframe(3).f_code.co_name == "find_spec":  # only asked whether it is there
            return None
        if name != top or [top, here().file] in state.job["pretend"]:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        raise CudaOnlyImport(f"No module named {top!r}", name=top)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _RecordedModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for name in [name for name in sys.modules if name.partition(".")[0] in RECORDED]:
        del sys.modules[name]  # torch has imported the real Triton, where there is one
    target = SimpleNamespace(backend="hip", arch=state.job["gpu"]["arch"], warp_size=64)
    KNOWN.update(
        {
            "triton.__version__": "3.6.0",
            "triton.cdiv": lambda x, y: (x + y - 1) // y,
            "triton.next_power_of_2": lambda n: 1 << max(int(n) - 1, 0).bit_length(),
            "triton.runtime.driver.active.get_current_target": lambda: target,
            "flydsl.__version__": "99",  # later than any that aiter asks for
            "flydsl.utils.smem_allocator.SMEM_CAPACITY_MAP": {"gfx942": 64 << 10, "gfx950": 160 << 10},
            "tilelang.__version__": "0.1.8",
            "torchao.__version__": "0.9.0",
        }
    )
