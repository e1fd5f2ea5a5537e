"""What a search has measured, kept so that no trial is repeated."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from builder.search.rounds import TrialResult
from builder.support.files import readable_json, write_atomic
from builder.support.formats import read_stored

SEARCH_FORMAT = 1


@dataclass(frozen=True)
class Figures:
    """Of a candidate's latest trial, at the knee or in a single stream."""

    ttft: float | None  # seconds, at the 95th percentile
    seconds_a_token: float | None  # for one request
    rate: float | None  # of requests
    report: str  # its bench.json


@dataclass
class SearchState:
    format: int = SEARCH_FORMAT
    out: str | None = None
    image: str | None = None  # the reference that trials run
    digests: list[str] = field(default_factory=list)  # of the first image, and of each that tuning made of it
    to_tune: list[str] | None = None  # the candidates that had untuned shapes at first
    is_tuning: bool = False  # the manifest may have tables that no image has yet
    results: list[TrialResult] = field(default_factory=list)
    figures: dict[str, Figures] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "SearchState":
        return (
            read_stored(path, cls, newest=SEARCH_FORMAT, hint="begin again with --restart") if path.is_file() else cls()
        )

    def save(self, path: Path) -> None:
        write_atomic(path, readable_json(msgspec.to_builtins(self)))
