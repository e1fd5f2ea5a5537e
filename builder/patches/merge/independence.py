"""Whether statements that both sides added at one spot can stand together, in either order."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from builder.patches.merge.python_file import DEFINITIONS, Statement, likeness, shape

_ALIKE = 0.4  # then upstream has probably made the same change in its own way
_JUMPS = (ast.Return, ast.Break, ast.Continue, ast.Yield, ast.YieldFrom)


def bound_names(node: Any) -> dict[str, str]:
    """For an import or a declaration: each name, with what it stands for."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        source = f"{getattr(node, 'level', '')}{getattr(node, 'module', '')}"
        return {alias.asname or alias.name: f"{source} {alias.name}" for alias in node.names}
    if isinstance(node, DEFINITIONS):
        return {node.name: shape(node)}
    if isinstance(node, ast.Assign):
        targets = node.targets
    elif isinstance(node, ast.AnnAssign):
        targets = [node.target]
    else:
        targets = []
    return {target.id: shape(node) for target in targets if isinstance(target, ast.Name)}


def registered_by(node: Any) -> tuple[str, object] | None:
    """As `parser.add_argument("--name", …)` does."""
    call = node.value if isinstance(node, ast.Expr) else None
    if isinstance(call, ast.Call) and call.args and isinstance(call.args[0], ast.Constant) and call.keywords:
        return shape(call.func), call.args[0].value
    return None


def _changed_by(node: ast.AST) -> Iterator[str]:
    for part in ast.walk(node):
        if isinstance(getattr(part, "ctx", None), ast.Store | ast.Del):
            yield ast.unparse(part.value if isinstance(part, ast.Subscript) else part)
        elif isinstance(part, ast.Expr):  # a method that is called for its effect
            call = part.value.value if isinstance(part.value, ast.Await) else part.value
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
                yield ast.unparse(call.func.value)


def _mentioned_by(node: ast.AST) -> set[str]:
    return {ast.unparse(part) for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute)}


def _commute(one: Statement, other: Statement) -> bool:
    a = one.node
    b = other.node
    if (first := registered_by(a)) and (second := registered_by(b)) and first[0] == second[0]:
        return first != second
    if likeness(one, other) >= _ALIKE or any(isinstance(part, _JUMPS) for node in (a, b) for part in ast.walk(node)):
        return False
    return not ({*_changed_by(a)} & _mentioned_by(b) | {*_changed_by(b)} & _mentioned_by(a)) - {"logger"}


def are_independent(ours: Sequence[Statement], theirs: Sequence[Statement]) -> bool:
    return all(_commute(one, other) for one in ours for other in theirs)
