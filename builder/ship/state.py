"""What `ship` has finished, kept so that no GPU work is done twice."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from builder.support.files import read_versioned_json, readable_json, write_atomic
from builder.support.formats import as_stored
from builder.support.json_records import JsonRecord

SHIP_FORMAT = 1
_AFRESH = "begin again with --restart"
Status = Literal["planned", "ok", "warning", "skipped", "not-run", "fail"]


@dataclass(frozen=True)
class ShipStep(JsonRecord):
    name: str
    status: Status
    summary: str
    details: list[str] = field(default_factory=list)
    profile: str | None = None
    report: str | None = None  # its file
    data: dict[str, Any] = field(default_factory=dict)  # what that file holds
    seconds: float = 0
    resumed: bool = False
    not_attached: tuple[str, ...] = ()  # a line for each registry that this failure did not reach

    json_omits = ("data",)

    @property
    def title(self) -> str:
        return f"{self.name} ({self.profile})" if self.profile else self.name


def step_that_stopped(steps: Sequence[ShipStep]) -> ShipStep | None:
    reached = [step for step in steps if step.status not in ("planned", "skipped")]
    return reached[-1] if reached and reached[-1].status in ("fail", "not-run") else None


@dataclass(frozen=True)
class BuiltImage:
    digest: str
    reference: str
    apart_from_tables: str  # equal for two builds that differ only in their tuned rows, kernels and what they accept
    top_layer: str | None = None  # it holds the rows


@dataclass
class ShipState:
    format: int = SHIP_FORMAT
    out: str | None = None
    untuned: BuiltImage | None = None
    done: dict[str, ShipStep] = field(default_factory=dict)  # by the step's name, image and settings

    @classmethod
    def read(cls, path: Path) -> "ShipState":
        if not path.is_file():
            return cls()
        return as_stored(read_versioned_json(path, newest=SHIP_FORMAT, hint=_AFRESH), cls, path, _AFRESH)

    def save(self, path: Path) -> None:
        write_atomic(path, readable_json(asdict(self)))
