"""What a run of the gate does toward a release, told before the servers start and again at the end."""

from dataclasses import dataclass
from typing import Any

from builder.gate.report import Report
from builder.image.labels import KIND_LABEL
from builder.image.recorded import Recorded
from builder.image.requirements.from_image import need_of
from builder.image.requirements.requirements import Need
from builder.image.requirements.settings import Strength
from builder.oci.model import Image
from builder.oci.registry import RegistryStore
from builder.release.attached import attached_evidence, reports_among
from builder.release.status import failures_after_a_pass, standing_of
from builder.support.context import Context
from builder.support.errors import DayzeroError
from builder.support.reports import local_reports, report_id


@dataclass(frozen=True)
class Aim:
    """The image's need, and the reports that were known when the run began."""

    need: Need
    earlier: list[dict[str, Any]]

    @property
    def earlier_ids(self) -> list[str]:
        return sorted({report_id(report) for report in self.earlier if report.get("kind") == "smoke"})


def aim_at(image: Image, strength: Strength, context: Context) -> Aim | None:
    """None for an image that dayzero did not build."""
    if KIND_LABEL not in image.labels:
        return None
    need = need_of(Recorded(image, image.digest))
    reports = local_reports(image.digest, context.cache)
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
