"""Stored formats are declared as types, and msgspec judges them. This module says what it found wrong, and where."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

import msgspec
from msgspec import Meta, Struct

from builder.support.errors import BadInput
from builder.support.files import MB, read_versioned_json
from builder.support.secrets import redact
from builder.support.suggest import did_you_mean

T = TypeVar("T")
Hook = Callable[[type, Any], Any]  # makes a value of a type that msgspec does not know, such as Path


def text(meaning: str, pattern: str) -> Meta:
    return Meta(pattern=rf"\A(?:{pattern})\Z", description=meaning)


Line = Annotated[str, text("text on one line", r"[^\x00-\x1f]+")]
Count = Annotated[int, Meta(ge=1, le=1 << 24)]
CountOrZero = Annotated[int, Meta(ge=0, le=1 << 24)]


class Section(Struct, forbid_unknown_fields=True):
    """A table that people write, where an unknown key is a typing error."""

    if_incomplete: ClassVar[str | None] = None  # the advice when a key is missing


class _Fault(NamedTuple):
    complaint: str
    hint: str


def _fits(value: Any, form: Any, hook: Hook | None) -> bool:
    try:
        msgspec.convert(value, form, dec_hook=hook)
    except msgspec.ValidationError:
        return False
    return True


def _meant(value: Any, form: Any) -> tuple[Any, Meta]:
    """The plain type that the value was meant to have, and its limits."""
    if get_origin(form) in (Union, UnionType):
        options = [_meant(value, option) for option in get_args(form) if option is not NoneType]
        return next((each for each in options if (get_origin(each[0]) is list) == isinstance(value, list)), options[0])
    return get_args(form)[:2] if get_origin(form) is Annotated else (form, Meta())


def _fields(kind: Any) -> tuple[dict[str, Any], list[str]] | None:
    """A record's type for each key, and the keys that it must have. None for another type."""
    if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Struct):
        fields = msgspec.structs.fields(kind)
        return {f.encode_name: f.type for f in fields}, [f.encode_name for f in fields if f.required]
    if is_typeddict(kind):
        return get_type_hints(kind, include_extras=True), sorted(kind.__required_keys__)
    if dataclasses.is_dataclass(kind):
        required = [f.name for f in dataclasses.fields(kind) if f.default is f.default_factory]
        return get_type_hints(kind, include_extras=True), required
    return None


def _inside(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def _members(value: Any, kind: Any, key: str) -> Iterator[tuple[Any, Any, str]]:
    """Each member of a list or table, with its type and its key."""
    origin = get_origin(kind)
    inner = get_args(kind)
    if isinstance(value, list) and origin in (list, tuple, frozenset, Sequence):
        yield from ((item, inner[0], f"{key}[{index}]") for index, item in enumerate(value))
    elif isinstance(value, dict) and origin in (dict, Mapping):
        for name, item in value.items():
            yield name, inner[0], f"the name of {_inside(key, name)}"
            yield item, inner[1], _inside(key, name)
    elif isinstance(value, dict) and (fields := _fields(kind)):
        yield from ((item, fields[0][name], _inside(key, name)) for name, item in value.items() if name in fields[0])


def _expected(value: Any, kind: Any, limits: Meta) -> str:
    if kind in (str, Path):
        return (limits.description or "text") + ("" if isinstance(value, str) else ", in quotes")
    if kind in (int, float):
        noun = "a whole number" if kind is int else "a number"
        return noun if limits.ge is None else f"{noun} from {limits.ge:.10g} to {limits.le:.10g}"
    if kind is bool:
        return "true or false"
    if get_origin(kind) is Literal:
        return f"one of {', '.join(map(str, get_args(kind)))}"
    if get_origin(kind) in (list, tuple, frozenset, Sequence):
        return "one value or more" if value == [] else "a list"
    return "text in base64" if kind is bytes else "a table"


def _fault_in(value: Any, form: Any, key: str, hook: Hook | None) -> _Fault:
    """msgspec's own message leaves out the names in a table, and has no advice."""
    kind, limits = _meant(value, form)
    for item, item_form, item_key in _members(value, kind, key):
        if not _fits(item, item_form, hook):
            return _fault_in(item, item_form, item_key, hook)
    if isinstance(value, dict) and (fields := _fields(kind)):
        known, required = fields
        unknown = [name for name in value if name not in known]
        if unknown and issubclass(kind, Section):
            return _Fault(f"unknown key {_inside(key, unknown[0])}", did_you_mean(unknown[0], known))
        if missing := [name for name in required if name not in value]:
            advice = getattr(kind, "if_incomplete", None) or f"it needs the keys {', '.join(required)}"
            return _Fault(f"{_inside(key, missing[0])} is missing", advice)
    expected = _expected(value, kind, limits)
    hint = did_you_mean(str(value), get_args(kind)) if get_origin(kind) is Literal else f"set {key} to {expected}"
    return _Fault(f"{key or 'it'} is {redact(repr(value))[:120]}, but must be {expected}", hint)


def as_written(value: Any, form: type[T], path: object, key: str = "", hook: Hook | None = None) -> T:
    """A value that a person wrote, as its declared type."""
    try:
        return msgspec.convert(value, form, dec_hook=hook)
    except msgspec.ValidationError as error:
        fault = _fault_in(value, form, key, hook)
        raise BadInput(f"{path}: {fault.complaint}", hint=fault.hint) from error


def as_stored(value: Any, form: type[T], name: object, hint: str) -> T:
    """A value that dayzero wrote, as its declared type. `hint` says how to make it again."""
    try:
        return msgspec.convert(value, form)
    except msgspec.ValidationError as error:
        raise BadInput(f"{name} is damaged: {_fault_in(value, form, '', None).complaint}", hint=hint) from error


def read_stored(path: Path, form: type[T], *, newest: int, hint: str, limit: int = 64 * MB) -> T:
    return as_stored(read_versioned_json(path, newest=newest, hint=hint, limit=limit), form, path, hint)
