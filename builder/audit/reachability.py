"""Which JIT kernels a model's code can reach on ROCm.

Names are followed from the model's classes through functions, classes and imports. A branch is left out
only when it is certain not to run on ROCm with these settings; what depends on run-time flags stays in.
"""

import ast
import operator
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

_OFF = re.compile(
    r"_?is_(cuda|npu|xpu|cpu|musa|mps|hpu|blackwell\w*|hopper\w*|sm\d+\w*|flashinfer\w*|cuda_available|arch_support_pdl)(_runtime)?"
    r"|_?(is_cpu_amx_available|cpu_has_amx_support|ENABLE_JIT_DEEPGEMM|use_intel_amx_backend)"
)
_ON = re.compile(r"_?(is_hip(_runtime)?|use_aiter|is_cuda_alike)")
# Code for NVIDIA's libraries, and features that a server has only when its arguments ask for them.
_NOT_IN_USE = re.compile(r"flashinfer|trtllm|cutlass|deepgemm|marlin|modelopt|nvfp4|modelslim|megamoe|lora(?!rank)")
# These build and drive every model, so through them all of sglang would count as this model's code.
_CALLERS_OF_MODELS = ("sglang.srt.managers.", "sglang.srt.speculative.", "sglang.srt.model_executor.model_runner")
_SERVER_ARGS = re.compile(r"server_args|^get_\w+\(\)")
_OTHER_PLATFORMS = re.compile(r"forward_\w*(npu|xpu|cpu|musa|hpu)")
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

Symbol = tuple[str, str]  # module, name


@dataclass(frozen=True)
class RunFacts:
    """What a dry run saw. A name of a module or a class is MODULE:NAME, and a call is as the source writes it."""

    switches: dict[str, bool] = field(default_factory=dict)
    arguments: dict[str, bool] = field(default_factory=dict)  # the server's, as resolved
    not_built: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ReachSettings:
    draft_steps: int
    unset_keys: list[str]  # optional config keys that this model lacks
    server_args: str
    observed: RunFacts = field(default_factory=RunFacts)


