"""The lines of a server's log that mean a fault or a slow path: ours, and a team's own."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from builder.errors import BadInput
from builder.recipe.schema import Flag, ListOf, Table, Text, Whole, read_toml, validate

_FIELDS = ("name", "pattern", "cause", "remedy")
_ENTRY = Table({**dict.fromkeys(_FIELDS, Text()), "ended_by": Text(), "note": Flag()})
_SCHEMA = Table({"format": Whole(1, 1), "signature": ListOf(_ENTRY)})


@dataclass(frozen=True)
class Signature:
    name: str
    pattern: re.Pattern[str]
    cause: str
    remedy: str
    ended_by: re.Pattern[str] | None = None  # a line that matches this, with the same groups, takes the finding back
    note: bool = False  # it is shown, and fails nothing

    def to_json(self) -> dict[str, Any]:
        entry = {**vars(self), "pattern": self.pattern.pattern, "ended_by": self.ended_by and self.ended_by.pattern}
        return {name: value for name, value in entry.items() if value}


def signature_from(entry: Mapping[str, Any], where: str) -> Signature:
    def compiled(key: str) -> re.Pattern[str]:
        try:
            return re.compile(entry[key])
        except (re.error, OverflowError, RecursionError) as error:
            raise BadInput(f"{where}.{key}: {error}", hint="write a Python regular expression") from error

    if missing := [name for name in _FIELDS if name not in entry]:
        raise BadInput(f"{where}.{missing[0]} is missing", hint=f"give each {', '.join(_FIELDS)}")
    ended_by = compiled("ended_by") if "ended_by" in entry else None
    return Signature(
        entry["name"], compiled("pattern"), entry["cause"], entry["remedy"], ended_by, entry.get("note", False)
    )


def read_signatures(files: Iterable[Path]) -> list[Signature]:
    signatures = []
    for path in files:
        validate(data := read_toml(path), _SCHEMA, path)
        for index, entry in enumerate(data.get("signature", ())):
            signatures.append(signature_from(entry, f"{path}: signature[{index}]"))
    return signatures


def load_signatures(own_files: Iterable[Path] = ()) -> list[Signature]:
    """The built-in ones, and those of these files."""
    return read_signatures([Path(__file__).with_name("signatures.toml"), *own_files])
