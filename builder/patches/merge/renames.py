"""Seeing through upstream's renaming of a local name, by renaming it in the other two versions first."""

import ast
from collections import defaultdict
from difflib import SequenceMatcher

from builder.patches.merge.python_file import PythonFile, Statement

_EQUAL_TOKENS = 3


def _functions(file: PythonFile) -> dict[str, Statement]:
    return {s.name: s for s in file.everything() if isinstance(s.node, ast.FunctionDef | ast.AsyncFunctionDef)}


def _uses(function: Statement) -> list[tuple[ast.Name | ast.arg, str]]:
    nodes = (node for node in ast.walk(function.node) if isinstance(node, ast.Name | ast.arg))
    return [(node, node.id if isinstance(node, ast.Name) else node.arg) for node in nodes]


def _own_names(function: Statement, other: Statement) -> set[bytes]:
    """Its local names that the other does not have."""
    bound = {name for node, name in _uses(function) if not isinstance(getattr(node, "ctx", None), ast.Load)}
    return {name.encode() for name in bound - {name for _, name in _uses(other)}}


def _renamed_in(old: Statement, new: Statement) -> dict[str, str]:
    gone = _own_names(old, new)
    fresh = _own_names(new, old)
    if not (gone and fresh):
        return {}
    before = old.tokens
    after = new.tokens
    masked = [[b"" if token in names else token for token in side] for side, names in ((before, gone), (after, fresh))]
    votes: dict[bytes, list[bytes]] = defaultdict(list)
    for a, b, size in SequenceMatcher(None, masked[0], masked[1], autojunk=False).get_matching_blocks():
        for was, now in zip(before[a : a + size], after[b : b + size], strict=True) if size >= _EQUAL_TOKENS else ():
            if was in gone:
                votes[was].append(now)
    # Each use must have become the same new name.
    sure = {was: now[0] for was, now in votes.items() if len(set(now)) == 1 and len(now) == before.count(was)}
    return {was.decode(): now.decode() for was, now in sure.items() if list(sure.values()).count(now) == 1}


def with_upstreams_names(base: PythonFile, upstream: PythonFile, patch: PythonFile) -> list[str]:
    """Edits the text of `base` and `patch`, in the functions that the patch changes. Returns a note for each name."""
    theirs = _functions(upstream)
    ours = _functions(patch)
    notes = []
    for name, old in _functions(base).items():
        is_nested = old.scope and not isinstance(old.scope.node, ast.ClassDef)
        if is_nested or name not in theirs or name not in ours or old.code in (ours[name].code, theirs[name].code):
            continue
        for was, now in _renamed_in(old, theirs[name]).items():
            if now in (used for _, used in _uses(ours[name])):
                continue
            notes.append(f"upstream renamed {was} to {now} in {name}, and the patch follows")
            for function in (old, ours[name]):
                for start in (function.file.span(node)[0] for node, used in _uses(function) if used == was):
                    if function.file.data.startswith(was.encode(), start):
                        function.file.edits.append((start, start + len(was.encode()), now.encode()))
    return notes
