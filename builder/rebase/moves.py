"""Following a Python function that upstream moved to another file."""

import ast
import builtins
import difflib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from builder.patching.parser import split_lines
from builder.rebase.additions import merge_additions, parse_python

# How much of a function's text must survive for another to count as the same one.
_SAME_FUNCTION = 0.6

Reader = Callable[[str], bytes | None]


@dataclass(frozen=True)
class Function:
    name: str  # with its class, for a method
    start: int
    end: int
    indent: bytes
    text: bytes  # without the indent


class _Stuck(Exception):
    pass


def _functions(source: bytes | None) -> dict[str, Function]:
    """Functions and methods by name, less any name that stands twice."""
    tree, lines = parse_python(source or b""), split_lines(source or b"")
    found: list[Function] = []
    for outer in tree.body if tree else ():
        is_class = isinstance(outer, ast.ClassDef)
        for node in outer.body if isinstance(outer, ast.ClassDef) else [outer]:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                start, end = min(part.lineno for part in [node, *node.decorator_list]) - 1, node.end_lineno or 0
                indent = lines[node.lineno - 1][: node.col_offset]
                text = b"".join(line.removeprefix(indent) for line in lines[start:end])
                found.append(
                    Function(
                        f"{getattr(outer, 'name', '')}.{node.name}" if is_class else node.name, start, end, indent, text
                    )
                )
    names = [function.name for function in found]
    return {function.name: function for function in found if names.count(function.name) == 1}


def _replaced(source: bytes, function: Function, text: bytes) -> bytes:
    lines = split_lines(source)
    indented = [function.indent + line if line.strip() else line for line in split_lines(text)]
    return b"".join([*lines[: function.start], *indented, *lines[function.end :]])


def _likeness(one: Function, other: Function | None) -> float:
    return difflib.SequenceMatcher(None, one.text.split(), other.text.split(), autojunk=False).ratio() if other else 0


def _new_home(function: Function, candidates: Iterable[str], old: Reader, new: Reader) -> tuple[str, Function]:
    """The one file that gained a function of this name and nearly this text."""
    short = function.name.rpartition(".")[2]
    homes = [
        (path, found)
        for path in candidates
        if re.search(rb"def\s+%s\b" % re.escape(short.encode()), source := new(path) or b"")
        for found in _functions(source).values()
        if found.name.rpartition(".")[2] == short
        and _likeness(function, found) >= _SAME_FUNCTION
        and found.name not in _functions(old(path))
    ]
    homes = [home for home in homes if home[1].name == function.name] or homes
    if len(homes) != 1:
        raise _Stuck
    return homes[0]


def _bindings(tree: ast.Module) -> dict[str, ast.stmt]:
    """The top-level statement that binds each global name."""
    bound: dict[str, ast.stmt] = {}
    for statement in tree.body:
        is_definition = isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        for node in [statement] if is_definition else ast.walk(statement):
            if isinstance(node, ast.alias):
                bound[(node.asname or node.name).partition(".")[0]] = statement
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                bound[node.id] = statement
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                bound[node.name] = statement
    return bound


def _free_names(text: bytes) -> set[str]:
    tree = parse_python(text)
    if tree is None:
        raise _Stuck
    nodes = list(ast.walk(tree))
    read = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    local = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    local |= {str(getattr(node, key, None)).partition(".")[0] for node in nodes for key in ("arg", "name", "asname")}
    return read - local - set(vars(builtins))


def _with_needed_names(target: bytes, needed: set[str], base: bytes, patch: bytes) -> tuple[bytes, bytes]:
    """Bring what the patch's lines use along: its imports are copied, and helpers that it added are moved."""
    while True:
        trees = [tree for text in (target, base, patch) if (tree := parse_python(text))]
        if len(trees) != 3:
            raise _Stuck
        lacking = sorted(needed - _bindings(trees[0]).keys())
        if not lacking:
            return target, patch
        name, statement = lacking[0], _bindings(trees[2]).get(lacking[0])
        lines, patch_lines = split_lines(target), split_lines(patch)
        top = [node for node in trees[0].body if isinstance(node, ast.Import | ast.ImportFrom)] or trees[0].body[
            : bool(ast.get_docstring(trees[0]))
        ]
        place = top[-1].end_lineno or 0 if top else 0
        is_ours = name not in _bindings(trees[1])
        if isinstance(statement, ast.Import) or (isinstance(statement, ast.ImportFrom) and not statement.level):
            is_alone = len(statement.names) == 1
            statement.names = [
                alias for alias in statement.names if (alias.asname or alias.name).partition(".")[0] == name
            ]
            lines.insert(place, ast.unparse(statement).encode() + b"\n")
            start, end = statement.lineno - 1, statement.end_lineno or 0
            is_ours = is_ours and is_alone
        elif isinstance(statement, ast.FunctionDef | ast.Assign) and is_ours:
            start, end = (
                min(n.lineno for n in [statement, *getattr(statement, "decorator_list", [])]) - 1,
                statement.end_lineno or 0,
            )
            text = b"".join(patch_lines[start:end])
            lines.insert(place, b"\n\n" + text)
            needed = needed | _free_names(text)
        else:
            raise _Stuck
        target, without = b"".join(lines), b"".join([*patch_lines[:start], *patch_lines[end:]])
        if is_ours and not re.search(rb"\b%s\b" % name.encode(), without):
            patch = without


def _same_code(one: bytes, other: bytes) -> bool:
    return [line for line in split_lines(one) if line.strip()] == [line for line in split_lines(other) if line.strip()]


def merge_moved_functions(
    path: str, base: bytes, upstream: bytes | None, patch: bytes, candidates: Iterable[str], old: Reader, new: Reader
) -> tuple[dict[str, bytes | None], list[str]] | None:
    """New contents for this file and for the functions' new homes, with a note on each move."""
    before, theirs = _functions(base), _functions(upstream)
    changed = [name for name, ours in _functions(patch).items() if name in before and ours.text != before[name].text]
    moved = [name for name in changed if _likeness(before[name], theirs.get(name)) < _SAME_FUNCTION]
    others = [candidate for candidate in candidates if candidate != path and candidate.endswith(".py")]
    files: dict[str, bytes | None] = {}
    notes = []
    try:
        for name in moved:
            home, found = _new_home(before[name], others, old, lambda file: files.get(file) or new(file))
            ours = _functions(patch)[name]
            merged = merge_additions(home, before[name].text, found.text, ours.text)
            if merged is None:
                raise _Stuck
            needed = _free_names(merged[0]) - _free_names(found.text)
            target = _replaced(files.get(home) or new(home) or b"", found, merged[0])
            files[home], patch = _with_needed_names(target, needed, base, _replaced(patch, ours, before[name].text))
            notes.append(f"{name} moved from {path} to {home}")
    except _Stuck:
        return None
    if not moved:
        return None
    if _same_code(base, patch):
        return {**files, path: upstream}, notes
    rest = merge_additions(path, base, upstream, patch) if upstream is not None else None
    return ({**files, path: rest[0]}, notes) if rest and parse_python(rest[0]) else None
