"""Imports as a ROCm image would answer them: its GPU libraries are recorded, and NVIDIA's are absent."""

import importlib.abc
import importlib.machinery
import os
import re
import sys
from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

from .aiter_source import meta_folder
from .blame import CudaOnlyImport, step_over
from .events import GPU_LIBRARIES, RECORDED_TRITON
from .hooks import HookingLoader
from .made_up import Substitute
from .recorder import KNOWN, named
from .state import state

# The first lists its kernels for 15 s, and holds no lookup. The others talk to ranks that are not there.
_RECORDED_IN_AITER = re.compile(r"aiter\.(ops\.flydsl\.gemm_kernels|dist\.device_communicators\.\w+)")
_CUDA_ONLY = re.compile(
    r"(deep_gemm|deep_ep|flashinfer|flash_attn|flash_mla|cuda|cutlass|quack|pynvml|nvidia|nvshmem|humming|tokenspeed"
    r"|sgl_fa\d|sgl_nvidia|fmha_sm\d+)(_\w+)?"
)


def is_recorded(top: str) -> bool:
    return top in GPU_LIBRARIES and top not in state.job["packages"] and top not in state.job["absent"]


class RecordedModule(ModuleType, Substitute):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and f"{self.__name__}.{name}" not in KNOWN:
            raise AttributeError(name)
        return named(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A submodule hides the function of the same name, which the real package exports."""
        return named(self.__name__)(*args, **kwargs)


def _folder_with(top: str) -> str | None:
    """Of the packages that we hook. aiter imports its csrc/, and the files of two of its folders, by bare names."""
    packages: dict[str, str] = state.job["packages"]
    if top in ("sglang", "aiter") and top in packages:
        return os.path.dirname(packages[top])
    if "aiter" in packages and top == "csrc":
        return str(meta_folder())
    if "aiter" not in packages:
        return None
    own = (f"{packages['aiter']}/jit/utils", f"{meta_folder()}/csrc/opus_gemm")
    searched = [folder for folder in map(os.path.normpath, sys.path) if folder in own]
    return next((folder for folder in searched if os.path.isfile(f"{folder}/{top}.py")), None)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        top = name.partition(".")[0]
        if is_recorded(top) or _RECORDED_IN_AITER.fullmatch(name):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        if folder := _folder_with(top):
            return self._hooked(name, path or [folder])
        if _CUDA_ONLY.fullmatch(top):
            return self._cuda_only(name, top)
        return None

    def _hooked(self, name: str, search: Sequence[str]) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, search)
        if spec and spec.origin and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = HookingLoader(name, spec.origin)
        return spec

    def _cuda_only(self, name: str, top: str) -> Any:
        if sys._getframe(3).f_code.co_name == "find_spec":  # only asked whether it is there
            return None
        error = CudaOnlyImport(f"No module named {top!r}", name=top)
        if name != top or step_over(error):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        raise error

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return RecordedModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def triton_properties() -> dict[str, Any]:
    gpu = state.job["gpu"]
    return {
        "arch": gpu["arch"],
        "max_shared_mem": gpu["lds"],
        "multiprocessor_count": gpu["compute_units"],
        "warpSize": 64,
    }


def forget_the_recorded() -> None:
    for name in [name for name in sys.modules if is_recorded(name.partition(".")[0])]:
        del sys.modules[name]


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    forget_the_recorded()  # torch has imported the real Triton, where there is one
    target = SimpleNamespace(backend="hip", arch=state.job["gpu"]["arch"], warp_size=64)
    KNOWN.update(
        {
            "triton.__version__": RECORDED_TRITON,
            "triton.cdiv": lambda x, y: (x + y - 1) // y,
            "triton.next_power_of_2": lambda n: 1 << max(int(n) - 1, 0).bit_length(),
            "triton.runtime.driver.active.get_current_target": lambda: target,
            "triton.runtime.driver.active.utils.get_device_properties": lambda *_: triton_properties(),
            "triton.constexpr_function": lambda function: function,
            "flydsl.__version__": "99",  # later than any that aiter asks for
            "flydsl.utils.smem_allocator.SMEM_CAPACITY_MAP": {"gfx942": 64 << 10, "gfx950": 160 << 10},
            "tilelang.__version__": "0.1.8",
            "torchao.__version__": "0.9.0",
        }
    )