@dataclass
class _Module:
    name: str
    is_package: bool
    definitions: dict[str, list[ast.stmt]] = field(default_factory=dict)
    imports: dict[str, Symbol] = field(default_factory=dict)
    constants: dict[str, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class Launch:
    pattern: str  # a regular expression for the file under csrc/, since its name may be computed
    wrappers: tuple[str, ...]  # those that are plain text
    trail: tuple[str, ...]


def launch_of(file: str, wrappers: Iterable[str], trail: Iterable[str]) -> Launch:
    """For a call that a dry run made."""
    return Launch(re.escape(file.rpartition("csrc/")[2]), tuple(wrappers), tuple(trail))


def _symbols_named_in(nodes: list[ast.AST], module: _Module, own_name: str) -> list[Symbol]:
    imported = {alias: target for node in nodes for alias, target in _imported(node, module).items()}
    found = []
    for node in nodes:
        owner, suffix = (node.value, f".{node.attr}") if isinstance(node, ast.Attribute) else (node, "")
        if isinstance(owner, ast.Name):
            source, target = imported.get(owner.id, (module.name, own_name if owner.id == "cls" else owner.id))
            found.append((source, target + suffix))
    return found


class Reachability:
    def __init__(self, read: Callable[[str], bytes | None], settings: ReachSettings) -> None:
        self._read = read
        self._settings = settings
        self._modules: dict[str, _Module | None] = {}
        self._not_built = set(settings.observed.not_built)
        self.files: set[str] = set()

    def _module(self, name: str) -> _Module | None:
        if name not in self._modules:
            self._modules[name] = None
            stem = name.partition(".")[2].replace(".", "/")
            for path in (f"{stem}.py", f"{stem}/__init__.py") if name.startswith("sglang.") else ():
                if (source := self._read(path)) is not None:
                    module = self._modules[name] = _Module(name, path.endswith("__init__.py"))
                    self.files.add(path)
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore")
                        self._index(module, ast.parse(source, path).body)
                    break
        return self._modules[name]

    def _index(self, module: _Module, body: list[ast.stmt]) -> None:
        for statement in self._live(body, module):
            if isinstance(statement, ast.If):
                self._index(module, statement.body)
                self._index(module, statement.orelse)
            elif isinstance(statement, ast.Try):
                self._index(module, statement.body)
            elif isinstance(statement, _DEFINITIONS):
                module.definitions.setdefault(statement.name, []).append(statement)
            elif isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name):
                module.definitions.setdefault(target.id, []).append(statement)
                truth = self._settings.observed.switches.get(f"{module.name}:{target.id}")
                if truth is None:
                    truth = self._truth(statement.value, module)
                if truth is not None and not isinstance(statement.value, ast.Constant):  # a constant may be set anew
                    module.constants[target.id] = truth
            else:
                module.imports |= _imported(statement, module)

    def _truth(self, node: ast.expr, module: _Module) -> bool | None:
        if isinstance(node, ast.BoolOp):
            values = [self._truth(value, module) for value in node.values]
            decisive = isinstance(node.op, ast.Or)
            if decisive in values:
                return decisive
            return None if None in values else not decisive
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            inner = self._truth(node.operand, module)
            return None if inner is None else not inner
        if isinstance(node, ast.Compare):
            return self._truth_of_comparison(node)
        return self._truth_of_name(node, module)

    def _truth_of_comparison(self, node: ast.Compare) -> bool | None:
        subject = _last_name(node.left)
        test = type(node.ops[0])
        limit = getattr(node.comparators[0], "value", "")
        if subject == "speculative_num_steps" and test in _COMPARISONS and isinstance(limit, int):
            return None if _COMPARISONS[test](self._settings.draft_steps, limit) else False
        return False if subject in self._settings.unset_keys and test is ast.IsNot and limit is None else None

    def _truth_of_name(self, node: ast.expr, module: _Module) -> bool | None:
        name = _last_name(node)
        observed = self._settings.observed
        if isinstance(node, ast.Call) and observed.switches and (call := ast.unparse(node)) in observed.switches:
            return observed.switches[call]
        if (
            isinstance(node, ast.Attribute)
            and name in observed.arguments
            and _SERVER_ARGS.search(ast.unparse(node.value))
        ):
            return observed.arguments[name]
        if name in module.constants:
            return module.constants[name]
        if name == "TYPE_CHECKING" or _OFF.fullmatch(name):
            return False
        return True if _ON.fullmatch(name) else None

    def _live(self, body: list[ast.stmt], module: _Module) -> Iterator[ast.stmt]:
        for statement in body:
            truth = self._truth(statement.test, module) if isinstance(statement, ast.If | ast.Assert) else None
            if isinstance(statement, ast.Assert) and truth is False:
                return
            taken = [statement]
            if isinstance(statement, ast.If) and truth is not None:
                taken = list(self._live(statement.body if truth else statement.orelse, module))
            yield from taken
            if taken and isinstance(taken[-1], ast.Return | ast.Raise):
                return

    def _walk(self, node: ast.AST, module: _Module) -> Iterator[ast.AST]:
        pending = [node]
        while pending:
            node = pending.pop()
            if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And) and self._truth(node, module) is False:
                continue
            if isinstance(node, ast.IfExp) and (truth := self._truth(node.test, module)) is not None:
                pending.append(node.body if truth else node.orelse)
                continue
            if isinstance(node, ast.Call) and _last_name(node) in ("isinstance", "issubclass"):
                continue  # asking about a class runs none of it
            yield node
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                continue
            for name, value in ast.iter_fields(node):
                children = value if isinstance(value, list) else [value]
                if name in ("body", "orelse") and isinstance(value, list):
                    children = list(
                        self._live(_rocm_methods(value) if isinstance(node, ast.ClassDef) else value, module)
                    )
                if name not in ("annotation", "returns"):
                    pending += [child for child in children if isinstance(child, ast.AST)]

    def _references(self, symbol: Symbol) -> tuple[list[Symbol], list[ast.Call]]:
        """A symbol `Owner.member` is one method of a class, or one name of a module, and not the whole of it."""
        module = self._module(symbol[0])
        (name, _, member) = symbol[1].partition(".")
        found: list[Symbol] = [(f"{symbol[0]}.{name}".rstrip("."), member)] if member else []
        if module is None or self._is_out_of_use(symbol):
            is_package = module is None and symbol[0].startswith("sglang")
            return found if is_package else [], []
        if name in module.imports:
            found.append((module.imports[name][0], module.imports[name][1] + symbol[1][len(name) :]))
        statements = module.definitions.get(name, [])
        if member and statements and isinstance(statements[0], ast.ClassDef):
            statements = [method for method in statements[0].body if getattr(method, "name", None) == member]
        nodes = [node for statement in statements for node in self._walk(statement, module)]
        found += _symbols_named_in(nodes, module, name)
        return found, [node for node in nodes if isinstance(node, ast.Call) and _last_name(node) == "load_jit"]

    def _is_out_of_use(self, symbol: Symbol) -> bool:
        feature = _NOT_IN_USE.search(".".join(symbol).lower().replace("_", ""))
        if symbol[0].startswith(_CALLERS_OF_MODELS) or ":".join(symbol) in self._not_built:
            return True
        return feature is not None and feature[0] not in re.sub("[-_]", "", self._settings.server_args)

    def classes_of(self, name: str) -> list[Symbol]:
        module = self._module(name)
        definitions = module.definitions.items() if module else ()
        return [(name, key) for key, statements in definitions if isinstance(statements[0], ast.ClassDef)]

    def launches(self, roots: Iterable[Symbol]) -> list[Launch]:
        trails: dict[Symbol, tuple[str, ...]] = {root: (root[1],) for root in roots}
        pending = deque(trails)
        launches = []
        while pending:
            symbol = pending.popleft()
            references, calls = self._references(symbol)
            launches += [launch for call in calls for launch in _launches_of(call, trails[symbol])]
            for reference in references:
                if reference not in trails:
                    trails[reference] = tuple(dict.fromkeys((*trails[symbol], reference[1])))
                    pending.append(reference)
        return launches


