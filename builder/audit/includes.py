"""Following a JIT kernel's includes and preprocessor conditions, as a ROCm build would."""

import ast
import operator
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from builder.proofs.hip import CUDA_ONLY_HEADER, rocm_defines

KERNEL_SUFFIXES = (".cuh", ".cu")
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w+)((?:\\\n|[^\n])*)", re.MULTILINE)
_COMPILER_DEFINES = {
    "__HIPCC__": "1",
    "__HIP__": "1",
    "__clang__": "1",
    "__HIP_DEVICE_COMPILE__": "1",
    "__AMDGCN__": "1",
    "__cplusplus": "202002",
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.USub: operator.neg,
    ast.Invert: operator.not_,
}
_CONDITIONALS = ("if", "ifdef", "ifndef", "elif", "else", "endif")
_MAX_DEPTH = 100


class _Branch(NamedTuple):
    """Of an #if that is open."""

    is_active: bool
    is_decided: bool  # no later #elif or #else can be taken


@dataclass(frozen=True)
class CudaInclude:
    header: str
    file: str  # from the JIT folder
    line: int


def _value(node: ast.expr) -> int:
    if isinstance(node, ast.BoolOp):
        return (all if isinstance(node.op, ast.And) else any)(map(_value, node.values))
    if isinstance(node, ast.UnaryOp):
        return int(_OPERATORS[type(node.op)](_value(node.operand)))
    if isinstance(node, ast.BinOp):
        return int(_OPERATORS[type(node.op)](_value(node.left), _value(node.right)))
    if isinstance(node, ast.Compare):
        return int(_OPERATORS[type(node.ops[0])](_value(node.left), _value(node.comparators[0])))
    return int(ast.literal_eval(node))


def _decides_headers(directives: list[tuple[int, str, str]], start: int) -> bool:
    """Whether anything is included or defined between a condition and its #endif."""
    depth = 1
    for _, word, _ in directives[start + 1 :]:
        depth += word.startswith("if") - (word == "endif")
        if not depth or word in ("include", "define", "undef"):
            return bool(depth)
    return False


class IncludeScanner:
    def __init__(self, read: Callable[[str], bytes | None], gpu: str) -> None:
        self._read = read
        self._start = {**_COMPILER_DEFINES, f"__{gpu}__": "1", **{d.partition("=")[0]: "1" for d in rocm_defines(gpu)}}
        self._directives: dict[str, list[tuple[int, str, str]] | None] = {}
        self.not_understood: set[str] = set()

    def _directives_of(self, file: str) -> list[tuple[int, str, str]] | None:
        if file not in self._directives:
            data = self._read(file)
            text = (data or b"").decode(errors="replace").replace("\r\n", "\n")
            text = _COMMENT_OR_STRING.sub(lambda m: m[0] if m[0][0] == '"' else "\n" * m[0].count("\n"), text)
            found = [
                (text.count("\n", 0, m.start()) + 1, m[1], m[2].replace("\\\n", " ").strip())
                for m in _DIRECTIVE.finditer(text)
            ]
            self._directives[file] = None if data is None else found
        return self._directives[file]

    def _holds(self, condition: str, defines: dict[str, str], where: str | None) -> bool:
        text = re.sub(
            r"defined\s*(?:\(\s*(\w+)\s*\)|\s(\w+))", lambda m: str(int((m[1] or m[2]) in defines)), condition
        )
        text = re.sub(
            r'__has_include\s*\(\s*[<"]([^>"]+)[>"]\s*\)',
            lambda m: str(int(not CUDA_ONLY_HEADER.fullmatch(m[1]))),
            text,
        )
        for _ in range(8):
            text = re.sub(r"\b[A-Za-z_]\w*", lambda m: f"({defines.get(m[0]) or int(m[0] == 'true')})", text)
        text = re.sub(r"!(?!=)", "~", re.sub(r"(?<=\d)[uUlL]+", "", text)).replace("&&", " and ").replace("||", " or ")
        try:
            return bool(_value(ast.parse(text.strip(), mode="eval").body))
        except (SyntaxError, ValueError, KeyError, ArithmeticError, TypeError):
            if where:
                self.not_understood.add(f"{where}: #if {condition}")
            return False

    def scan(self, kernel: str) -> tuple[list[CudaInclude], set[str]]:
        """The CUDA-only headers that the kernel reaches, and all of sglang's files that it is made of."""
        found: list[CudaInclude] = []
        seen: set[str] = set()
        self._visit(kernel, dict(self._start), seen, found, 0)
        return found, seen

    def _visit(self, file: str, defines: dict[str, str], seen: set[str], found: list[CudaInclude], depth: int) -> None:
        if file in seen or depth > _MAX_DEPTH:
            return
        seen.add(file)
        branches: list[_Branch] = []
        directives = self._directives_of(file) or []
        for place, (line, word, rest) in enumerate(directives):
            if word in _CONDITIONALS:
                where = f"{file}:{line}" if word in ("if", "elif") and _decides_headers(directives, place) else None
                self._follow_conditional(branches, word, rest, defines, where)
            elif not all(branch.is_active for branch in branches):
                continue
            elif word == "define" and (macro := re.match(r"(\w+)(\(.*?\))?\s*(.*)", rest)):
                defines[macro[1]] = macro[3]
            elif word == "undef":
                defines.pop(rest, None)
            elif word == "include" and (named := re.match(r'([<"])([^>"]+)', rest)):
                if own := self._own_header(named[2], file, is_quoted=named[1] == '"'):
                    self._visit(own, defines, seen, found, depth + 1)
                elif CUDA_ONLY_HEADER.fullmatch(named[2]):
                    found.append(CudaInclude(named[2], file, line))

    def _follow_conditional(
        self, branches: list[_Branch], word: str, rest: str, defines: dict[str, str], where: str | None
    ) -> None:
        if word in ("if", "ifdef", "ifndef"):
            condition = {"if": rest, "ifdef": f"defined({rest})", "ifndef": f"!defined({rest})"}[word]
            is_reached = all(branch.is_active for branch in branches)
            holds = is_reached and self._holds(condition, defines, where)
            branches.append(_Branch(holds, is_decided=holds or not is_reached))
        elif word == "endif":
            del branches[-1:]
        elif branches:
            was_decided = branches[-1].is_decided
            holds = not was_decided and (word == "else" or self._holds(rest, defines, where))
            branches[-1] = _Branch(holds, is_decided=holds or was_decided)

    def _own_header(self, name: str, includer: str, *, is_quoted: bool) -> str | None:
        folders = [posixpath.dirname(includer), "include"] if is_quoted else ["include"]
        paths = (posixpath.normpath(f"{folder}/{name}") for folder in folders)
        return next((path for path in paths if self._directives_of(path) is not None), None)
