"""Results as the JSON that `--json` prints."""

import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, ClassVar

import msgspec


def as_json(value: object) -> Any:
    """As `msgspec.to_builtins`, but a record with a `to_json` of its own has its say."""
    if hasattr(value, "to_json"):
        return value.to_json()
    if isinstance(value, Mapping):
        return {name: as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return msgspec.to_builtins(value, enc_hook=os.fspath, order="deterministic")


class JsonRecord:
    """A base for a dataclass whose JSON has a key for each field."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    json_omits: ClassVar[tuple[str, ...]] = ()
    json_names: ClassVar[Mapping[str, str]] = {}  # the key of a field, where it is not the field's name

    def to_json(self) -> dict[str, Any]:
        names = [field.name for field in fields(self) if field.name not in self.json_omits]
        return {self.json_names.get(name, name): as_json(getattr(self, name)) for name in names}
