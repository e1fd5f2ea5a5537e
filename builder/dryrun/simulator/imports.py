"""sglang's imports of its GPU libraries, each held against what that library has."""

import builtins
import importlib.machinery
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from . import aiter_calls, libraries
from .blame import Refused, is_our_fault, step_over, unmet
from .declarations import Declarations
from .events import ImportCaught, Need, NotChecked
from .recorder import listeners, named
from .reporting import emit, here, in_a_line
from .state import in_sglang, state
from .statements import imported_together

_import = builtins.__import__
_declared: dict[str, Declarations] = {}


def _lacks(error: ImportError, need: Need, importer: FrameType) -> None:
    if step_over(unmet(error, need)):
        return
    state.not_imported |= {(importer.f_code.co_filename, name): need for name in imported_together(importer)}
    emit(ImportCaught(need, here()))
    raise error


def _objection(module: ModuleType, name: str) -> str | None:
    top = module.__name__.partition(".")[0]
    if not isinstance(module, libraries.RecordedModule):
        return None if hasattr(module, name) else f"cannot import name {name!r} from {module.__name__!r}"
    return _declared[top].objection_to(Need(module.__name__, name))


def _record_instead(name: str, error: Exception) -> None:
    traceback.print_exception(error)
    if "aiter" not in sys.modules:  # the package itself fails, and would at each import
        name = "aiter"
        del state.job["packages"]["aiter"]
        libraries.forget_the_recorded()
    emit(NotChecked(f"the names, calls and limits of {name}: it cannot be imported here: {in_a_line(error)}"))


def _module_for(name: str, names: Sequence[str], importer: FrameType) -> ModuleType:
    top = name.partition(".")[0]
    try:
        if libraries.is_recorded(top) and not _declared[top].has_module(name):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return _import(name, None, None, names, 0)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            _lacks(error, Need(name, names[0] if names else ""), importer)
        elif is_our_fault(error):
            _record_instead(name, error)
        else:
            raise
        return libraries.RecordedModule(name if names else top)


def _checked_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    top = name.partition(".")[0]
    if level or top not in _declared or "*" in (fromlist or ()) or not in_sglang(sys._getframe(1).f_code.co_filename):
        return _import(name, globals, locals, fromlist, level)
    importer = sys._getframe(1)
    names = list(fromlist or ())
    module = _module_for(name, names, importer)
    stand_ins = {}
    for wanted in names if name in sys.modules else ():
        if objection := _objection(module, wanted):
            _lacks(ImportError(objection, name=name), Need(name, wanted), importer)
            stand_ins[wanted] = named(f"{name}.{wanted}")
    if isinstance(module, libraries.RecordedModule):
        return module
    return aiter_calls.WatchedModule(module, stand_ins)


def _bind(path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A call of a recorded function, against the signature in its library's source."""
    module, _, name = path.rpartition(".")
    declarations = _declared.get(path.partition(".")[0])
    if declarations and declarations.has_module(module) and declarations.find(module, name):
        need = Need(module, name, len(args), list(kwargs))
        if objection := declarations.objection_to(need):
            raise unmet(Refused(f"TypeError: {objection}"), need)


def _declarations_in(parent: Path) -> Declarations:
    def read(path: str) -> bytes | None:
        return (parent / path).read_bytes() if (parent / path).is_file() else None

    def has_other_module(path: str) -> bool:
        suffixes = importlib.machinery.EXTENSION_SUFFIXES
        return (parent / path).is_dir() or any((parent / f"{path}{suffix}").exists() for suffix in suffixes)

    return Declarations(read, has_other_module)


def install() -> None:
    _declared.update({name: _declarations_in(Path(parent)) for name, parent in state.job["declared"].items()})
    if "aiter" in state.job["packages"]:  # for those of its modules that are recorded
        _declared["aiter"] = _declarations_in(Path(state.job["packages"]["aiter"]).parent)
    listeners.insert(0, _bind)
    builtins.__import__ = _checked_import
