"""Holding eval reports against the accuracy that a release needs."""

import re
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from builder.image.requirements.accuracy import AccuracyFloor, Report, _results
from builder.support.reports import report_id


class AccuracyStatus(NamedTuple):
    missing: dict[str, str]
    failures: dict[str, str]


def _why_another_model(report: Report, model: str) -> str | None:
    """The same image also serves the checkpoint that ours is compared with."""
    served = report.get("model")
    if isinstance(weights := report.get("weights"), dict):
        is_the_model = weights.get("model") == model
        if not is_the_model and weights.get("why_not"):
            return str(weights["why_not"])
    else:  # an earlier dayzero, or a run with --url, recorded only the name
        name = re.escape(model.rstrip("/").rpartition("/")[2].lower())
        is_the_model = bool(re.search(rf"(^|/){name}$|--{name}/snapshots/\w+$", str(served).rstrip("/").lower()))
    return None if is_the_model else f"it served {served}, not {model}"


def _scores(
    floor: AccuracyFloor, reports: Iterable[Report], model: str, passed_over: list[str]
) -> dict[str, list[float]]:
    scores: dict[str, list[float]] = {}
    for report in {report_id(report): report for report in reports}.values():
        for result in (each for each in _results(report) if each.get("task") == floor.task):
            if isinstance(hardware := report.get("hardware"), dict) and hardware.get("on_cpu"):
                passed_over.append("it ran on the CPU")
            elif why := _why_another_model(report, model):
                passed_over.append(why)
            elif result["method"] != floor.method:
                passed_over.append(f"it used {result['method']}, not {floor.method}")
            elif floor.metric not in (None, result["metric"]):
                passed_over.append(f"it has no metric {floor.metric}")
            else:
                scores.setdefault(str(result["metric"]), []).append(result["score"])
    return scores


def accuracy_status(
    floors: Sequence[AccuracyFloor], model: str, reports: Sequence[Report], untrusted: Sequence[Report] = ()
) -> AccuracyStatus:
    """All runs count, by their mean, so that trying again until one is lucky gains little."""
    status = AccuracyStatus({}, {})
    for floor in floors:
        passed_over: list[str] = []
        if not (trusted := _scores(floor, reports, model, passed_over)):
            causes = "; ".join(sorted(set(passed_over))[:3])
            status.missing[floor.check] = f"no run qualifies: {causes}" if causes else "not run"
        for metric, scores in [*trusted.items(), *_scores(floor, [*reports, *untrusted], model, []).items()]:
            if not round(mean := statistics.fmean(scores), 9) >= floor.least:
                runs = f", the mean of {len(scores)} runs," if len(scores) > 1 else ""
                status.failures[floor.check] = f"{metric} {mean:.4f}{runs} is under {floor.least:.4f}, {floor.origin}"
    return status
