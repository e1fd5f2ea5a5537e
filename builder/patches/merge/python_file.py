"""A Python file that is edited as text and as a syntax tree at once, so that each can be checked against the other."""

import ast
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from builder.patches.merge.additions import parse_python
from builder.patches.parser import split_lines

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
TOKEN = re.compile(rb"#[^\n]*|\w+|[^\s\w,()]")
Text = bytes | Callable[[], bytes]  # the latter is taken from a file whose own edits are still to come


class CannotMerge(Exception):
    """Going on would be a guess."""


def _plain(tree: ast.AST) -> Any:
    """Without what only indenting or a linter changes: a docstring's spacing, and an `f` before a plain string."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str):
            node.value.value = " ".join(node.value.value.split())
        for field in ("msg", "value"):
            text = getattr(node, field, None)
            if isinstance(text, ast.JoinedStr) and [type(part) for part in text.values] == [ast.Constant]:
                setattr(node, field, ast.copy_location(text.values[0], text))
    return tree


def shape(node: Any) -> str:
    """Equal for code that differs only in layout and comments. It is that of the node as it was first asked."""
    if not isinstance(node, ast.AST):
        return repr(list(map(shape, node)) if isinstance(node, list) else node)
    if "shape" not in vars(node):
        vars(node)["shape"] = ast.dump(node)
    return str(vars(node)["shape"])


def blocks_of(node: ast.AST) -> list[str]:
    return [field for field in _BLOCKS if isinstance(getattr(node, field, None), list)]


def header_shape(node: ast.AST) -> str:
    fields = [value for field, value in ast.iter_fields(node) if field not in blocks_of(node)]
    return type(node).__name__ + shape(fields)


def indented(text: bytes, old: bytes, new: bytes) -> bytes:
    if old == new:
        return text
    return b"".join(new + line.removeprefix(old) if line.strip() else line for line in split_lines(text))


def _depth(text: bytes) -> int:
    line = text.lstrip(b"\r\n")
    return len(line) - len(line.lstrip()) if text.endswith(b"\n") else 0


class Statement:
    """With the comments and blank lines above it."""

    def __init__(self, file: "PythonFile", node: Any, block: list[Any], parent: "Statement | None") -> None:
        self.file = file
        self.node = node
        self.block = block
        self.parent = parent
        self.line: int = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())]) - 1
        self.end: int = node.end_lineno
        self.previous: Statement | None = None
        self.next: Statement | None = None
        self.children: dict[str, list[Statement]] = {}

    @property
    def start(self) -> int:
        start = self.line
        limit = self.previous.end if self.previous else 0
        while start > limit and self.file.lines[start - 1].strip()[:1] in (b"", b"#"):
            start -= 1
        return start if self.previous or self.parent else self.line  # a file's first comments are the file's

    @property
    def indent(self) -> bytes:
        before: bytes = self.file.lines[self.node.lineno - 1][: self.node.col_offset]
        if before.strip() or (self.next and self.next.line < self.end):  # as in `if x: y`, or `a; b`
            raise CannotMerge
        return before

    @property
    def scope(self) -> "Statement | None":
        parent = self.parent
        return parent if parent is None or isinstance(parent.node, DEFINITIONS) else parent.scope

    @property
    def name(self) -> str:
        """Of the definition that it is, or is in."""
        outer = self.scope.name if self.scope else ""
        return f"{outer}.{self.node.name}".lstrip(".") if isinstance(self.node, DEFINITIONS) else outer

    @property
    def code(self) -> bytes:
        return b"".join(self.file.lines[self.line : self.end])

    @property
    def tokens(self) -> list[bytes]:
        return [token for token in TOKEN.findall(self.code) if token[:1] != b"#"]

    def text(self, indent: bytes = b"", first: int | None = None, end: int | None = None) -> bytes:
        lines = (self.start if first is None else first, self.end if end is None else end)
        return indented(self.file.edited(*(self.file.offsets[line] for line in lines)), self.indent, indent)

    def inside(self) -> Iterator["Statement"]:
        for child in (child for block in self.children.values() for child in block):
            yield child
            yield from child.inside()


def likeness(one: Statement, other: Statement) -> float:
    """The share of pairs of tokens that they have in common."""
    a, b = (Counter(pairwise([b"", *each.tokens])) for each in (one, other))
    return 2 * (a & b).total() / (a.total() + b.total())


class PythonFile:
    def __init__(self, path: str, data: bytes) -> None:
        if (tree := parse_python(data)) is None:
            raise CannotMerge
        self.path = path
        self.tree = _plain(tree)
        self.data = data + (b"\n" if bool(data) and not data.endswith(b"\n") else b"")
        self.lines: list[bytes] = split_lines(self.data)
        self.offsets = [0, *accumulate(map(len, self.lines))]
        self.edits: list[tuple[int, int, Text]] = []
        self.top = self._statements(self.tree.body, None)

    def _statements(self, block: list[Any], parent: Statement | None) -> list[Statement]:
        statements = [Statement(self, node, block, parent) for node in block]
        for before, after in pairwise(statements):
            before.next = after
            after.previous = before
        for each in statements:
            fields = [field for field in blocks_of(each.node) if field != "cases"]  # these have no position
            each.children = {field: self._statements(getattr(each.node, field), each) for field in fields}
        return statements

    def everything(self) -> Iterator[Statement]:
        for statement in self.top:
            yield statement
            yield from statement.inside()

    def span(self, node: Any) -> tuple[int, int]:
        if not hasattr(node, "lineno"):
            raise CannotMerge
        return self.offsets[node.lineno - 1] + node.col_offset, self.offsets[node.end_lineno - 1] + node.end_col_offset

    def margin(self, node: Any) -> bytes:
        line: bytes = self.lines[node.lineno - 1]
        return line[: len(line) - len(line.lstrip())]

    def put_lines(self, first: int, end: int, text: Text) -> None:
        self.edits.append((self.offsets[first], self.offsets[end], text))

    def edited(self, start: int = -1, end: int = sys.maxsize) -> bytes:
        """What is added at either edge belongs to a neighbour. Of two additions at one place, the deeper comes first."""
        inside = [e for e in self.edits if start <= e[0] < end and start < e[1] <= end]
        own = [(first, last, text() if callable(text) else text) for first, last, text in inside]
        pieces = []
        start = max(start, 0)
        for first, last, text in sorted(own, key=lambda edit: (edit[0], edit[1], -_depth(edit[2]))):
            if first < start:
                raise CannotMerge
            pieces += [self.data[start:first], text]
            start = last
        return b"".join([*pieces, self.data[start:end]])

    def result(self) -> bytes:
        """The edited text, if it means what the edited tree does."""
        text = self.edited()
        if (tree := parse_python(text)) is None or ast.dump(_plain(tree)) != ast.dump(self.tree):
            raise CannotMerge
        return text


def parse_statements(text: bytes) -> list[Any]:
    try:
        return list(_plain(ast.parse(re.sub(rb"\A((\s*(#.*)?\n)*)elif\b", rb"\1if", text))).body)
    except (SyntaxError, ValueError, RecursionError):
        raise CannotMerge from None


def replace_in(block: list[Any], old: Sequence[Any], new: Sequence[Any]) -> None:
    if not all(node in block for node in old):
        raise CannotMerge
    block[block.index(old[0]) : block.index(old[-1]) + 1] = new
