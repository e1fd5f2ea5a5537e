"""The names that merged Python uses and does not define, and bringing their imports along."""

import ast
import builtins
import re
import symtable
import warnings
from collections.abc import Iterator, Mapping
from functools import lru_cache

from builder.patches.merge.additions import parse_python
from builder.patches.merge.independence import bound_names
from builder.patches.merge.python_file import IMPORTS, CannotMerge
from builder.patches.parser import split_lines

_ALWAYS_THERE = {*vars(builtins), "__file__", "__path__", "__annotations__", "__builtins__"}


def _scopes(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    yield table
    for child in table.get_children():
        yield from _scopes(child)


@lru_cache(maxsize=8)
def undefined_names(source: bytes) -> frozenset[str] | None:
    """None if it is not Python. The compiler's own table of symbols is used, which is many times quicker than a linter."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            top = symtable.symtable(source.decode("utf-8-sig"), "merged", "exec")
    except (SyntaxError, ValueError, RecursionError):
        return None
    used: set[str] = set()
    bound: set[str] = set()
    for scope in _scopes(top):
        for symbol in (each for each in scope.get_symbols() if scope is top or each.is_global()):
            is_bound = symbol.is_assigned() or symbol.is_imported() or symbol.is_parameter()
            (bound if is_bound else used).add(symbol.get_name())
    return frozenset(used - bound - _ALWAYS_THERE)


def newly_undefined(merged: bytes, *sides: bytes) -> list[str] | None:
    """None where the merge no longer parses, although its sides do."""
    if (found := undefined_names(merged)) is not None and not found:
        return []
    known = [undefined_names(side) for side in sides]
    if None in known:
        return []
    return None if found is None else sorted(found.difference(*filter(None, known)))


def lacks_attributes(merged: bytes, before: bytes, base: bytes | None) -> bool:
    """Whether the patch's lines use a `self.NAME` that their new home knows nothing of.

    In the file that they were written for, whose `base` is given, that holds only for a name that upstream took out.
    """

    def used(source: bytes) -> set[bytes]:
        return set(re.findall(rb"\bself\.(\w+)", source))

    made = rb"\bself\.(\w+)(?:: [^=\n]+)? = |\bdef (\w+)|^    (\w+)(?::| =)|hasattr\(self, .(\w+)"
    lacking = used(merged) - used(before) - {b"".join(found) for found in re.findall(made, merged, re.MULTILINE)}
    return bool(lacking if base is None else lacking & used(base))


def _with_import(target: bytes, line: bytes) -> bytes:
    if (tree := parse_python(target)) is None:
        raise CannotMerge
    top = [node for node in tree.body if isinstance(node, IMPORTS)] or tree.body[: bool(ast.get_docstring(tree))]
    lines = split_lines(target)
    place = (top[-1].end_lineno or 0) if top else 0
    return b"".join([*lines[:place], line, *lines[place:]])


def _lines_of(node: ast.stmt) -> slice:
    return slice(min(part.lineno for part in [node, *getattr(node, "decorator_list", ())]) - 1, node.end_lineno)


def _without(name: str, source: bytes, base: bytes) -> bytes:
    """Less the patch's own import or helper of that name, if all that used it has moved away."""
    word = re.compile(rb"\b%s\b" % re.escape(name.encode()))
    if word.search(base) or len(word.findall(source)) != 1 or not (tree := parse_python(source)):
        return source
    lines = split_lines(source)
    for node in (node for node in tree.body if list(bound_names(node)) == [name]):
        del lines[_lines_of(node)]
    return b"".join(lines)


def _source_of(name: str, patch: bytes, base: bytes, *, is_same_folder: bool) -> bytes:
    """The import that gave the patch this name, or the helper that the patch itself defines."""
    own, old = ((parse_python(data) or ast.Module([], [])).body for data in (patch, base))
    is_own = not any(name in bound_names(node) for node in old)
    for node in own:
        if isinstance(node, IMPORTS) and (is_same_folder or not getattr(node, "level", 0)):
            node.names = [alias for alias in node.names if (alias.asname or alias.name).partition(".")[0] == name]
            if node.names:
                return ast.unparse(node).encode() + b"\n"
        elif is_own and isinstance(node, ast.FunctionDef | ast.Assign) and name in bound_names(node):
            return b"\n\n" + b"".join(split_lines(patch)[_lines_of(node)])
    raise CannotMerge


def with_needed_names(
    path: str, base: bytes, patch: bytes, before: Mapping[str, bytes], merged: Mapping[str, bytes], notes: list[str]
) -> dict[str, bytes]:
    """`merged` has the files that got the patch's lines, and `before` has them without."""
    files = dict(merged)
    for name in files:
        while lacking := newly_undefined(files[name], before[name], patch):
            is_same_folder = name.rpartition("/")[0] == path.rpartition("/")[0]
            source = _source_of(lacking[0], patch, base, is_same_folder=is_same_folder)
            if name == path and _is_used_by_upstream_alone(lacking[0], base, patch):
                raise CannotMerge
            files[name] = _with_import(files[name], source)
            if name == path:
                notes.append(f"{name}: upstream dropped the import of {lacking[0]}, and the patch needs it")
            elif path in files:
                files[path] = _without(lacking[0], files[path], base + before[path])
    return files


def _is_used_by_upstream_alone(name: str, base: bytes, patch: bytes) -> bool:
    return patch.count(name.encode()) <= base.count(name.encode())
