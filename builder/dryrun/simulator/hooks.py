"""Where we step into sglang's and aiter's code, and which of those places a release no longer has."""

import importlib.machinery
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from .events import NotChecked
from .reporting import emit
from .state import state

# By a function's or a class's name, wherever in the package it is: files move from release to release, and names stay.
hooks: dict[str, Callable[[Any], Any]] = {}
# What goes unseen without a hook. The other hooks only ease the way, and an error shows where one is missed.
_SEEN_THROUGH = {
    "sglang": {
        "prepare_server_args": "the flags",
        "_initialize_model": "the model's layers and its weights",
        "DefaultModelLoader": "loading the weights",
        "DummyModelLoader": "the model's passes",
        "Scheduler": "the requests",
        "AttentionBackend": "the attention backend's kernels",
        "QuarkConfig": "the names on the exclude list",
        "load_jit": "the JIT kernels that are called",
        "get_moe_configs": "Triton's MoE configs",
        "get_config_file_name": "Triton's MoE configs",
        "get_batch_sizes_to_capture": "the largest decode batch",
        "SamplingBatchInfo": "sampling under speculation",
    },
    "aiter": {"compile_ops": "aiter's compiled functions", "TunedGemm": "the keys of the bf16 GEMMs"},
}
_applied: set[str] = set()


class HookingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for name in hooks.keys() & vars(module).keys():
            if getattr(vars(module)[name], "__module__", None) == module.__name__:
                setattr(module, name, hooks[name](vars(module)[name]))
                _applied.add(name)


def sglangs(name: str) -> Any:
    """A class, from whichever of the imported modules defines it in this release."""
    for module in [module for key, module in list(sys.modules.items()) if key.startswith("sglang.")]:
        if getattr(found := vars(module).get(name), "__module__", None) == module.__name__:
            return found
    raise NotImplementedError(f"this sglang has no {name}")


def report_the_missing() -> None:
    """A hook that was not applied may be in a module that this model does not import."""
    if state.job.get("until") != "served":
        return
    for package, root in state.job["packages"].items():
        missing = {name: what for name, what in _SEEN_THROUGH.get(package, {}).items() if name not in _applied}
        definition = re.compile(rb"\n(?:def|class) (%b)\b" % "|".join(missing).encode())
        for file in Path(root).rglob("*.py") if missing else ():
            for name in definition.findall(file.read_bytes()):
                missing.pop(name.decode(), None)
        for name, what in missing.items():
            emit(NotChecked(f"{what}: this {package} has no {name}, through which a dry run sees that"))