def _last_name(node: ast.AST) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    return ""


def _rocm_methods(body: list[ast.stmt]) -> list[ast.stmt]:
    """sglang runs forward_cuda on ROCm too, unless the class has a method for ROCm that does not call it."""
    own = [ast.unparse(node) for node in body if getattr(node, "name", "") in ("forward_hip", "forward_aiter")]
    unused = ["forward_cuda"] if own and not any("forward_cuda" in text for text in own) else []
    return [
        node
        for node in body
        if not _OTHER_PLATFORMS.fullmatch(name := getattr(node, "name", "")) and name not in unused
    ]


def _imported(node: ast.AST, module: _Module) -> dict[str, Symbol]:
    if isinstance(node, ast.Import):
        return {alias.asname: (alias.name, "") for alias in node.names if alias.asname}
    if not isinstance(node, ast.ImportFrom):
        return {}
    parts = module.name.split(".")
    source = ".".join(
        [*(parts[: len(parts) - node.level + module.is_package] if node.level else []), *filter(None, [node.module])]
    )
    return {alias.asname or alias.name: (source, alias.name) for alias in node.names}


def _launches_of(call: ast.Call, trail: tuple[str, ...]) -> Iterator[Launch]:
    lists = {keyword.arg: getattr(keyword.value, "elts", []) for keyword in call.keywords}
    pairs = [pair.elts[-1] for pair in lists.get("cuda_wrappers", ()) if isinstance(pair, ast.Tuple)]
    wrappers = tuple(str(function.value) for function in pairs if isinstance(function, ast.Constant))
    for file in lists.get("cuda_files", ()):
        parts = file.values if isinstance(file, ast.JoinedStr) else [file]
        if any(isinstance(part, ast.Constant) for part in parts):
            yield Launch(
                "".join(re.escape(str(p.value)) if isinstance(p, ast.Constant) else r"\w+" for p in parts),
                wrappers,
                trail,
            )
