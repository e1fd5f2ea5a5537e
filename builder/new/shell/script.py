"""A script's assignments, functions and builtins, and the programs that it would start."""

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from tree_sitter import Node

from builder.new.shell.conditions import test_of
from builder.new.shell.flow import UNREADABLE, Flow, Jump
from builder.new.shell.state import (
    FALSE,
    MAX_WORDS,
    NONE,
    TRUE,
    Causes,
    PastALimit,
    State,
    Unknowable,
    Value,
    Variable,
    joined,
    unknown_in,
)
from builder.new.shell.syntax import first_error, parse
from builder.new.shell.words import Word, text_of, words_in

MAX_DEPTH = 30  # of functions and sourced files
_ACTIVATES_A_PYTHON = re.compile(r"/activate\b|conda\.sh|(conda|mamba) shell")
_SET_BY_BASH = re.compile(r"[!$-]|RANDOM|SECONDS|LINENO|HOSTNAME|PWD|E?UID|PPID|PIPESTATUS|OSTYPE|BASH\w*|FUNCNAME")
_READ_INTO_VARIABLES = ("read", "mapfile", "readarray", "getopts", "printf", "let")
_OF_A_PATH: dict[str, Callable[[str], str]] = {
    "dirname": lambda path: posixpath.dirname(path.rstrip("/")) or ".",
    "basename": lambda path: posixpath.basename(path.rstrip("/")),
}


class Program(NamedTuple):
    """One that the script would start."""

    place: str
    arguments: Sequence[Value]
    environment: Mapping[str, Value]  # what the script and the user give it
    depends_on: Causes  # whether it is started at all, or with more than this


@dataclass
class Reading:
    programs: list[Program] = field(default_factory=list)
    background: dict[str, str] = field(default_factory=dict)  # by its place, each statement that ends in &
    exit: str | None = None  # the place at which it surely ends
    demanded: set[str] = field(default_factory=set)  # the variables without which it would end
    taken_as_unset: set[str] = field(default_factory=set)  # by the script itself, and not by a file that it sources
    left_out: list[str] = field(default_factory=list)
    unread: Causes = NONE


class _Source(NamedTuple):
    path: Path
    first_line: int = 0  # of text that was given to `eval`, in that file


