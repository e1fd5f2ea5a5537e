"""The lines of a server's log that mean a fault or a slow path: ours, and a team's own."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from builder.recipe.toml_files import read_toml
from builder.support.errors import BadInput
from builder.support.formats import Line, Section, as_written


class SignatureEntry(Section):
    name: Line
    pattern: Line
    cause: Line
    remedy: Line
    ended_by: Line | None = None
    note: bool = False


class _SignatureFile(Section):
    format: Annotated[int, Meta(ge=1, le=1)] = 1
    signature: tuple[SignatureEntry, ...] = ()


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


def signature_from(entry: SignatureEntry, where: str) -> Signature:
    def compiled(key: str) -> re.Pattern[str]:
        try:
            return re.compile(getattr(entry, key))
        except (re.error, OverflowError, RecursionError) as error:
            raise BadInput(f"{where}.{key}: {error}", hint="write a Python regular expression") from error

    ended_by = compiled("ended_by") if entry.ended_by else None
    return Signature(entry.name, compiled("pattern"), entry.cause, entry.remedy, ended_by, entry.note)


def read_signatures(files: Iterable[Path]) -> list[Signature]:
    signatures = []
    for path in files:
        for index, entry in enumerate(as_written(read_toml(path), _SignatureFile, path).signature):
            signatures.append(signature_from(entry, f"{path}: signature[{index}]"))
    return signatures


def load_signatures(own_files: Iterable[Path] = ()) -> list[Signature]:
    """The built-in ones, and those of these files."""
    return read_signatures([Path(__file__).with_name("signatures.toml"), *own_files])
