"""What the commands on tables report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from builder.support.json_records import JsonRecord, as_json
from builder.support.verdicts import Verdict
from builder.tables.columns import key_json
from builder.tables.lookup import Coverage
from builder.tables.table import Key, Problem

_SHOWN_PROBLEMS = 50


def problem_lines(problems: Sequence[Problem], word: str = "") -> list[str]:
    if len(problems) > _SHOWN_PROBLEMS:
        more = [f"and {len(problems) - _SHOWN_PROBLEMS} more; --json lists them all"]
    else:
        more = []
    return [*(f"{word}{problem}" for problem in problems[:_SHOWN_PROBLEMS]), *more]


@dataclass(frozen=True)
class TableCheck(JsonRecord):
    rows: int
    problems: list[Problem]
    warnings: list[Problem]
    not_checked: list[str]
    against: str  # the aiter, in words

    json_omits = ("against",)

    @property
    def verdict(self) -> Verdict:
        return "fail" if self.problems else "pass"


@dataclass(frozen=True)
class TableMerge(JsonRecord):
    rows: int
    out: Path
    left_out: Sequence[Problem]
    not_checked: list[str]


@dataclass(frozen=True)
class TableCoverage:
    layouts: list[Coverage]
    unmet: list[str]
    not_checked: list[str]
    verdict: Verdict

    def to_json(self) -> dict[str, Any]:
        layouts = [
            {
                "profile": each.profile.name,
                "layout": each.profile.layout,
                "tuned": [bucket.tokens for bucket in each.buckets if bucket.table],
                "untuned": each.untuned,
            }
            for each in self.layouts
        ]
        return {"layouts": layouts, "unmet": self.unmet, "not_checked": self.not_checked}


@dataclass(frozen=True)
class LoggedFallbacks:
    fallbacks: dict[Key, int]  # with the count of their lines
    tuned: int

    @property
    def verdict(self) -> Verdict:
        return "fail" if self.fallbacks else "pass"

    def to_json(self) -> dict[str, Any]:
        fallbacks = [{"key": key_json(key), "lines": count} for key, count in self.fallbacks.items()]
        return {"fallbacks": fallbacks, "tuned": self.tuned}


@dataclass(frozen=True)
class TableTuning:
    asked: int = 0
    out: Path | None = None
    rows: int = 0
    missing: Sequence[Key] = ()
    rejected: Sequence[Problem] = ()
    failures: Mapping[Path, int] = field(
        default_factory=dict
    )  # the log of each tuner that ended badly, with its status

    @property
    def verdict(self) -> Verdict:
        return "fail" if self.missing else "pass"

    def to_json(self) -> dict[str, Any]:
        left = {"missing": list(map(key_json, self.missing)), "rejected": as_json(self.rejected)}
        return {"out": str(self.out) if self.out else None, "rows": self.rows, **left}
