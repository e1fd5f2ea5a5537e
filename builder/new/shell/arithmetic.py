"""`$(( ))`, on text in which `$` has been expanded."""

import operator
import re
from collections.abc import Callable

_TOKEN = re.compile(r"\w+|\*\*|\+\+|--|&&|\|\||<<|>>|[-+*/%<>=!]=|\S")
_BITS = 64


class NotASum(Exception):
    pass


def _divide(left: int, right: int) -> int:
    if right == 0:
        raise NotASum
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(left: int, right: int) -> int:
    if right < 0:
        raise NotASum
    return int(pow(left, right, 1 << _BITS))


# From the loosest to the tightest.
_LEVELS: tuple[dict[str, Callable[[int, int], int]], ...] = (
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << right % _BITS, ">>": lambda left, right: left >> right % _BITS},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda left, right: left - right * _divide(left, right)},
    {"**": _power},
)
_BINARY = {name: (level, function) for level, each in enumerate(_LEVELS) for name, function in each.items()}
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "!": operator.not_,
    "~": operator.invert,
}
_ASSIGNS = re.compile(
    r"\s*(?:(?P<name>[A-Za-z_]\w*)\s*(?:(?P<sign>[-+*/%]?)=(?!=)(?P<rest>.*)|(?P<step>\+\+|--)\s*))", re.DOTALL
)


def number_in(text: str) -> int:
    if not re.fullmatch(r"[-+]?(0[0-7]{0,22}|0[xX][\da-fA-F]{1,16}|[1-9]\d{0,18})", text := text.strip() or "0"):
        raise NotASum
    return int(text, 8 if re.fullmatch(r"[-+]?0\d+", text) else 0)


def _wrapped(number: int) -> int:
    half = 1 << (_BITS - 1)
    return (int(number) + half) % (2 * half) - half


class _Sum:
    def __init__(self, text: str, value_of: Callable[[str], int]) -> None:
        self._tokens = _TOKEN.findall(text)[::-1]
        self._value_of = value_of

    def _takes(self, token: str) -> bool:
        if is_next := self._tokens[-1:] == [token]:
            self._tokens.pop()
        return is_next

    def _operand(self) -> int:
        if not self._tokens:
            raise NotASum
        token = self._tokens.pop()
        if token in _UNARY:
            return _wrapped(_UNARY[token](self._operand()))
        if token != "(":
            return self._value_of(token) if token.isidentifier() and token.isascii() else number_in(token)
        inner = self._choice()
        if not self._takes(")"):
            raise NotASum
        return inner

    def _binary(self, least: int) -> int:
        left = self._operand()
        while self._tokens and (found := _BINARY.get(self._tokens[-1])) and found[0] >= least:
            level, function = found
            binds_to_the_right = self._tokens.pop() == "**"
            left = _wrapped(function(left, self._binary(level if binds_to_the_right else level + 1)))
        return left

    def _choice(self) -> int:
        condition = self._binary(0)
        if not self._takes("?"):
            return condition
        then = self._choice()
        if not self._takes(":"):
            raise NotASum
        otherwise = self._choice()
        return then if condition else otherwise

    def whole(self) -> int:
        result = self._choice() if self._tokens else 0
        if self._tokens:
            raise NotASum
        return result


def evaluate(text: str, value_of: Callable[[str], int]) -> int:
    """Raises NotASum for what bash refuses, and for an assignment."""
    return _Sum(text, value_of).whole()


def assignment_in(text: str) -> tuple[str, str, bool] | None:
    """The name, the sum that it gets, and whether the result is its old value."""
    if not (found := _ASSIGNS.fullmatch(text)):
        return None
    name = found["name"]
    if found["step"]:
        return name, f"{name} {found['step'][0]} 1", True
    return name, f"{name} {found['sign']} ({found['rest']})" if found["sign"] else found["rest"], False
