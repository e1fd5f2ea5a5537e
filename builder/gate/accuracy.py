"""Accuracy as a condition of release."""

import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from builder.errors import BadInput
from builder.recipe.evaluation import TAU2, TAU2_TASKS, Evaluation, Requirement
from builder.recipe.manifest import Manifest
from builder.records.reports import report_id
from builder.sources.questions import questions_for, reported_name
from builder.support.files import read_versioned_json
from builder.support.suggest import did_you_mean

Report = Mapping[str, Any]


@dataclass(frozen=True)
class AccuracyFloor:
    task: str  # as a report names it
    metric: str | None  # None: each of them
    least: float
    method: dict[str, Any]
    origin: str = "the recipe's floor"

    @property
    def check(self) -> str:
        return f"accuracy/{self.task}"


class AccuracyStanding(NamedTuple):
    missing: dict[str, str]
    failures: dict[str, str]


def _results(report: Report) -> list[Report]:
    """A report may come from anyone."""
    results = report.get("results") if report.get("kind") == "eval" else None
    entries = [each for each in results if isinstance(each, dict)] if isinstance(results, list) else []
    scored = [each for each in entries if isinstance(each.get("score"), int | float) and "metric" in each]
    return [{"method": report.get("settings"), **each} for each in scored if each.get("higher_is_better", True)]


def _from_reference(asked: Requirement, task: str, method: dict[str, Any]) -> Iterator[AccuracyFloor]:
    assert asked.reference and asked.max_drop is not None
    file = asked.reference / "eval.json" if asked.reference.is_dir() else asked.reference
    hint = "give the eval.json of a run with the recipe's [eval]"
    results = _results(read_versioned_json(file, newest=1, hint=hint))
    if not (results := [r for r in results if r.get("task") == task and asked.metric in (None, r["metric"])]):
        raise BadInput(f"{file} has no score for {task} {asked.metric or ''}".strip(), hint=hint)
    for result in results:
        if result["method"] != method:
            raise BadInput(f"{file} scored {task} with {result['method']}, and the recipe asks for {method}", hint=hint)
        origin = f"the reference's {result['score']:.4f} less {asked.max_drop:g}"
        yield AccuracyFloor(task, result["metric"], round(result["score"] - asked.max_drop, 9), method, origin)


def floors_of(manifest: Manifest) -> tuple[AccuracyFloor, ...]:
    asked = manifest.evaluation or Evaluation()
    if not asked.require:
        return ()
    questions, floors = questions_for(asked), list[AccuracyFloor]()
    known = [*asked.runs, *([TAU2] if set(TAU2_TASKS) <= set(asked.runs) else [])]
    for each in asked.require:
        if each.task and each.task not in known:
            raise BadInput(f"{manifest.path}: [eval] does not run {each.task}", hint=did_you_mean(each.task, known))
        for task in [each.task] if each.task else asked.runs:
            name, method = reported_name(task, questions), asked.method_of(task)
            floors += [] if each.floor is None else [AccuracyFloor(name, each.metric, each.floor, method)]
            floors += _from_reference(each, name, method) if each.reference else ()
    return tuple(floors)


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


def accuracy_standing(
    floors: Sequence[AccuracyFloor], model: str, reports: Sequence[Report], untrusted: Sequence[Report] = ()
) -> AccuracyStanding:
    """All runs count, by their mean, so that trying again until one is lucky gains little."""
    standing = AccuracyStanding({}, {})
    for floor in floors:
        passed_over: list[str] = []
        if not (trusted := _scores(floor, reports, model, passed_over)):
            causes = "; ".join(sorted(set(passed_over))[:3])
            standing.missing[floor.check] = f"no run counts: {causes}" if causes else "not run"
        for metric, scores in [*trusted.items(), *_scores(floor, [*reports, *untrusted], model, []).items()]:
            if not round(mean := statistics.fmean(scores), 9) >= floor.least:
                runs = f", the mean of {len(scores)} runs," * (len(scores) > 1)
                standing.failures[floor.check] = f"{metric} {mean:.4f}{runs} is under {floor.least:.4f}, {floor.origin}"
    return standing
