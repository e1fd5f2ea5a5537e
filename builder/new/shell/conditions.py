"""`test`, `[ ]` and `[[ ]]`."""

import fnmatch
import operator
import re
from collections.abc import Iterator, Sequence

from tree_sitter import Node

from builder.new.shell.patterns import as_glob
from builder.new.shell.state import FALSE, TRUE, Value, status_of, unknown_in
from builder.new.shell.words import Expander, Word, text_of, words_in

_OF_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COMPARISONS = ("=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_OF_NUMBERS)
_MAX_REGEX_SUBJECT = 30  # a script's own expression could take for ever on a long one


def _leaves(node: Node) -> Iterator[Node]:
    for child in node.children:
        if child.type.endswith("_expression") and child.type != "brace_expression":
            yield from _leaves(child)
        else:
            yield child


def negated(status: Value) -> Value:
    return status if status.unknown else status_of(status != TRUE)


def _both(first: Value, second: Value) -> Value:
    if FALSE in (first, second):
        return FALSE
    return Value(unknown=causes) if (causes := unknown_in([first, second])) else TRUE


class _Test:
    """Of `[[ ]]` the tokens are words, which are expanded when their turn comes. Of `[ ]` they are values."""

    def __init__(self, tokens: Sequence[Word | Value], shell: Expander, node: Node) -> None:
        self._tokens = list(tokens)
        self._shell = shell
        self._node = node

    def _sign(self, place: int) -> str:
        if place >= len(self._tokens):
            return ""
        token = self._tokens[place]
        return token.text if isinstance(token, Value) else "".join(map(text_of, token))

    def _takes(self, *signs: str) -> bool:
        if is_next := self._sign(0) in signs:
            self._tokens.pop(0)
        return is_next

    def _value(self, token: Word | Value) -> Value:
        return token if isinstance(token, Value) else self._shell.value_of(token)

    def _not_understood(self) -> Value:
        return self._shell.unknown(self._node, "a test that only a run can settle")

    def _numbers(self, left: Value, sign: str, right: Value, *, are_sums: bool) -> Value:
        if are_sums:
            left = self._shell.sum_of(left, self._node)
            right = self._shell.sum_of(right, self._node)
        if causes := left.lacks | right.lacks:
            return Value(unknown=causes)
        if not all(re.fullmatch(r"\s*[-+]?\d{1,18}\s*", side.text) for side in (left, right)):
            return FALSE
        return status_of(_OF_NUMBERS[sign](int(left.text), int(right.text)))

    def _matches(self, text: str, sign: str, word: Word) -> Value:
        pieces = self._shell.pieces_of(word)
        if sign != "=~":
            pattern = as_glob(pieces)
            return self._not_understood() if pattern is None else status_of(fnmatch.fnmatchcase(text, pattern))
        regex = "".join(re.escape(each.value.text) if each.is_quoted else each.value.text for each in pieces)
        is_plain = "[:" not in regex and (len(text) <= _MAX_REGEX_SUBJECT or not re.search(r"\)[*+{]", regex))
        self._shell.assign("BASH_REMATCH", [self._not_understood()])
        try:
            return status_of(bool(re.search(regex, text))) if is_plain else self._not_understood()
        except re.error:
            return self._not_understood()

    def _comparison(self, first: Word | Value, sign: str, second: Word | Value) -> Value:
        left = self._value(first)
        right = self._value(second)
        if sign in _OF_NUMBERS:
            return self._numbers(left, sign, right, are_sums=not isinstance(first, Value))
        if causes := unknown_in([left, right]):
            return Value(unknown=causes)
        if sign not in ("=", "==", "!=", "=~"):
            return self._not_understood()
        same = (
            status_of(left.text == right.text) if isinstance(second, Value) else self._matches(left.text, sign, second)
        )
        return negated(same) if sign == "!=" else same

    def _primary(self) -> Value:
        tokens = self._tokens
        if len(tokens) > 2 and (sign := self._sign(1)) in _COMPARISONS:
            self._tokens = tokens[3:]
            return self._comparison(tokens[0], sign, tokens[2])
        if len(tokens) > 1 and self._takes("!"):
            return negated(self._primary())
        if len(tokens) > 1 and self._takes("("):
            inner = self._any()
            return inner if self._takes(")") else self._not_understood()
        sign = self._sign(0) if len(tokens) > 1 and re.fullmatch(r"-[a-zA-Z]", self._sign(0)) else ""
        if sign:
            tokens.pop(0)
        value = self._value(tokens.pop(0)) if tokens else Value()
        if value.unknown:
            return Value(unknown=value.unknown)
        if sign == "-v":
            found = self._shell.values_of(value.text)
            return Value(unknown=unknown_in(found)) if unknown_in(found) else status_of(bool(found))
        return status_of(bool(value.text) != (sign == "-z")) if sign in ("", "-n", "-z") else self._not_understood()

    def _all(self) -> Value:
        result = self._primary()
        while self._takes("&&", "-a"):
            result = _both(result, self._primary())
        return result

    def _any(self) -> Value:
        result = self._all()
        while self._takes("||", "-o"):
            result = negated(_both(negated(result), negated(self._all())))
        return result

    def status(self) -> Value:
        result = self._any()
        return self._not_understood() if self._tokens else result


def test_of(fields: Sequence[Value], shell: Expander, node: Node) -> Value:
    """With a word missing for want of a variable, bash's `[` fails or misreads the rest, so the variable is asked for."""
    missing = [field for field in fields if field.vanishes]
    if missing and len(fields) > 2:
        return Value(unknown=frozenset().union(*(field.lacks for field in missing)))
    return _Test([field for field in fields if not field.vanishes], shell, node).status()


def status_of_a_test(node: Node, shell: Expander) -> Value:
    opening, *leaves, _ = _leaves(node)
    if opening.type == "[":
        return test_of(shell.fields_of(words_in(leaves)), shell, node)
    if opening.type == "((":
        return status_of_a_sum(node, shell)
    words: list[Word] = []
    run: list[Node] = []
    for leaf in leaves:
        if leaf.type in ("(", ")", "&&", "||"):
            words += [*words_in(run), [leaf]]
            run = []
        else:
            run.append(leaf)
    return _Test([*words, *words_in(run)], shell, node).status()


def status_of_a_sum(node: Node, shell: Expander) -> Value:
    result = shell.sum_in(node)
    return result if result.unknown else status_of(result.text != "0")
