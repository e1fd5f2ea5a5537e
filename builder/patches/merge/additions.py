"""Merging where both sides added an import, an entry, a branch or a function at one spot.

The text is joined first. It is accepted only if the syntax trees then show that each side's additions,
and nothing else, were made to the other, and that no name, key or condition now stands twice.
"""

import ast
import difflib
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tomli

from builder.patches.merge.text_merge import ConflictHunk, merge_texts
from builder.patches.parser import split_lines

_KINDS: dict[type, str] = {
    **dict.fromkeys((ast.Import, ast.ImportFrom, ast.alias), "an import"),
    **dict.fromkeys((ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef), "a definition"),
    **dict.fromkeys((ast.If, ast.match_case, ast.ExceptHandler), "a branch"),
}
# These mean the same whatever upstream did to the lines around them.
_SELF_CONTAINED = {"an import", "a definition"}
_C_SUFFIXES = (".h", ".hpp", ".c", ".cc", ".cpp", ".cu", ".cuh", ".hip")
_TOKEN = re.compile(rb"\"[^\"\n]*\"|'[^'\n]*'|[\w.]+|\s+|.", re.DOTALL)
# The product of the sizes, which the diff's time follows. A larger clash is left to the merge by statement.
_MAX_TOKEN_DIFF = 3000**2

Addition = tuple[str, str, str]  # the enclosing definitions, the kind, and the node


class _NotAnAddition(Exception):
    pass


