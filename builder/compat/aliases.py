"""Makes the old names of `moved.MOVED` importable. An old module is the very object of the new one."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from builder.compat.moved import MOVED

_OLD_MODULES = {f"builder.{old.partition(':')[0]}" for old in MOVED}


def _add_old_names(module: ModuleType, old_module: str) -> None:
    def look_up(name: str) -> object:
        old = old_module.removeprefix("builder.")
        if f"{old}.{name}" in MOVED:  # `from PACKAGE import MODULE` would look under the package's new name
            return import_module(f"{old_module}.{name}")
        home, _, new_name = MOVED.get(f"{old}:{name}", "").partition(":")
        if not home:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"builder.{home}"), new_name)

    vars(module)["__getattr__"] = look_up


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if new_name := MOVED.get(self.name.removeprefix("builder.")):
            module = sys.modules[self.name] = import_module(f"builder.{new_name}")
        else:
            super().exec_module(module)
        _add_old_names(module, self.name)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _OLD_MODULES:
            return None
        if name.removeprefix("builder.") in MOVED:
            return ModuleSpec(name, _Loader(name, ""))
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
