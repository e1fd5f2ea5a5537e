"""Following a script's statements. Where a condition is not known, both ways are followed and then merged."""

import fnmatch
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from tree_sitter import Node

from builder.new.shell.conditions import negated, status_of_a_sum, status_of_a_test
from builder.new.shell.patterns import as_glob
from builder.new.shell.state import FALSE, TRUE, Causes, PastALimit, State, Value, merged, status_of, unknown_in
from builder.new.shell.syntax import first_error, is_misread
from builder.new.shell.words import Expander, Word, text_of, words_in

MAX_STATEMENTS = 100_000
_MOST_TURNS_TO_SETTLE = 20
UNREADABLE = "shell that cannot be read; check its quotes, brackets and backslashes"
Jump = Literal["exit", "return", "break", "continue"]


@dataclass
class _Target:
    """Where a jump lands, with the states in which it was taken."""

    jump: Jump
    states: list[State] = field(default_factory=list)


def _statements(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.is_named and node.type != "comment"]


class Flow(Expander):
    def __init__(self) -> None:
        self.state = State()
        self.is_reached = True
        self._targets: list[_Target] = []
        self._count = 0
        self._jumps = 0
        self._by_type: dict[str, Callable[[Node], None]] = {
            "if_statement": self._if,
            "case_statement": self._case,
            "for_statement": self._for,
            "while_statement": self._while,
            "c_style_for_statement": self._counting_for,
            "negated_command": self._negated,
            "subshell": lambda node: self.in_a_subshell(partial(self.run_all, node.children)),
            "compound_statement": self._braces,
            "do_group": self._braces,
            "test_command": lambda node: self.end_with(status_of_a_test(node, self)),
            "variable_assignments": self._braces,
        }

    @abstractmethod
    def run_simple(self, node: Node, more: Sequence[Word]) -> None:
        """Any statement that holds no others. `more` are its arguments that stand after a redirection."""

    @abstractmethod
    def cannot_follow(self, node: Node, what: str) -> None: ...

    @abstractmethod
    def note_background(self, node: Node) -> None: ...

    def end_with(self, status: Value) -> None:
        self.state.status = status

    def _continue_in(self, state: State | None) -> None:
        self.is_reached = state is not None
        self.state = state or self.state

    def either(self, causes: Causes, *ways: Callable[[], object]) -> None:
        """A way that ends in `exit` is taken to be a guard that lets the script through."""
        before = self.state
        jumps = self._jumps
        ends = []
        for way in ways:
            self._continue_in(replace(before.copy(), path=before.path | causes))
            way()
            ends += [self.state] if self.is_reached else []
        is_conditional = self._jumps > jumps
        path = frozenset().union(*(end.path for end in ends)) if is_conditional else before.path
        self._continue_in(merged(ends, path))

    def _depending_on(self, status: Value, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        if not self.is_reached:
            return
        if status.unknown:
            self.either(status.unknown, then, otherwise)
        elif status == TRUE:
            then()
        else:
            otherwise()

    @contextmanager
    def landing(self, jump: Jump) -> Iterator[None]:
        path = self.state.path
        self._targets.append(target := _Target(jump))
        yield
        self._targets.pop()
        self._jumps -= len(target.states)
        self._continue_in(merged([*target.states, *([self.state] if self.is_reached else [])], path))

    def can_take(self, jump: Jump) -> bool:
        return any(target.jump == jump for target in self._targets)

    def take(self, jump: Jump) -> None:
        if target := next((target for target in reversed(self._targets) if target.jump == jump), None):
            target.states.append(self.state.copy())
            self._jumps += 1
        self.is_reached = False

    def in_a_subshell(self, work: Callable[[], object]) -> None:
        before = self.state.copy()
        with self.landing("exit"):
            work()
        self._continue_in(replace(before, status=self.state.status, output=self.state.output))

    def run_all(self, nodes: Sequence[Node]) -> None:
        for node in _statements(nodes):
            if self.is_reached and node.next_sibling and node.next_sibling.type == "&":
                self.note_background(node)
                self.in_a_subshell(partial(self.run, node))
                self.end_with(TRUE)
            else:
                self.run(node)

    def run(self, node: Node, more: Sequence[Word] = ()) -> None:
        if not self.is_reached:
            return
        self._count += 1
        if self._count > MAX_STATEMENTS:
            raise PastALimit(f"over {MAX_STATEMENTS} steps")
        if node.type != "function_definition" and (node.has_error or is_misread(node)):
            self.cannot_follow(first_error(node), UNREADABLE)
        elif node.type == "redirected_statement":
            self._redirected(node)
        elif node.type == "list":
            self._list(node, more)
        elif node.type == "pipeline":
            self._pipeline(node, more)
        elif node.type in self._by_type:
            self._by_type[node.type](node)
        else:
            self.run_simple(node, more)

    def _braces(self, node: Node) -> None:
        if node.children[0].type == "((":
            self.end_with(status_of_a_sum(node, self))
        else:
            self.run_all(node.children)

    def _negated(self, node: Node) -> None:
        self.run_all(node.children)
        self.end_with(negated(self.state.status))

    def _redirected(self, node: Node) -> None:
        """The parser gives a redirection the arguments that follow it, and a here-document the rest of its line."""
        body = node.child_by_field_name("body")
        redirects = [child for child in node.named_children if child != body]
        more = [word for each in redirects for word in words_in(each.children_by_field_name("destination"))[1:]]
        output = self.state.output
        if body:
            self.run(body, more)
        hides_output = any(text_of(each).startswith((">", "1>", "&>")) for each in redirects)
        if hides_output and self.state.output != output:
            is_all_hidden = body is not None and body.type not in ("list", "pipeline")
            self.state.output = output if is_all_hidden else self.unknown(node, "the output of a command")
        for right in (child for each in redirects for child in each.children_by_field_name("right")):
            self._depending_on(self.unknown(node, "the status of a command"), partial(self.run, right), lambda: None)

    def _list(self, node: Node, more: Sequence[Word]) -> None:
        first, second = _statements(node.children)
        self.run(first)
        go_on = partial(self.run, second, more)
        if any(child.type == "&&" for child in node.children):
            self._depending_on(self.state.status, go_on, lambda: self.end_with(FALSE))
        else:
            self._depending_on(self.state.status, lambda: self.end_with(TRUE), go_on)

    def _pipeline(self, node: Node, more: Sequence[Word]) -> None:
        *others, last = _statements(node.children)
        for command in others:
            self.in_a_subshell(partial(self.run, command))
        self.in_a_subshell(partial(self.run, last, more))
        self.state.output = self.unknown(node, "the output of a command")
        self.end_with(self.unknown(node, "the status of a command"))

    def _if(self, node: Node) -> None:
        clauses = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        self._clauses(
            [[child for child in node.children if child not in clauses], *(each.children for each in clauses)]
        )

    def _clauses(self, clauses: Sequence[Sequence[Node]]) -> None:
        if not clauses:
            self.end_with(TRUE)
            return
        kinds = [node.type for node in clauses[0]]
        if "then" not in kinds:
            self.run_all(clauses[0])
            return
        self.run_all(clauses[0][: kinds.index("then")])
        body = partial(self.run_all, clauses[0][kinds.index("then") :])
        self._depending_on(self.state.status, body, partial(self._clauses, clauses[1:]))

    def _case(self, node: Node) -> None:
        subject = self.value_of(node.children_by_field_name("value"))
        self._items(subject, [child for child in node.children if child.type == "case_item"])

    def _matches(self, subject: Value, item: Node) -> Value:
        patterns = [self.pieces_of(word) for word in words_in(item.children_by_field_name("value"))]
        globs = list(map(as_glob, patterns))
        if "*" in globs:
            return TRUE
        if causes := unknown_in([subject, *(piece.value for pattern in patterns for piece in pattern)]):
            return Value(unknown=causes)
        if None in globs:
            return self.unknown(item, "a pattern that is not understood")
        return status_of(any(fnmatch.fnmatchcase(subject.text, str(glob)) for glob in globs))

    def _items(self, subject: Value, items: Sequence[Node]) -> None:
        def body(place: int) -> None:
            kinds = [child.type for child in items[place].children]
            self.end_with(TRUE)
            self.run_all(items[place].children[kinds.index(")") :])
            if ";&" in kinds and place + 1 < len(items):
                body(place + 1)
            elif ";;&" in kinds:
                self._items(subject, items[place + 1 :])

        if items and self.is_reached:
            rest = partial(self._items, subject, items[1:])
            self._depending_on(self._matches(subject, items[0]), partial(body, 0), rest)

    def _turn(self, body: Sequence[Node]) -> None:
        with self.landing("continue"):
            self.run_all(body)

    def _any_number_of(self, causes: Causes, turn: Callable[[], None]) -> None:
        """Each turn can only make more unknown, so the state settles."""
        for _ in range(_MOST_TURNS_TO_SETTLE):
            before = self.state.copy()
            self.either(causes, turn, lambda: None)
            if self.state.variables == before.variables:
                return
        raise PastALimit("a loop that does not settle")

    def _for(self, node: Node) -> None:
        name = text_of(node.children_by_field_name("variable")[0])
        body = node.children_by_field_name("body")
        has_words = any(child.type == "in" for child in node.children)
        values = self.fields_of(words_in(node.children_by_field_name("value"))) if has_words else self.values_of("@")
        if node.children[0].type == "select" or any("*" in value.text or "?" in value.text for value in values):
            values = [self.unknown(node, "the names of files, or a choice")]

        def turn(value: Value) -> None:
            if self.is_reached:
                self.assign(name, [value])
                self._turn(body)

        with self.landing("break"):
            if causes := unknown_in(values):
                self._any_number_of(causes, partial(turn, Value(unknown=causes)))
            else:
                for value in (value for value in values if not value.vanishes):
                    turn(value)

    def _while(self, node: Node) -> None:
        condition = node.children_by_field_name("condition")
        body = node.children_by_field_name("body")

        def goes_on() -> Value:
            self.run_all(condition)
            return negated(self.state.status) if node.children[0].type == "until" else self.state.status

        self._loop(goes_on, partial(self._turn, body))

    def _counting_for(self, node: Node) -> None:
        def total(part: str) -> Value:
            return self.sum_of(self.value_of(node.children_by_field_name(part)), node)

        def goes_on() -> Value:
            result = total("condition") if node.children_by_field_name("condition") else Value("1")
            return result if result.unknown else status_of(result.text != "0")

        def turn() -> None:
            self._turn(node.children_by_field_name("body"))
            total("update")

        total("initializer")
        self._loop(goes_on, turn)

    def _loop(self, goes_on: Callable[[], Value], turn: Callable[[], None]) -> None:
        def whole_turn() -> None:
            turn()
            goes_on()

        with self.landing("break"):
            path = self.state.path
            while self.is_reached and (status := goes_on()) != FALSE and self.is_reached:
                if causes := status.unknown or self.state.path - path:  # or an earlier turn may have been the last
                    self._any_number_of(causes, whole_turn)
                    break
                if status != TRUE:
                    break
                before = dict(self.state.variables)
                turn()
                if self.state.variables == before:  # it goes on like this for ever
                    self.is_reached = False
