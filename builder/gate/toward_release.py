"""What a run of the gate does toward a release, told before the servers start and again at the end."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from builder.errors import DayzeroError
from builder.gate.image_need import need_of
from builder.gate.need import Need
from builder.gate.report import Check, Report, now
from builder.gate.standing import standing_of
from builder.gate.strength import Strength
from builder.image.recorded import Recorded
from builder.oci.model import Image
from builder.oci.registry import RegistryStore
from builder.records.attached import attached_evidence, reports_among
from builder.records.builds import KIND_LABEL
from builder.records.reports import local_reports, report_id
from builder.support.context import Context


@dataclass(frozen=True)
class Aim:
    """The image's need, and the reports that were known when the run began."""

    need: Need
    earlier: list[dict[str, Any]]

    @property
    def earlier_ids(self) -> list[str]:
        return sorted({report_id(report) for report in self.earlier if report.get("kind") == "smoke"})


def failures_after_a_pass(need: Need, strength: Strength, digest: str, reports: list[dict[str, Any]]) -> list[str]:
    """The failures of the gate that would be left if a run of this strength passed every needed check now."""
    checks = [Check(name, "pass", "") for name in need.checks]
    after = list(map(report_id, reports))
    passing = Report("full", need.name, Path(), digest, checks=checks, strength=strength, finished=now(), after=after)
    failures = standing_of(replace(need, accuracy=()), digest, [*reports, passing.to_json()]).failures
    return [f"{check}: {why}" for check, why in failures.items()]


def aim_at(image: Image, strength: Strength, context: Context) -> Aim | None:
    """None for an image that dayzero did not build."""
    if KIND_LABEL not in image.labels:
        return None
    need, reports = need_of(Recorded(image, image.digest)), local_reports(image.digest, context.cache)
    if isinstance(image.store, RegistryStore):
        try:
            reports += reports_among(attached_evidence(image.store, image.digest))
        except DayzeroError as error:
            context.progress.say(f"warning: the image's attached reports could not be read: {error.message}")
    if weaker := need.shortfalls_of(strength):
        context.progress.say(f"warning: this run will not count for a release: {'; '.join(weaker)}")
    else:
        for failure in failures_after_a_pass(need, strength, image.digest, reports):
            context.progress.say(f"warning: even a pass will not release the image, since it failed {failure}")
    if need.strength.lower_bars(strength):
        context.progress.say(
            "warning: this run is stricter than the image asks; a failure will stand until a run as strict passes"
        )
    return Aim(need, reports)


def toward_release(report: Report, aim: Aim | None) -> dict[str, Any]:
    if aim is None or report.image_digest is None or report.strength is None:
        why = "dayzero did not build the image" if report.image_digest else "it names no image"
        return {"counts": False, "why_not": [why], "ready": False, "missing": [], "failures": [], "lines": []}
    why_not = aim.need.shortfalls_of(report.strength)
    if report.weights and report.weights.why_not:
        why_not.append(report.weights.why_not)
    if not any((check.name, check.result) == ("gpu", "pass") for check in report.checks):
        why_not.append("the check of the GPU did not pass")
    standing = standing_of(aim.need, report.image_digest, [*aim.earlier, report.to_json()])
    return {"counts": not why_not, "why_not": why_not, **standing.to_json(), "lines": standing.lines()}