def parse_python(text: bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(text, "merged", "exec", dont_inherit=True)
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return None


def _insertions(base: Sequence[bytes], changed: Sequence[bytes]) -> dict[int, list[bytes]] | None:
    """What was inserted before each position of the base; None if anything was also removed."""
    added: dict[int, list[bytes]] = {}
    for operation, position, _, start, end in difflib.SequenceMatcher(
        None, base, changed, autojunk=False
    ).get_opcodes():
        if operation == "insert":
            added[position] = list(changed[start:end])
        elif operation != "equal":
            return None
    return added


def _interleave(clash: ConflictHunk, split: Callable[[bytes], list[bytes]]) -> bytes | None:
    base = split(clash.base)
    theirs = _insertions(base, split(clash.upstream))
    ours = _insertions(base, split(clash.patch))
    if theirs is None or ours is None:
        return None
    joined = []
    for position in range(len(base) + 1):
        first = theirs.get(position, [])
        second = ours.get(position, [])
        joined += [*first, *([] if second == first else second), *base[position : position + 1]]
    return b"".join(joined)


def _without_repeated_imports(clash: ConflictHunk) -> ConflictHunk:
    there = {line for line in split_lines(clash.upstream) if re.match(rb"\s*(import |from [^(]*$|#\s*include)", line)}
    fresh = (line for line in split_lines(clash.patch) if line not in there or line in split_lines(clash.base))
    return ConflictHunk(clash.upstream, clash.base, b"".join(fresh))


def _join(clash: ConflictHunk) -> bytes | None:
    if clash.base and clash.patch.endswith(clash.base) and not clash.upstream.endswith(clash.base):
        beside = clash.patch.removesuffix(clash.base) + clash.upstream
    else:
        beside = clash.upstream + clash.patch.removeprefix(clash.base) if clash.patch.startswith(clash.base) else b""
    joined = _interleave(clash, split_lines)
    if not joined and len(clash.base) * max(len(clash.upstream), len(clash.patch)) <= _MAX_TOKEN_DIFF:
        joined = _interleave(clash, _TOKEN.findall)
    return joined or beside or None


def _lists_of(node: ast.AST) -> dict[str, Any]:
    """A node's fields, with a dict's entries and an if's chain of branches each as one list."""
    if isinstance(node, ast.Dict):
        return {
            "elts": [
                ast.Tuple([key or ast.Constant(...), value]) for key, value in zip(node.keys, node.values, strict=True)
            ]
        }
    if isinstance(node, ast.If):
        branches = []
        rest = [node]
        while len(rest) == 1 and isinstance(rest[0], ast.If):
            branches.append(ast.match_case(ast.MatchAs(), rest[0].test, rest[0].body))
            rest = rest[0].orelse  # type: ignore[assignment]
        return {"branches": branches, "orelse": rest}
    return dict(ast.iter_fields(node))


def _added(old: Any, new: Any, scope: str, field: str = "") -> list[Addition]:
    if isinstance(old, list) and isinstance(new, list):
        return _added_to_list(old, new, scope, field)
    if isinstance(old, ast.AST) and type(old) is type(new):
        if isinstance(old, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            inner = f"{scope}.{old.name}"
        else:
            inner = scope
        fields = _lists_of(new)
        return [added for name, value in _lists_of(old).items() for added in _added(value, fields[name], inner, name)]
    if old != new:
        raise _NotAnAddition
    return []


def _dump(node: Any) -> str:
    return ast.dump(node) if isinstance(node, ast.AST) else repr(node)


def _added_to_list(old: list[Any], new: list[Any], scope: str, field: str) -> list[Addition]:
    found: list[Addition] = []
    matcher = difflib.SequenceMatcher(None, list(map(_dump, old)), list(map(_dump, new)), autojunk=False)
    for operation, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        pending = old[old_start:old_end] if operation != "equal" else []
        for node in new[new_start:new_end] if operation != "equal" else []:
            try:
                if not pending:
                    raise _NotAnAddition
                found += _added(pending[0], node, scope)
                del pending[0]
            except _NotAnAddition:
                found.append(
                    (scope, _KINDS.get(type(node), "an entry" if field in ("elts", "keywords") else ""), _dump(node))
                )
        if pending:
            raise _NotAnAddition
    return found


def _additions(old: ast.Module, new: ast.Module) -> Counter[Addition] | None:
    try:
        return Counter(_added(old, new, ""))
    except _NotAnAddition:
        return None


def _claims(item: Any, field: str) -> Iterator[str]:
    """The names, keys or conditions that an item of a list takes for itself."""
    if isinstance(item, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield item.name
    elif isinstance(item, ast.Import | ast.ImportFrom):
        yield from (alias.asname or alias.name for alias in item.names)
    elif isinstance(item, ast.Assign):
        yield from (target.id for target in item.targets if isinstance(target, ast.Name))
    elif isinstance(item, ast.match_case):
        yield _dump(item.pattern) + _dump(item.guard)
    elif isinstance(item, ast.If):
        yield _dump(ast.MatchAs()) + _dump(item.test)
    elif isinstance(item, ast.ExceptHandler):
        yield _dump(item.type)
    elif field == "elts":
        yield _dump(item.elts[0] if isinstance(item, ast.Tuple) and not hasattr(item, "lineno") else item)


def _repeats(tree: ast.Module) -> Counter[str]:
    repeats: Counter[str] = Counter()
    for node in ast.walk(tree):
        for field, items in _lists_of(node).items():
            claims = Counter(
                claim for item in (items if isinstance(items, list) else ()) for claim in _claims(item, field)
            )
            repeats.update({claim: count - 1 for claim, count in claims.items() if count > 1})
    return repeats


def _check_python(base: bytes, upstream: bytes, patch: bytes, merged: bytes) -> str | None:
    trees = [tree for text in (base, upstream, patch, merged) if (tree := parse_python(text))]
    if len(trees) != 4:
        return None
    ours = _additions(trees[0], trees[2])
    theirs = _additions(trees[0], trees[1])
    kinds = {kind for _, kind, _ in ours or ()}
    gained = _additions(trees[1], trees[3])
    if not ours or "" in kinds or gained is None or gained not in (ours, ours - (theirs or Counter())):
        return None
    if theirs is None and not kinds <= _SELF_CONTAINED:
        return None
    if _repeats(trees[3]) - (_repeats(trees[1]) | _repeats(trees[2])):
        return None
    return " and ".join(sorted(kinds))


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) != len(pairs):
        raise ValueError("a key stands twice")
    return dict(pairs)


def _check_data(path: str, clashes: list[ConflictHunk], merged: bytes) -> str | None:
    if any(_interleave(clash, split_lines) is None for clash in clashes):
        return None
    try:
        json.loads(merged, object_pairs_hook=_unique_keys) if path.endswith(".json") else tomli.loads(merged.decode())
    except ValueError:
        return None
    return "an entry"


def _check_includes(clashes: list[ConflictHunk]) -> str | None:
    lines = [line for clash in clashes for line in split_lines(clash.upstream + clash.patch)]
    only_includes = all(re.fullmatch(rb'\s*(#\s*include\s*[<"][^>"]+[>"])?\s*(//.*\s*)?', line) for line in lines)
    return "an include" if only_includes and not any(clash.base for clash in clashes) else None


def merge_additions(path: str, base: bytes, upstream: bytes, patch: bytes) -> tuple[bytes, str] | None:
    """The merged text and what the patch added at the shared spots; that is empty where git needed no help."""
    parts = merge_texts(base, upstream, patch)
    if parts is None:
        return None
    clashes = [part for part in parts if isinstance(part, ConflictHunk)]
    joined = {clash: _join(_without_repeated_imports(clash)) for clash in clashes}
    if None in joined.values():
        return None

    def text(choose: Callable[[ConflictHunk], bytes | None]) -> bytes:
        return b"".join(choose(part) or b"" if isinstance(part, ConflictHunk) else part for part in parts)

    merged = text(joined.get)
    kind: str | None = None
    if not clashes:
        kind = ""
    elif path.endswith((".py", ".pyi")):
        kind = _check_python(text(lambda c: c.base), text(lambda c: c.upstream), text(lambda c: c.patch), merged)
    elif path.endswith((".json", ".toml")):
        kind = _check_data(path, clashes, merged)
    elif path.endswith(_C_SUFFIXES):
        kind = _check_includes(clashes)
    return None if kind is None else (merged, kind)
