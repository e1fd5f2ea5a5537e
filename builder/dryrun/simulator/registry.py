"""sglang's model registry, importing only the model that is asked for.

The real one imports hundreds, which is slow, and swallows the import error of the one that matters.
"""

import importlib
import pkgutil
import re
from pathlib import Path
from typing import Any

from .hooks import hooks
from .state import state

_PACKAGE = "sglang.srt.models"
_ENTRY = re.compile(r"^EntryClass\b[^=\n]*= *([\[(][^\])]*|\w+)", re.MULTILINE)


def _entries(module: str) -> dict[str, Any]:
    entry = getattr(importlib.import_module(module), "EntryClass", [])
    return {model.__name__: model for model in (entry if isinstance(entry, list) else [entry])}


def _listed() -> dict[str, Any]:
    models: dict[str, Any] = {}
    for file in sorted(Path(state.job["packages"]["sglang"], "srt", "models").glob("*.py")):
        text = file.read_text(encoding="utf-8")
        module = f"{_PACKAGE}.{file.stem}"
        if entry := _ENTRY.search(text):
            models |= dict.fromkeys(re.findall(r"\w+", re.sub("#.*", "", entry[1])), module)
        elif "EntryClass" in text and state.job["architecture"] in text:
            models |= _entries(module)
    return models


def _importing_on_demand(registry: Any) -> Any:
    resolve = registry.resolve_model_cls

    def resolve_model_cls(architectures: Any) -> tuple[Any, str]:
        model, name = resolve(architectures)
        return _entries(model)[name] if isinstance(model, str) else model, name

    registry.models = _listed() | registry.models
    registry.resolve_model_cls = resolve_model_cls
    return registry


def install() -> None:
    modules_in = pkgutil.iter_modules
    pkgutil.iter_modules = lambda path=None, prefix="": (
        iter(()) if prefix == f"{_PACKAGE}." else modules_in(path, prefix)
    )
    hooks["ModelRegistry"] = _importing_on_demand