class _Shell(Flow):
    def __init__(self, file: Path, given: Mapping[str, str], demanded: set[str], read: Callable[[Path], str]) -> None:
        super().__init__()
        self.reading = Reading(demanded=set(demanded))
        self._given = given
        self._demanded = demanded  # as an earlier reading found
        self._read = read
        self._sources = [_Source(file)]
        self._functions: dict[str, tuple[Node, _Source]] = {}
        self._locals: list[dict[str, Variable]] = []  # for each running function, what its names held before
        self._found_unset: set[str] = set()  # since the present function, or statement of a file, began
        self._exports_all = False
        self._script = Value(str(file.absolute()))
        numbered = [given.get(str(place)) for place in range(1, len(given) + 1)]
        self.state = State(
            {name: Variable((Value(text),), True) for name, text in given.items() if name.isidentifier()}
        )
        self.state.variables["@"] = Variable(tuple(Value(text) for text in numbered if text is not None))

    def _place(self, node: Node) -> str:
        source = self._sources[-1]
        return f"{source.path.name}:{source.first_line or node.start_point.row + 1}"

    def unknown(self, node: Node, what: str) -> Value:
        return Value(unknown=frozenset([Unknowable(self._place(node), what)]))

    def values_of(self, name: str) -> tuple[Value, ...]:
        arguments = self.state.variables["@"].values
        special = {"0": (self._script,), "?": (self.state.status,), "*": arguments}
        if name in special:
            return special[name]
        if name == "#":
            return (Value(unknown=unknown_in(arguments)) if unknown_in(arguments) else Value(str(len(arguments))),)
        if name == "BASH_SOURCE":
            return tuple(Value(str(source.path.absolute())) for source in reversed(self._sources))
        values = arguments[int(name) - 1 :][:1] if name.isdigit() else self.state.variables.get(name, Variable()).values
        if values or name in self.state.variables or name == "IFS":
            return values
        if name in self._demanded or _SET_BY_BASH.fullmatch(name):
            return (Value(unknown=frozenset([Unknowable(variable=name)])),)
        if not (name.isdigit() and self._locals):
            self._found_unset.add(name)
            if self._sources[-1].path == self._sources[0].path:
                self.reading.taken_as_unset.add(name)
        return ()

    def assign(self, name: str, values: Sequence[Value]) -> None:
        if len(values) > MAX_WORDS:
            raise PastALimit(f"an array of over {MAX_WORDS} words")
        if name in self._given and any(cause.place for cause in unknown_in(values)):
            values = [Value(self._given[name])]  # the user says what only a run could tell

        def held(value: Value) -> Value:
            return replace(
                value, unknown=frozenset(each._replace(variable=each.variable or name) for each in value.unknown)
            )

        is_exported = self.state.variables.get(name, Variable()).is_exported or self._exports_all
        self.state.variables[name] = Variable(tuple(map(held, values)), is_exported)

    def output_of(self, substitution: Node) -> Value:
        output = self.state.output
        self.state.output = Value()
        self.in_a_subshell(partial(self.run_all, substitution.children))
        result = self.state.output
        self.state.output = output
        return replace(result, text=result.text.rstrip("\n"))

    def note_background(self, node: Node) -> None:
        if self._sources[-1].path == self._sources[0].path:
            self.reading.background[self._place(node)] = text_of(node).strip().partition(" ")[0]

    def cannot_follow(self, node: Node, what: str) -> None:
        self.state.unread |= self.unknown(node, what).unknown
        self.end_with(self.unknown(node, what))

    def run_text(self, text: str, source: _Source) -> None:
        root = parse(text)
        if len(self._sources) > MAX_DEPTH:
            raise PastALimit(f"calls over {MAX_DEPTH} deep")
        self._sources.append(source)
        nodes = [root] if root.is_error else root.children
        # As bash reads a whole line before it runs any of it.
        flawed = {node.start_point.row: node for node in nodes if node.has_error and node.type != "function_definition"}
        for node in nodes:
            self._found_unset = set()
            if (flaw := flawed.get(node.start_point.row) or flawed.get(node.end_point.row)) and self.is_reached:
                self.cannot_follow(first_error(flaw), UNREADABLE)
            self.run_all([node])
        self._sources.pop()

    def run_simple(self, node: Node, more: Sequence[Word]) -> None:
        if node.type == "function_definition":
            self._functions[text_of(node.children_by_field_name("name")[0])] = (node, self._sources[-1])
        elif node.type == "variable_assignment":
            self.end_with(TRUE)
            self._assignment(node)
        elif node.type in ("declaration_command", "unset_command"):
            self._declaration(node)
        elif node.type == "command":
            self._command(node, more)
        else:
            self.cannot_follow(node, "a statement that is not understood")

    def _assignment(self, node: Node, declare: Callable[[str], None] = lambda name: None) -> None:
        target, sign, *rest = node.children
        name = text_of(target).partition("[")[0]
        is_array = bool(rest) and rest[0].type == "array"
        values = self.fields_of(words_in(rest[0].named_children)) if is_array else [self.value_of(rest)]
        if target.type == "subscript" or (is_array and any(text_of(each)[0] == "[" for each in rest[0].named_children)):
            values = [self.unknown(node, "an array with indices, which are not followed")]
        elif sign.type == "+=":
            old = self.values_of(name)
            values = [*old, *values] if is_array else [joined(old[:1]) + values[0], *old[1:]]
        declare(name)
        self.assign(name, values)

    def _declaration(self, node: Node) -> None:
        keyword, *parts = node.children
        options = "".join(text_of(part)[1:] for part in parts if text_of(part).startswith("-"))
        is_local = bool(self._locals) and keyword.type in ("local", "declare", "typeset") and "g" not in options

        def declare(name: str) -> None:
            if is_local and name not in self._locals[-1]:
                self._locals[-1][name] = self.state.variables.get(name, Variable())
                self.state.variables[name] = Variable()
            old = self.state.variables.get(name, Variable())
            if keyword.type == "export" or "x" in options:
                self.state.variables[name] = old._replace(is_exported="n" not in options)

        if set(options) & set("inlu") and keyword.type != "export":
            self.cannot_follow(node, "a kind of variable that is not followed")
        for word in words_in(part for part in parts if not text_of(part).startswith("-")) if "f" not in options else ():
            if word[0].type == "variable_assignment":
                self._assignment(word[0], declare)
                continue
            for each in self.fields_of([word]):
                name, sign, text = each.text.partition("=")
                if each.unknown and not sign:
                    self.cannot_follow(node, "a variable whose name is not known")
                elif keyword.type == "unset":
                    self.state.variables[name] = Variable()
                else:
                    declare(name)
                    if sign:
                        self.assign(name, [replace(each, text=text)])
        self.end_with(TRUE)

    def _command(self, node: Node, more: Sequence[Word]) -> None:
        assignments = [child for child in node.children if child.type == "variable_assignment"]
        parts = [child for child in node.children if child not in assignments and not child.type.endswith("_redirect")]
        arguments = self.fields_of([*words_in(parts), *more])
        before = {}
        for assignment in assignments:
            name = text_of(assignment.children[0])
            before[name] = self.state.variables.get(name)
            self._assignment(assignment)
            self.state.variables[name] = self.state.variables.get(name, Variable())._replace(is_exported=True)
        if any(not each.vanishes for each in arguments):
            self._dispatch(node, arguments)
            for name, variable in before.items():
                self.state.variables[name] = variable or Variable()

    def _dispatch(self, node: Node, arguments: Sequence[Value]) -> None:
        first, *rest = [each for each in arguments if not each.vanishes]
        name = "" if first.unknown else first.text
        if name in self._functions:
            self._call(name, rest)
        elif name in ("exit", "return", "break", "continue"):
            self._jump(node, cast(Jump, name), rest)
        elif name in ("source", ".") and rest:
            self._source(node, rest[0])
        elif name == "eval":
            self._evaluate(node, joined(rest))
        elif name in ("test", "["):
            self.end_with(test_of([each for each in arguments[1:] if each.text != "]"], self, node))
        elif (status := self._builtin(node, name, rest)) is not None:
            self.end_with(status)
        else:
            self._start(node, arguments)
            if name == "exec" and rest:
                self.take("exit")

    def _call(self, name: str, arguments: Sequence[Value]) -> None:
        definition, source = self._functions[name]
        if len(self._sources) > MAX_DEPTH:
            raise PastALimit(f"calls over {MAX_DEPTH} deep")
        found_unset = self._found_unset
        self._found_unset = set()
        self._sources.append(source)
        self._locals.append({"@": self.state.variables["@"]})
        self.state.variables["@"] = Variable(tuple(arguments))
        with self.landing("return"):
            self.run_all(definition.children_by_field_name("body"))
        self.state.variables |= self._locals.pop()
        self._sources.pop()
        self._found_unset |= found_unset

    def _jump(self, node: Node, jump: Jump, arguments: Sequence[Value]) -> None:
        if jump in ("break", "continue") and (arguments or not self.can_take(jump)):
            self.cannot_follow(node, "a jump that is not followed")
            return
        if arguments:
            self.end_with(arguments[0] if arguments[0].unknown else Value(arguments[0].text))
        if jump == "exit" and not (self.can_take("exit") or self.state.path):
            # It is a guard for variables that are not given. They matter only if the launch depends on them.
            if self._found_unset and self.state.status != TRUE:
                self.reading.demanded |= self._found_unset
                return
            self.reading.exit = self._place(node)
        self.take(jump)

    def _source(self, node: Node, name: Value) -> None:
        path = self._sources[0].path.parent / name.text
        if _ACTIVATES_A_PYTHON.search(text_of(node)):
            self.reading.left_out.append(f"{self._place(node)}, which chooses a Python")
        elif name.lacks:
            self.state.unread |= name.lacks
        elif not path.is_file():
            self.cannot_follow(node, f"the file {posixpath.normpath(path)}, which is not there")
        else:
            with self.landing("return"):
                self.run_text(self._read(path), _Source(path))

    def _evaluate(self, node: Node, text: Value) -> None:
        if _ACTIVATES_A_PYTHON.search(text_of(node)) and text.unknown:
            self.reading.left_out.append(f"{self._place(node)}, which chooses a Python")
            return
        self.state.unread |= text.lacks
        if not text.unknown:
            source = self._sources[-1]
            self.run_text(text.text, _Source(source.path, source.first_line or node.start_point.row + 1))

    def _builtin(self, node: Node, name: str, arguments: Sequence[Value]) -> Value | None:
        """Its status, or None if it is none of those that are followed."""
        texts = [each.text for each in arguments]
        has_options = any(text.startswith("-") for text in texts[:1])
        if name in ("true", ":", "false", "trap"):
            return FALSE if name == "false" else TRUE
        if name == "echo":
            is_plain = not re.fullmatch(r"-[neE]+", "".join(texts[:1]))
            self.state.output += joined(arguments) + Value("\n") if is_plain else self.unknown(node, "echo's options")
        elif name in _OF_A_PATH and len(arguments) == 1 and not (has_options or arguments[0].lacks):
            self.state.output += Value(f"{_OF_A_PATH[name](texts[0])}\n")
        elif name == "cd" and arguments and texts[-1].startswith("/") and not arguments[-1].lacks:
            self.assign("PWD", [Value(posixpath.normpath(texts[-1]))])
        elif name == "cd":
            self.assign("PWD", [self.unknown(node, "the current folder")])
        elif name == "pwd":
            self.state.output += joined(self.values_of("PWD"))
        elif name in ("realpath", "readlink") and arguments and arguments[-1] == self._script:
            self.state.output += Value(str(self._sources[0].path.resolve()))
        elif name in ("set", "shift"):
            self._set(node, name, arguments)
        elif name in _READ_INTO_VARIABLES:
            named = texts[1:2] if texts[:1] == ["-v"] else [] if name == "printf" else texts
            for variable in (found[0] for text in named if (found := re.match(r"[A-Za-z_]\w*", text))):
                self.assign(variable, [self.unknown(node, f"what `{name}` gives")])
            self.state.output += self.unknown(node, "the output of a command") if name == "printf" else Value()
            return self.unknown(node, "the status of a command")
        else:
            return None
        return TRUE

    def _set(self, node: Node, name: str, arguments: Sequence[Value]) -> None:
        texts = [each.text for each in arguments]
        present = self.state.variables["@"].values
        if name == "shift":
            count = texts[0] if texts else "1"
            is_known = count.isdigit() and not unknown_in(present)
            rest = present[int(count) :] if is_known else (self.unknown(node, "arguments that are not known"),)
            self.state.variables["@"] = Variable(rest)
        elif texts[:1] == ["--"]:
            self.state.variables["@"] = Variable(tuple(arguments[1:]))
        elif texts and (re.fullmatch(r"[-+][a-z]*a[a-z]*", texts[0]) or "allexport" in texts):
            self._exports_all = texts[0].startswith("-")

    def _start(self, node: Node, arguments: Sequence[Value]) -> None:
        state = self.state
        exported = {name: each.values[0] for name, each in state.variables.items() if each.is_exported and each.values}
        self.reading.programs.append(Program(self._place(node), arguments, exported, state.path | state.unread))
        state.output += self.unknown(node, "the output of a command")
        self.end_with(self.unknown(node, "the status of a command"))


def read_script(file: Path, text: str, given: Mapping[str, str], read: Callable[[Path], str]) -> Reading:
    """`given` is its environment, with its arguments under 1, 2 and so on. `read` gives the text of a sourced file."""
    demanded: set[str] = set()
    while True:
        shell = _Shell(file, given, demanded, read)
        shell.run_text(text, _Source(file))
        if shell.reading.demanded == demanded:
            return replace(shell.reading, unread=shell.state.unread)
        demanded = shell.reading.demanded
