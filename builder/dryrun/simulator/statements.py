"""What the source says about a running frame: the values in its statement, and whether it catches an error."""

import ast
import functools
import inspect
import linecache
import re
from collections.abc import Iterator
from types import FrameType
from typing import Any

from .reporting import callers
from .state import in_sglang

_ENDS_THE_SERVER = re.compile(r"send_signal|\bkill|\bexit\(")
_ABSENT = object()


@functools.cache
def _module(filename: str) -> ast.AST:
    return ast.parse("".join(linecache.getlines(filename)))


def _spans(node: ast.AST, line: int) -> bool:
    return bool(getattr(node, "lineno", line) <= line <= getattr(node, "end_lineno", line))


def _enclosing(frame: FrameType, line: int) -> list[Any]:
    """The statements around the line within its function, from the outside in."""
    chain: list[Any] = [_module(frame.f_code.co_filename)]
    while True:
        children = (node for node in ast.iter_child_nodes(chain[-1]) if isinstance(node, ast.stmt | ast.ExceptHandler))
        inner = next((node for node in children if _spans(node, line)), None)
        if inner is None:
            return chain
        chain = [inner] if isinstance(inner, ast.FunctionDef | ast.AsyncFunctionDef) else [*chain, inner]


def statement_of(frame: FrameType) -> ast.AST:
    statement: ast.AST = _enclosing(frame, frame.f_lineno)[-1]
    return statement


def imported_together(frame: FrameType) -> list[str]:
    """The names that the frame's `try` imports. After one import fails, the rest are not reached either."""
    chain = _enclosing(frame, frame.f_lineno)
    block = next((node for node in reversed(chain) if isinstance(node, ast.Try)), chain[-1])
    return [node.asname or node.name for node in ast.walk(block) if isinstance(node, ast.alias)]


def _value_of(node: ast.AST, frame: FrameType) -> Any:
    """Of a name or a chain of attributes. No property runs."""
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id, _ABSENT))
    if isinstance(node, ast.Attribute) and (owner := _value_of(node.value, frame)) is not _ABSENT:
        return inspect.getattr_static(owner, node.attr, _ABSENT)
    return _ABSENT


def operands(frame: FrameType, line: int) -> Iterator[tuple[str, Any]]:
    """The text and value of each name in the statement, and in the test of the `if` that leads to a `raise`."""
    *outer, statement = _enclosing(frame, line)
    parts = [node for node in ast.iter_child_nodes(statement) if isinstance(node, ast.expr | ast.withitem)]
    if isinstance(statement, ast.Raise):
        parts += [node.test for node in outer if isinstance(node, ast.If)]
    nodes = [node for part in parts for node in ast.walk(part)]
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    for node in nodes:
        is_read = isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load)
        if is_read and node not in called and (value := _value_of(node, frame)) is not _ABSENT:
            yield ast.unparse(node), value


def _names(kinds: ast.AST | None, error: BaseException) -> bool:
    if kinds is None:
        return True
    return not {kind.__name__ for kind in type(error).__mro__}.isdisjoint(re.findall(r"\w+", ast.unparse(kinds)))


def _survives(frame: FrameType, line: int, error: BaseException) -> bool:
    """Whether the frame would catch the error at this line, and might go on."""
    for node in reversed(_enclosing(frame, line)):
        if isinstance(node, ast.With):
            if any("suppress(" in ast.unparse(item) and _names(item, error) for item in node.items):
                return True
        elif isinstance(node, ast.Try) and any(_spans(statement, line) for statement in node.body):
            handler = next((each for each in node.handlers if _names(each.type, error)), None)
            if handler and not any(isinstance(statement, ast.Raise) for statement in handler.body):
                return not _ENDS_THE_SERVER.search(ast.unparse(handler))
    return False


def sglang_survives(error: BaseException) -> bool:
    """If the error were raised here and now."""
    return any(_survives(frame, line, error) for frame, line in callers() if in_sglang(frame.f_code.co_filename))
