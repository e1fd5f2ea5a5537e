"""A small schema language for TOML, with errors that name the key and suggest the right one."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tomli

from builder.errors import BadInput
from builder.support.files import MB, decode_verbatim, read_limited, require_utf8
from builder.support.secrets import redact
from builder.support.suggest import did_you_mean

MAX_TOML_SIZE = 1 * MB


class Text(NamedTuple):
    meaning: str = "text on one line"
    pattern: str = r"[^\x00-\x1f]+"


class Choice(NamedTuple):
    options: tuple[str, ...]


class Whole(NamedTuple):
    least: int = 1
    most: int = 1 << 24


class Number(NamedTuple):
    least: float
    most: float


class OneOrMore(NamedTuple):
    """A value, or a list of them."""

    item: "Rule"


class Flag:
    """True or false."""


class ListOf(NamedTuple):
    item: "Rule"


class MapOf(NamedTuple):
    name: Text
    value: "Rule"


class Table(NamedTuple):
    keys: Mapping[str, "Rule"]


Rule = Text | Choice | Whole | Number | OneOrMore | Flag | ListOf | MapOf | Table


def read_toml(path: Path) -> dict[str, Any]:
    text = decode_verbatim(read_limited(path, MAX_TOML_SIZE)).replace("\r\n", "\n").replace("\r", "\n")
    try:
        data = tomli.loads(text)
        values = json.dumps(data, ensure_ascii=False, default=str)
    except (ValueError, RecursionError) as error:
        require_utf8(text, path)  # in GBK, half of a character can read as a backslash
        raise BadInput(
            f"{path} is not valid TOML: {error}", hint="correct the syntax; text needs plain quotes"
        ) from error
    require_utf8(values, path)  # a comment may be in any encoding
    return data


def validate(value: Any, rule: Rule, path: Path, key: str = "") -> None:
    def refuse(expected: str, hint: str | None = None) -> BadInput:
        shown = redact(repr(value))[:120]
        return BadInput(f"{path}: {key} is {shown}, but must be {expected}", hint=hint or f"set {key} to {expected}")

    if isinstance(rule, Text):
        if not isinstance(value, str):
            raise refuse(f"{rule.meaning}, in quotes")
        if not re.fullmatch(rule.pattern, value):
            raise refuse(rule.meaning)
    elif isinstance(rule, Choice):
        if value not in rule.options:
            raise refuse(f"one of {', '.join(rule.options)}", did_you_mean(str(value), rule.options))
    elif isinstance(rule, Whole):
        if type(value) is not int or not rule.least <= value <= rule.most:
            raise refuse(f"a whole number from {rule.least} to {rule.most}")
    elif isinstance(rule, Number):
        if type(value) not in (int, float) or not rule.least <= value <= rule.most:
            raise refuse(f"a number from {rule.least:g} to {rule.most:g}")
    elif isinstance(rule, OneOrMore):
        if value == []:
            raise refuse("one value or more")
        validate(value, ListOf(rule.item) if isinstance(value, list) else rule.item, path, key)
    elif isinstance(rule, Flag):
        if not isinstance(value, bool):
            raise refuse("true or false")
    elif isinstance(rule, ListOf):
        if not isinstance(value, list):
            raise refuse("a list")
        for index, item in enumerate(value):
            validate(item, rule.item, path, f"{key}[{index}]")
    elif not isinstance(value, dict):
        raise refuse("a table")
    else:
        for name, item in value.items():
            inner = f"{key}.{name}" if key else name
            if isinstance(rule, MapOf):
                validate(name, rule.name, path, f"the name of {inner}")
                validate(item, rule.value, path, inner)
            elif name in rule.keys:
                validate(item, rule.keys[name], path, inner)
            else:
                raise BadInput(f"{path}: unknown key {inner}", hint=did_you_mean(name, rule.keys))
