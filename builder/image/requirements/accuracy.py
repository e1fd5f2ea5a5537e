"""Accuracy as a condition of release."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from builder.recipe.evaluation import TAU2, TAU2_TASKS, Evaluation, Requirement
from builder.recipe.manifest import Manifest
from builder.recipe.sources.questions import questions_for, reported_name
from builder.support.errors import BadInput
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
    questions = questions_for(asked)
    floors: list[AccuracyFloor] = []
    known = [*asked.runs, *([TAU2] if set(TAU2_TASKS) <= set(asked.runs) else [])]
    for each in asked.require:
        if each.task and each.task not in known:
            raise BadInput(f"{manifest.path}: [eval] does not run {each.task}", hint=did_you_mean(each.task, known))
        for task in [each.task] if each.task else asked.runs:
            name = reported_name(task, questions)
            method = asked.method_of(task)
            if each.floor is not None:
                floors.append(AccuracyFloor(name, each.metric, each.floor, method))
            if each.reference:
                floors += _from_reference(each, name, method)
    return tuple(floors)
