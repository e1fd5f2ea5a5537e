"""A stored smoke report, of this dayzero or an earlier one, as a run of the gate that can be weighed."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import msgspec

from builder.image.requirements.record import ReleaseRequirements
from builder.image.requirements.settings import ALLOW_UNTUNED, GateSettings
from builder.support.reports import report_id

UNNAMED = "the gate"  # the id of a failure that its report does not name
_DAMAGE = (msgspec.ValidationError, ValueError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True)
class GateRun:
    id: str
    passed: frozenset[str]  # the ids of the checks that passed on a GPU
    failed: Mapping[str, str]  # the detail of each that failed
    gate_settings: GateSettings | None  # None where the report does not say what was run
    times: tuple[float, float] | None  # its start and its end; the first edition of the gate kept none
    after: frozenset[str]

    def is_later_than(self, other: "GateRun") -> bool:
        """What a run knew of when it began counts before the clocks, which differ between machines."""
        if other.id in self.after:
            return True
        if self.id == other.id or self.id in other.after or not (self.times and other.times):
            return False
        return self.times[0] >= other.times[1]


def run_of(report: Mapping[str, Any], requirements: ReleaseRequirements) -> GateRun:
    """A damaged report shows no pass, and still shows its failure."""
    listed = report["checks"] if isinstance(report.get("checks"), list) else []
    checks = [(_id_of(check, report), check) for check in listed if isinstance(check, dict)]
    failed = {name: str(check.get("detail", "")) for name, check in checks if check.get("result") == "fail"}
    if report.get("verdict") == "fail" and not failed:
        failed = {UNNAMED: "a report's verdict is a failure"}
    on_cpu = tuple(name.removesuffix("on-gpu") for name, _ in checks if name.endswith("/on-gpu"))
    passed = {name for name, check in checks if check.get("result") == "pass" and not name.startswith(on_cpu)}
    gate_settings = None
    times = None
    after = frozenset[str]()
    with suppress(*_DAMAGE):
        if "strength" in report:
            gate_settings = msgspec.convert(report["strength"], GateSettings)
        else:
            gate_settings = _first_edition(report, requirements)
    with suppress(*_DAMAGE):
        started, finished = (datetime.fromisoformat(report[name]).timestamp() for name in ("started", "finished"))
        times = (started, finished)
        after = frozenset(report["after"])
    return GateRun(report_id(report), frozenset(passed if "gpu" in passed else ()), failed, gate_settings, times, after)


def _id_of(check: Mapping[str, Any], report: Mapping[str, Any]) -> str:
    """Before checks had ids, the profile stood in a check's name only if the run had several."""
    name = str(check.get("id") or check.get("name") or UNNAMED)
    if "id" in check or "/" not in name:
        return name
    with suppress(*_DAMAGE):
        profiles = report["settings"]["profile"].split(",")
        if len(profiles) == 1:
            return f"{profiles[0]}/{name}"
        for profile in profiles:
            if name.startswith((f"{profile}-depth-", f"{profile}-no-speculation/")):
                return f"{profile}/{name[len(profile) + 1 :]}"
    return name


def _first_edition(report: Mapping[str, Any], requirements: ReleaseRequirements) -> GateSettings:
    """Such a report names its manifest and its profiles, and does not say what they held."""
    settings = report["settings"]
    own = requirements.gate_settings
    setup = {"gpu": settings["gpu"], "manifest": report["manifest"]}
    limits = {"edition": 1.0}
    if report["level"] == "full" and "model" in settings:
        setup["model"] = settings["model"]
        limits |= {name: float(value) for name, value in settings["limits"].items()}
    allowed = frozenset([ALLOW_UNTUNED] if settings["allow_untuned"] else [])
    return replace(own, setup=setup, limits=limits, excuses=own.excuses | allowed)


def passes_the_gate(report: dict[str, Any], digest: str) -> bool:
    """Whether it is a full run on this image with nothing but passes. `standing_of` says if that makes a release."""
    checks = report["checks"] if isinstance(report.get("checks"), list) else []
    all_pass = bool(checks) and all(isinstance(check, dict) and check.get("result") == "pass" for check in checks)
    described = (report.get("kind"), report.get("level"), report.get("verdict"), report.get("image_digest"))
    return described == ("smoke", "full", "pass", digest) and all_pass
