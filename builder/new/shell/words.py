"""Expanding words: quotes, variables, arrays, sums and the output of commands."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from tree_sitter import Node

from builder.new.shell import arithmetic
from builder.new.shell.patterns import Piece, as_glob, edited
from builder.new.shell.state import MAX_WORDS, NONE, PastALimit, Unknowable, Value, joined, unknown_in

_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_QUOTED = ("string", "raw_string", "ansi_c_string")
_UNREADABLE = ("brace_expression", "process_substitution", "translated_string", "ERROR")
_PARAMETER = re.compile(
    r"\$\{(?P<prefix>[#!](?=[\w@*]))?(?P<name>\w+|[@*#?!$-])(?:\[(?P<index>[^\]]*)\])?(?P<sign>:?[-=+?]|##?|%%?|//?|\^\^|,,|:)?"
)
_BRACES = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")
Word = Sequence[Node]


def text_of(node: Node) -> str:
    return (node.text or b"").decode()


def words_in(nodes: Iterable[Node]) -> list[list[Node]]:
    """The parser cuts some words in two, as at the end of a continued line."""
    words: list[list[Node]] = []
    for node in nodes:
        last = words[-1][-1] if words else None
        is_continued = last and node.start_byte - last.end_byte == 2 and node.start_point.column == 0
        if last and (last.end_byte == node.start_byte or (is_continued and _is_escaped_line_end(last))):
            words[-1].append(node)
        elif node.type != "comment":
            words.append([node])
    return words


def _is_escaped_line_end(before: Node) -> bool:
    around = before.parent
    while around and around.end_byte <= before.end_byte:
        around = around.parent
    return bool(around and (around.text or b"")[before.end_byte - around.start_byte :].startswith(b"\\\n"))


def _literal(text: str, is_quoted: bool) -> Iterator[Piece]:
    escapes = r'\\([$`"\\\n])' if is_quoted else r"\\(.|\n)"
    for place, part in enumerate(re.split(escapes, text)):
        is_escaped = place % 2 == 1
        if part and not (is_escaped and part == "\n"):
            yield Piece(Value(part), is_quoted or is_escaped)


def _special_in(node: Node) -> Iterator[Node]:
    for child in node.children:
        if child.type in (*_EXPANSIONS, *_QUOTED, *_UNREADABLE):
            yield child
        else:
            yield from _special_in(child)


class Expander(ABC):
    @abstractmethod
    def values_of(self, name: str) -> tuple[Value, ...]:
        """Empty if it is unset."""

    @abstractmethod
    def assign(self, name: str, values: Sequence[Value]) -> None: ...

    @abstractmethod
    def output_of(self, substitution: Node) -> Value: ...

    @abstractmethod
    def unknown(self, node: Node, what: str) -> Value: ...

    def _between(self, node: Node, start: int, end: int, is_quoted: bool) -> Iterator[Piece]:
        """Of the node's text, by its bytes."""
        data = node.text or b""
        for child in _special_in(node):
            if start <= child.start_byte - node.start_byte < end:
                yield from _literal(data[start : child.start_byte - node.start_byte].decode(), is_quoted)
                yield from self._pieces(child, is_quoted)
                start = child.end_byte - node.start_byte
        rest = data[start:end].decode()
        if re.search(r"(?<!\\)(\$[\w{(]|`)", rest):  # the parser took an expansion for plain text
            yield Piece(self.unknown(node, "a form that is not understood"), True)
        yield from _literal(rest, is_quoted)

    def _pieces(self, node: Node, is_quoted: bool) -> Iterator[Piece]:
        text = text_of(node)
        size = node.end_byte - node.start_byte
        if node.type == "raw_string":
            yield Piece(Value(text if is_quoted else text[1:-1]), True)
        elif node.type == "string":
            if not re.fullmatch(
                r'"\$(@|\{(@|\w+\[@\])(:?\+.*|:\d.*)?\})"', text
            ):  # with no elements, these make no word
                yield Piece(Value(), True)
            yield from self._between(node, text.index('"') + 1, size - 1, True)
        elif node.type == "ansi_c_string" and "\\" not in text:
            yield Piece(Value(text[2:-1]), True)
        elif node.type in _EXPANSIONS:
            # Inside quotes, the parser counts the space before an expansion as a part of it.
            yield from _literal(text[: len(text) - len(text.lstrip())], is_quoted)
            yield from self._expansion(node, is_quoted)
        elif node.type in (*_UNREADABLE, *_QUOTED):
            yield Piece(self.unknown(node, "a form that is not understood"), True)
        else:
            yield from self._between(node, 0, size, is_quoted)

    def _expansion(self, node: Node, is_quoted: bool) -> Iterator[Piece]:
        if node.type == "command_substitution":
            yield Piece(self.output_of(node), is_quoted, not is_quoted)
        elif node.type == "arithmetic_expansion":
            yield Piece(self.sum_in(node), is_quoted)
        else:
            yield from self._parameter(node, is_quoted)

    def _selected(self, node: Node, name: str, index: str | None) -> tuple[Value, ...]:
        values = self.values_of(name)
        if index in ("@", "*") or name in ("@", "*"):
            return values
        if index is None:
            return values[:1]
        place = self.sum_of(Value(index.replace("$", "")), node)
        if causes := place.unknown | unknown_in(values):
            return (Value(unknown=causes),)
        return values[int(place.text) :][:1]

    def _parameter(self, node: Node, is_quoted: bool) -> Iterator[Piece]:
        text = text_of(node).lstrip()
        found = _PARAMETER.match(text if node.type == "expansion" else f"${{{text[1:]}}}")
        is_misread = re.match(r"\$\d\w", text)  # bash takes one digit
        if not found or is_misread or (node.type == "expansion" and not found["sign"] and text != f"{found[0]}}}"):
            yield Piece(self.unknown(node, "a form that is not understood"), is_quoted)
            return
        name = found["name"]
        if found["prefix"] == "!":
            target = joined(self.values_of(name))
            if target.unknown or found["index"] or not target.text.isidentifier():
                yield Piece(self.unknown(node, "a variable whose name is not known"), is_quoted)
                return
            name = target.text
        values = self._selected(node, name, found["index"])
        size = node.end_byte - node.start_byte
        start = size - len(text.encode()) + len(found[0].encode())
        operand = self._between(node, start, size - 1, is_quoted and found["sign"] not in ("#", "##", "%", "%%"))
        sign = found["sign"] or ""
        is_many = "@" in (name, found["index"]) or "*" in (name, found["index"])
        if found["prefix"] == "#":
            count = sum(not value.vanishes for value in values) if is_many else len(joined(values).text)
            values = (Value("" if unknown_in(values) else str(count), unknown_in(values)),)
        elif sign and unknown_in(values):
            values = (Value(unknown=unknown_in(values)),)
        elif sign[-1:] in ("-", "=", "+", "?"):
            has_a_value = bool(values) and (":" not in sign or bool(joined(values).text))
            if has_a_value == (sign[-1] == "+"):
                yield from self._in_place_of(name, sign[-1], operand)
                return
            values = () if sign[-1] == "+" else values
        elif sign:
            values = self._edited(node, values or (Value(unset=frozenset([name])),), sign, list(operand), is_many)
        elif not values and not is_many:
            values = (Value(unset=frozenset([name])),)
        if is_quoted and "*" in (name, found["index"]):
            values = (joined(values),)
        for place, value in enumerate(values):
            yield Piece(value, is_quoted and not value.vanishes, not is_quoted, starts_a_word=place > 0)

    def _in_place_of(self, name: str, sign: str, operand: Iterator[Piece]) -> Iterator[Piece]:
        if sign == "?":
            yield Piece(Value(unknown=frozenset([Unknowable(variable=name)])), True)
            return
        pieces = [piece._replace(is_split=not piece.is_quoted) for piece in operand]
        if sign == "=":
            self.assign(name, [_whole(pieces)])
        yield from pieces

    def _edited(
        self, node: Node, values: Sequence[Value], sign: str, operand: Sequence[Piece], is_many: bool
    ) -> tuple[Value, ...]:
        given = _whole(operand)
        if given.unknown:
            return (Value(unknown=given.unknown),)
        if sign == ":" and (bounds := re.fullmatch(r"(\d+)(?::(\d+))?", given.text)) and "{@" not in text_of(node):
            start = int(bounds[1])
            part = slice(start, start + int(bounds[2]) if bounds[2] else None)
            return tuple(values[part]) if is_many else (replace(values[0], text=values[0].text[part]),)
        texts = [_edited_text(value.text, sign, operand) for value in values]
        if None in texts:
            return (self.unknown(node, "a form that is not understood"),)
        return tuple(replace(value, text=str(text)) for value, text in zip(values, texts, strict=True))

    def sum_in(self, node: Node) -> Value:
        """Of `$(( ))` or `(( ))`."""
        start = (node.text or b"").find(b"((") + 2
        return self.sum_of(_whole(self._between(node, start, node.end_byte - node.start_byte - 2, True)), node)

    def sum_of(self, expression: Value, node: Node) -> Value:
        name, text, gives_the_old = arithmetic.assignment_in(expression.text) or ("", expression.text, False)
        values = {each: self._selected(node, each, None) for each in re.findall(r"(?<!\w)[A-Za-z_]\w*", text)}
        numbers = {each: joined(found) if found else Value(unset=frozenset([each])) for each, found in values.items()}
        old = numbers.get(name, Value())
        result = Value(unknown=NONE.union(expression.lacks, *(number.lacks for number in numbers.values())))
        try:
            if not result.unknown:
                result = Value(str(arithmetic.evaluate(text, lambda each: arithmetic.number_in(numbers[each].text))))
        except arithmetic.NotASum:
            result = self.unknown(node, "a sum that is not understood")
            for each in numbers if re.search(r"\+\+|--|(?<![<>=!])=(?!=)", text) else ():  # it may assign to any
                self.assign(each, [result])
        if name:
            self.assign(name, [result])
        return old if gives_the_old and not result.unknown else result

    def pieces_of(self, word: Word) -> list[Piece]:
        pieces = [piece for node in word for piece in self._pieces(node, False)]
        if re.search(r'(?<![\\\w])\$"', "".join(map(text_of, word))) and word[0].type not in ("string", "raw_string"):
            pieces.append(Piece(self.unknown(word[0], "a form that is not understood"), True))
        if any(re.search(r"\$\w+$", text_of(one)) and re.match(r"\w", text_of(two)) for one, two in pairwise(word)):
            pieces.append(Piece(self.unknown(word[0], "a variable's name that goes on in the next line"), True))
        if word and re.match(r"~(/|$)", text_of(word[0])):
            home = joined(self.values_of("HOME") or [Value(unset=frozenset(["HOME"]))])
            pieces[:1] = [Piece(home, True), pieces[0]._replace(value=Value(pieces[0].value.text[1:]))]
        return pieces

    def value_of(self, word: Word) -> Value:
        """As in an assignment, which splits nothing."""
        return _whole(self.pieces_of(word))

    def fields_of(self, words: Iterable[Word]) -> list[Value]:
        fields: list[Value] = []
        for word in words:
            pieces = self.pieces_of(word)
            plain = "".join("x" if each.is_quoted or each.is_split else each.value.text for each in pieces)
            if _BRACES.search(plain) or (self.values_of("IFS") and any(each.is_split for each in pieces)):
                fields.append(self.unknown(word[0], "braces or an IFS, which are not followed"))
            else:
                fields += _split(pieces)
            if len(fields) > MAX_WORDS:
                raise PastALimit(f"a line of over {MAX_WORDS} words")
        return fields


