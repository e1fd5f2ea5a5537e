"""What a dry run or an audit reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Severity = Literal["error", "slow"]  # a crash or a wrong result, or the rest
Stop = Literal["start", "request"]


@dataclass(frozen=True)
class Finding:
    kind: str
    file: str
    line: int
    message: str
    consequence: str
    remedy: str
    facts: Mapping[str, Any] = field(default_factory=dict)
    severity: Severity = "error"
    stops: Stop | None = None  # where the server stops, if it surely does

    def to_json(self) -> dict[str, Any]:
        return {**{name: value for name, value in vars(self).items() if name != "facts"}, **self.facts}

    @property
    def text(self) -> str:
        """What `match` under [[accept.findings]] is looked for in."""
        return f"{self.file} {self.message}"
