"""A result is passed, failed or not run."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["pass", "fail", "not-run"]


def overall(results: Collection[str]) -> Verdict:
    """A pass only if something ran and everything passed."""
    if "fail" in results:
        return "fail"
    if set(results) == {"pass"}:
        return "pass"
    return "not-run"


@dataclass(frozen=True)
class Check:
    name: str
    result: Verdict
    detail: str


def judged(name: str, is_good: object, detail: str) -> Check:
    return Check(name, "pass" if is_good else "fail", detail)
