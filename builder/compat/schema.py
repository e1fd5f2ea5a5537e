"""The rules of `builder.recipe.schema`, as types that `builder.support.formats` can check."""

from collections.abc import Mapping
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, Literal, NamedTuple, cast

import msgspec
from msgspec import Meta

from builder.support.formats import Section, as_written, text


class Text(NamedTuple):
    meaning: str = "text on one line"
    pattern: str = r"[^\x00-\x1f]+"


class Choice(NamedTuple):
    options: tuple[str, ...]


class Whole(NamedTuple):
    least: int = 1
    most: int = 1 << 24


class Flag:
    """True or false."""


class ListOf(NamedTuple):
    item: "Rule"


class MapOf(NamedTuple):
    name: Text
    value: "Rule"


class TableRule(NamedTuple):
    keys: Mapping[str, "Rule"]


Rule = Text | Choice | Whole | Flag | ListOf | MapOf | TableRule


def _form(rule: Rule) -> Any:
    annotated: Any = Annotated
    if isinstance(rule, Text):
        return annotated[str, text(rule.meaning, rule.pattern)]
    if isinstance(rule, Choice):
        return cast(Any, Literal)[rule.options]
    if isinstance(rule, Whole):
        return annotated[int, Meta(ge=rule.least, le=rule.most)]
    if isinstance(rule, ListOf):
        return GenericAlias(list, _form(rule.item))
    if isinstance(rule, MapOf):
        return GenericAlias(dict, (_form(rule.name), _form(rule.value)))
    if isinstance(rule, TableRule):
        fields = [(name, _form(inner), None) for name, inner in rule.keys.items()]
        return msgspec.defstruct("Table", fields, bases=(Section,))
    return bool


def validate(value: Any, rule: Rule, path: Path, key: str = "") -> None:
    as_written(value, _form(rule), path, key)