def _edited_text(text: str, sign: str, operand: Sequence[Piece]) -> str | None:
    if sign in ("^^", ",,") and not operand:
        return text.upper() if sign == "^^" else text.lower()
    if sign in (":", "^^", ",,") or (pattern := as_glob(operand)) is None:
        return None
    if sign[0] != "/":
        return edited(text, sign, pattern, "")
    old, _, new = _whole(operand).text.partition("/")
    is_plain = not old.startswith(("#", "%")) and sum(piece.value.text.count("/") for piece in operand) < 2
    return edited(text, sign, old, new) if is_plain and len(operand) < 2 else None


def _whole(pieces: Iterable[Piece]) -> Value:
    result = Value()
    for piece in pieces:
        result += Value(" " if piece.starts_a_word else "") + piece.value
    return result


def _split(pieces: Sequence[Piece]) -> Iterator[Value]:
    """A word that is empty for want of a variable is kept, so that the variable can be asked for."""
    groups: list[list[Piece]] = [[]]
    for piece in pieces:
        is_split = piece.is_split and not piece.value.unknown
        for place, part in enumerate(re.split(r"[ \t\n]+", piece.value.text) if is_split else [piece.value.text]):
            if place or piece.starts_a_word:
                groups.append([])
            groups[-1].append(Piece(replace(piece.value, text=part), piece.is_quoted))
    for group in groups:
        field = _whole(group)
        if field.text or field.unknown or any(piece.is_quoted for piece in group):
            yield field
        elif field.unset:
            yield replace(field, vanishes=True)
