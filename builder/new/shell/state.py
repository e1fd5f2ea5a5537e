"""What is known of a shell's variables at one point of a script."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

MAX_CHARACTERS = 1 << 20
MAX_WORDS = 2000


class PastALimit(Exception):
    pass


class Unknowable(NamedTuple):
    """Why something is not known. With no place, it is a variable that the user must give."""

    place: str = ""  # FILE:LINE
    what: str = ""
    variable: str = ""  # that first held it


Causes = frozenset[Unknowable]
NONE: Causes = frozenset()


@dataclass(frozen=True)
class Value:
    text: str = ""  # of one that is not known, the part before that
    unknown: Causes = NONE
    unset: frozenset[str] = frozenset()  # the variables without a value that went into it
    vanishes: bool = False  # bash makes no word of it, since it is empty and has no quotes

    def __add__(self, other: "Value") -> "Value":
        text = self.text if self.unknown else self.text + other.text
        if len(text) > MAX_CHARACTERS:
            raise PastALimit(f"a value of over {MAX_CHARACTERS} characters")
        return Value(text, self.unknown | other.unknown, self.unset | other.unset)

    @property
    def lacks(self) -> Causes:
        """Where an empty value will not do, as in a flag or a sum."""
        return self.unknown | {Unknowable(variable=name) for name in self.unset}


TRUE = Value("0")
FALSE = Value("1")


def status_of(holds: bool) -> Value:
    return TRUE if holds else FALSE


def unknown_in(values: Iterable[Value]) -> Causes:
    return NONE.union(*(value.unknown for value in values))


def joined(values: Sequence[Value]) -> Value:
    result = Value()
    for place, value in enumerate(values):
        result += Value(" " if place else "") + value
    return result


class Variable(NamedTuple):
    values: tuple[Value, ...] = ()  # none if it is unset, and several in an array
    is_exported: bool = False


@dataclass
class State:
    variables: dict[str, Variable] = field(default_factory=dict)  # the arguments are under "@"
    status: Value = TRUE
    output: Value = field(default_factory=Value)
    path: Causes = NONE  # whether the script gets here depends on these
    unread: Causes = NONE  # code that could not be read, and may have set anything

    def copy(self) -> "State":
        return replace(self, variables=dict(self.variables))


def _either(values: Sequence[Value], causes: Causes) -> Value:
    if len(set(values)) == 1:
        return values[0]
    return Value("", causes | unknown_in(values), frozenset().union(*(value.unset for value in values)))


def merged(states: Sequence[State], path: Causes) -> State | None:
    """What holds whichever of these the script is in."""
    if not states:
        return None
    causes = NONE.union(*(state.path for state in states))
    variables = dict(states[0].variables)
    for name in {name for state in states[1:] for name in (*state.variables, *variables)}:
        ways = [state.variables.get(name, Variable()) for state in states]
        if any(way != ways[0] for way in ways):
            value = _either([Value(unknown=causes), *(value for way in ways for value in way.values)], causes)
            variables[name] = Variable((value,), any(way.is_exported for way in ways))
    status = _either([state.status for state in states], causes)
    output = _either([state.output for state in states], causes)
    return State(variables, status, output, path, NONE.union(*(state.unread for state in states)))
