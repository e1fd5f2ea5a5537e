"""What a package's source declares, read without running it. Both sides import this module."""

import ast
import inspect
from collections.abc import Callable, Iterator

from .events import Need

_Parameter = inspect.Parameter
# Stands for a name that may be there, and of which no more can be said.
_OPAQUE: ast.stmt = ast.Pass()


def _top_level(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """With those under an `if`, a `try` or a `with`, whichever branch is taken."""
    for statement in statements:
        yield statement
        if isinstance(statement, ast.If | ast.Try | ast.With):
            handlers = [line for handler in getattr(statement, "handlers", ()) for line in handler.body]
            others = [*getattr(statement, "orelse", ()), *getattr(statement, "finalbody", ())]
            yield from _top_level([*statement.body, *handlers, *others])


def _assigns(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.Import):
        return any((alias.asname or alias.name.partition(".")[0]) == name for alias in statement.names)
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return False
    stored = [node for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    return any(node.id == name for node in stored)


def signature_of(function: ast.FunctionDef) -> inspect.Signature:
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    required = len(positional) - len(arguments.defaults)
    parameters = [
        _Parameter(each.arg, _Parameter.POSITIONAL_OR_KEYWORD, default=_Parameter.empty if place < required else None)
        for place, each in enumerate(positional)
    ]
    if arguments.vararg:
        parameters.append(_Parameter(arguments.vararg.arg, _Parameter.VAR_POSITIONAL))
    for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parameters.append(_Parameter(each.arg, _Parameter.KEYWORD_ONLY, default=None if default else _Parameter.empty))
    if arguments.kwarg:
        parameters.append(_Parameter(arguments.kwarg.arg, _Parameter.VAR_KEYWORD))
    return inspect.Signature(parameters)


class Declarations:
    """Paths are from the package's parent. What the source does not show is taken to be there."""

    def __init__(self, read: Callable[[str], bytes | None], has_other_module: Callable[[str], bool]) -> None:
        self._read = read
        self._has_other_module = has_other_module  # a folder with no __init__.py, or a compiled module
        self._parsed: dict[str, list[ast.stmt]] = {}

    def _source(self, module: str) -> tuple[bytes, str] | None:
        """With the package that its relative imports start from."""
        path = module.replace(".", "/")
        if (source := self._read(f"{path}/__init__.py")) is not None:
            return source, module
        if (source := self._read(f"{path}.py")) is not None:
            return source, module.rpartition(".")[0]
        return None

    def has_module(self, module: str) -> bool:
        return self._source(module) is not None or self._has_other_module(module.replace(".", "/"))

    def find(self, module: str, name: str, passed: tuple[str, ...] = ()) -> list[ast.stmt]:
        """Each statement that may define the name."""
        if f"{module}.{name}" in passed:
            return []
        found = self._source(module)
        if found is None:
            return [_OPAQUE] if passed or self.has_module(module) else []
        source, package = found
        if any(word in source for word in (b"\ndef __getattr__", b"globals()[", b"globals().update")):
            fallback = [_OPAQUE]
        else:
            fallback = [_OPAQUE] if self.has_module(f"{module}.{name}") else []
        if name.encode() not in source and b"import *" not in source:
            return fallback
        if module not in self._parsed:
            try:
                self._parsed[module] = list(_top_level(ast.parse(source).body))
            except SyntaxError:
                return [_OPAQUE]
        passed = (*passed, f"{module}.{name}")
        definitions = [each for line in self._parsed[module] for each in self._defined_by(line, package, name, passed)]
        return definitions or fallback

    def _defined_by(self, statement: ast.stmt, package: str, name: str, passed: tuple[str, ...]) -> list[ast.stmt]:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            return [statement] if statement.name == name else []
        if not isinstance(statement, ast.ImportFrom):
            return [_OPAQUE] if _assigns(statement, name) else []
        base = [package.rsplit(".", statement.level - 1)[0]] if statement.level else []
        origin = ".".join([*base, *filter(None, [statement.module])])
        for alias in statement.names:
            if alias.name == "*":
                return self.find(origin, name, passed)
            if (alias.asname or alias.name) == name:
                return self.find(origin, alias.name, passed) or [_OPAQUE]
        return []

    def objection_to(self, need: Need) -> str | None:
        """Python's own words for it, or None if the source meets the need."""
        if not self.has_module(need.module):
            return f"No module named {need.module!r}"
        if not need.name:
            return None
        definitions = self.find(need.module, need.name)
        if not definitions:
            return f"cannot import name {need.name!r} from {need.module!r}"
        objection = None
        for definition in definitions:
            if need.positional is None or not isinstance(definition, ast.FunctionDef):
                return None
            try:
                signature_of(definition).bind(*range(need.positional), **dict.fromkeys(need.keywords))
            except TypeError as error:
                objection = f"{need.name}(): {error}"
            else:
                return None
        return objection
