"""What a run of the gate does toward a release, told before the servers start and again at the end."""

from dataclasses import dataclass
from typing import Any

from builder.gate.report import ReleaseSummary, SmokeReport
from builder.image.labels import KIND_LABEL
from builder.image.recorded import ImageRecord
from builder.image.requirements.from_image import requirements_of
from builder.image.requirements.record import ReleaseRequirements
from builder.image.requirements.settings import GateSettings
from builder.oci.model import Image
from builder.oci.registry import RegistryStore
from builder.release.attached import attached_evidence, reports_among
from builder.release.status import failures_after_a_pass, release_status
from builder.support.context import Context
from builder.support.errors import DayzeroError
from builder.support.reports import local_reports, report_id


@dataclass(frozen=True)
class ReleaseGoal:
    """The image's need, and the reports that were known when the run began."""

    requirements: ReleaseRequirements
    earlier: list[dict[str, Any]]

    @property
    def earlier_ids(self) -> list[str]:
        return sorted({report_id(report) for report in self.earlier if report.get("kind") == "smoke"})


def release_goal_for(image: Image, gate_settings: GateSettings, context: Context) -> ReleaseGoal | None:
    """None for an image that dayzero did not build."""
    if KIND_LABEL not in image.labels:
        return None
    requirements = requirements_of(ImageRecord(image, image.digest))
    reports = local_reports(image.digest, context.cache)
    if isinstance(image.store, RegistryStore):
        try:
            reports += reports_among(attached_evidence(image.store, image.digest))
        except DayzeroError as error:
            context.progress.say(f"warning: the image's attached reports could not be read: {error.message}")
    if weaker := requirements.shortfalls_of(gate_settings):
        context.progress.say(f"warning: this run will not qualify for a release: {'; '.join(weaker)}")
    else:
        for failure in failures_after_a_pass(requirements, gate_settings, image.digest, reports):
            context.progress.say(f"warning: even a pass will not release the image, since it failed {failure}")
    if requirements.gate_settings.looser_limits(gate_settings):
        context.progress.say(
            "warning: this run is stricter than the image asks; a failure stays unresolved until a run as strict passes"
        )
    return ReleaseGoal(requirements, reports)


def release_summary(report: SmokeReport, goal: ReleaseGoal | None) -> ReleaseSummary:
    if goal is None or report.image_digest is None or report.gate_settings is None:
        why = "dayzero did not build the image" if report.image_digest else "it names no image"
        return {"counts": False, "why_not": [why], "ready": False, "missing": [], "failures": [], "lines": []}
    why_not = goal.requirements.shortfalls_of(report.gate_settings)
    if report.weights and report.weights.why_not:
        why_not.append(report.weights.why_not)
    if not any((check.name, check.result) == ("gpu", "pass") for check in report.checks):
        why_not.append("the check of the GPU did not pass")
    status = release_status(goal.requirements, report.image_digest, [*goal.earlier, report.to_json()])
    return ReleaseSummary(
        counts=not why_not,
        why_not=why_not,
        ready=status.is_met,
        missing=list(status.missing),
        failures=list(status.failures),
        lines=status.lines(),
    )
