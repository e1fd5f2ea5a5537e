"""Which statement of a changed file stands for which of the original: in its block, or wherever upstream moved it."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cached_property, lru_cache

from builder.patches.merge.independence import registered_by
from builder.patches.merge.python_file import DEFINITIONS, CannotMerge, PythonFile, Statement, likeness, shape
from builder.patches.merge.upstream_changes import OtherFiles

Pairs = dict[Statement, Statement]
_ALIKE = 0.5
# A shorter statement may stand somewhere else by chance.
_TOKENS_NEARBY = 3
_TOKENS_ELSEWHERE = 12
_TELLING_LINE = 12  # characters


def _squeezed(text: bytes) -> bytes:
    """With no comments and no layout."""
    return re.sub(rb"#.*", b"", text).translate(None, b" \t\r\n,()")


_squeezed_file = lru_cache(maxsize=4096)(_squeezed)  # each conflict searches the same files


def _key(statement: Statement) -> str:
    node = statement.node
    if isinstance(node, DEFINITIONS):
        return f"def {node.name}"
    return f"from {node.level} {node.module}" if isinstance(node, ast.ImportFrom) else shape(node)


def _subject(node: ast.AST) -> str | None:
    """What it assigns to, tests or calls."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return shape(node.value.func)
    return next((shape(getattr(node, field)) for field in ("targets", "target", "test") if hasattr(node, field)), None)


def _score(one: Statement, other: Statement) -> float:
    if type(one.node) is not type(other.node) or isinstance(one.node, (*DEFINITIONS, ast.Import, ast.ImportFrom)):
        return 0
    if registered_by(one.node) != registered_by(other.node):
        return 0
    subjects = [_subject(each.node) for each in (one, other)]
    if isinstance(one.node, ast.Return) or (subjects[0] and subjects[0] == subjects[1]):
        return 1 + likeness(one, other)
    return 0 if isinstance(one.node, ast.Assign | ast.AnnAssign) else likeness(one, other)


def _in_a_gap(old: Sequence[Statement], new: Sequence[Statement]) -> Pairs:
    scores = [(_score(one, other), -a, -b) for a, one in enumerate(old) for b, other in enumerate(new)]
    if not scores or (best := max(scores))[0] < _ALIKE:
        return {}
    a = -best[1]
    b = -best[2]
    return _in_a_gap(old[:a], new[:b]) | {old[a]: new[b]} | _in_a_gap(old[a + 1 :], new[b + 1 :])


def aligned(old: Sequence[Statement], new: Sequence[Statement]) -> Pairs:
    pairs: Pairs = {}
    keys = [list(map(_key, block)) for block in (old, new)]
    for operation, a, a_end, b, b_end in SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_opcodes():
        if operation == "equal":
            pairs |= dict(zip(old[a:a_end], new[b:b_end], strict=True))
        else:
            pairs |= _in_a_gap(old[a:a_end], new[b:b_end])
    counts = [Counter(each) for each in keys]
    for statement, key in zip(old, keys[0], strict=True):
        if isinstance(statement.node, DEFINITIONS) and counts[0][key] == counts[1][key] == 1:
            pairs[statement] = new[keys[1].index(key)]
    return pairs


class MoveFinder:
    """Finds the one place where upstream now has a statement that left its block."""

    def __init__(self, base: PythonFile, upstream: PythonFile, others: OtherFiles) -> None:
        self._base = base
        self._others = others
        self.files = {upstream.path: upstream}
        self._upstream = upstream
        self._old_files: dict[str, PythonFile] = {}
        self._found: dict[Statement, Statement | None] = {}

    @cached_property
    def _texts(self) -> dict[str, bytes]:
        paths = [path for path in self._others.changed() if path.endswith(".py") and path != self._upstream.path]
        return {path: _squeezed_file(self._others.new(path) or b"") for path in paths}

    def _elsewhere(self, may_hold: Callable[[bytes], bool]) -> Iterator[tuple[PythonFile, PythonFile]]:
        """Each such file as it was and as it is. Parsing is slow, so the text is asked first."""
        for path in (path for path, data in self._texts.items() if may_hold(data)):
            try:
                if path not in self.files:
                    self.files[path] = PythonFile(path, self._others.new(path) or b"")
                if path not in self._old_files:
                    self._old_files[path] = PythonFile(path, self._others.old(path) or b"")
                yield self._old_files[path], self.files[path]
            except CannotMerge:
                continue

    def _search(self, may_hold: Callable[[bytes], bool], is_it: Callable[[Statement], bool]) -> list[Statement]:
        """A definition that held such a statement before has not gained ours."""

        def gained(old: PythonFile, new: PythonFile) -> list[Statement]:
            had = {each.name for each in old.everything() if is_it(each)}
            return [each for each in new.everything() if is_it(each) and each.name not in had]

        near = gained(self._base, self._upstream)
        return near or [each for files in self._elsewhere(may_hold) for each in gained(*files)]

    def _definition(self, statement: Statement) -> list[Statement]:
        def is_it(other: Statement) -> bool:
            is_named = type(other.node) is type(statement.node) and other.node.name == statement.node.name
            return is_named and likeness(statement, other) >= _ALIKE

        word = b"class" if isinstance(statement.node, ast.ClassDef) else b"def"
        start = word + statement.node.name.encode()
        lines = set(map(_squeezed, statement.code.splitlines()))
        lines = {line for line in lines if len(line) > _TELLING_LINE} or lines

        def may_hold(data: bytes) -> bool:
            return start in data and sum(line in data for line in lines) >= _ALIKE * len(lines)

        found = self._search(may_hold, is_it)
        return [each for each in found if each.name == statement.name] or found

    def _same_statement(self, statement: Statement, own_function: Statement | None) -> list[Statement]:
        def is_it(other: Statement) -> bool:
            return type(other.node) is type(statement.node) and shape(other.node) == shape(statement.node)

        size = len(statement.tokens)
        scope = statement.scope
        if scope and sum(map(is_it, scope.inside())) > 1:
            return []
        if own_function and size >= _TOKENS_NEARBY and (found := list(filter(is_it, own_function.inside()))):
            return found
        is_alone = size >= _TOKENS_NEARBY and sum(map(is_it, self._base.everything())) == 1
        if is_alone and (found := list(filter(is_it, self._upstream.everything()))):
            return found
        text = _squeezed(statement.code)
        return self._search(lambda data: text in data, is_it) if size >= _TOKENS_ELSEWHERE else []

    def _by_itself(self, statement: Statement, own_function: Statement | None) -> Statement | None:
        if statement not in self._found:
            is_definition = isinstance(statement.node, DEFINITIONS)
            found = self._definition(statement) if is_definition else self._same_statement(statement, own_function)
            self._found[statement] = found[0] if len(found) == 1 else None
        return self._found[statement]

    def find(self, statement: Statement, own_function: Statement | None) -> Statement | None:
        """`own_function` is upstream's version of the definition that it was in."""
        if isinstance(statement.node, (*DEFINITIONS, ast.Import, ast.ImportFrom)):
            return self._by_itself(statement, None) if isinstance(statement.node, DEFINITIONS) else None
        if found := self._by_itself(statement, own_function):
            return found
        for neighbour, back in ((statement.previous, "next"), (statement.next, "previous")):
            beside: Statement | None = neighbour and getattr(self._by_itself(neighbour, own_function), back, None)
            if beside and _score(statement, beside) >= _ALIKE:
                return beside
        return None
