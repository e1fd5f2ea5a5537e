"""What a bisection found, as JSON and in words."""

import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from builder.bisect.candidates.candidate import Candidate
from builder.bisect.candidates.steps_between import Step
from builder.bisect.line_search import Culprit
from builder.bisect.plot import plot
from builder.bisect.search.noise import Ends, Metric, Noise, tally
from builder.bisect.trials.scheduler import Trials, result_word
from builder.support.files import readable_json, write_atomic
from builder.support.shorten import counted

BISECT_FORMAT = 1
_SHOWN_STEPS = 12
_MOST_OF_THE_CHANGE = 0.6


@dataclass
class Bisection:
    good_text: str
    bad_text: str
    good: Candidate
    bad: Candidate
    trials: Trials
    noise: Noise
    asked_confidence: float
    folder: Path
    notes: list[str]
    ends: Ends | None = None  # None if the trials ran out first
    culprits: list[Culprit] = field(default_factory=list)
    recipes: list[Path] = field(default_factory=list)  # manifests of the nearest good and bad candidates

    @property
    def verdict(self) -> str:
        if self.ends is None or not all(culprit.is_settled for culprit in self.culprits):
            return "inconclusive"
        if self.ends == "reversed":
            return "reversed"
        if self.ends == "same" or not all(culprit.steps for culprit in self.culprits):
            return "no-difference"
        if not self.culprits:
            return "confirmed"
        return "found" if all(culprit.is_single for culprit in self.culprits) else "range"

    def level(self, candidate: Candidate) -> str:
        values = self.trials.values(candidate)
        if isinstance(self.noise, Metric) and values:
            return f"{statistics.geometric_mean(values):.5g} over {counted(len(values), 'trial')}"
        if self.noise.is_exact and values:
            return f"{'fails' if values[0] else 'passes'} ({self.trials.of(candidate)[0].detail})"
        return f"fails {sum(values):g} of {len(values)} trials"

    def change(self, good: Candidate, bad: Candidate) -> dict[str, float] | None:
        """A metric's relative change from one to the other, with its interval."""
        sides = [tally(self.noise, self.trials.values(each)) for each in (good, bad)]
        if (
            not isinstance(self.noise, Metric)
            or not all(side.size for side in sides)
            or sides[0].size + sides[1].size < 3
        ):
            return None
        ratio = self.noise.ratio(sides[0], sides[1], self.asked_confidence)
        return {name: value - 1 for name, value in asdict(ratio).items()}

    def all_notes(self) -> list[str]:
        notes = list(self.notes)
        for culprit in (culprit for culprit in self.culprits if culprit.is_single):
            good, bad = (
                {n for trial in self.trials.of(each) for n in trial.notes} for each in (culprit.good, culprit.bad)
            )
            notes += [f"on the {'good' if note in good else 'bad'} side only: {note}" for note in sorted(good ^ bad)]
            whole = self.change(self.good, self.bad)
            own = self.change(culprit.good, culprit.bad)
            if whole and own:
                widest = max(abs(math.log1p(max(own[bound], -0.999999))) for bound in ("low", "high"))
                if widest < _MOST_OF_THE_CHANGE * abs(math.log1p(whole["value"])):
                    notes.append(f"it explains {own['value']:+.1%} of {whole['value']:+.1%}; bisect the rest from here")
        return list(dict.fromkeys(notes))


def _step_json(step: Step) -> dict[str, Any]:
    return {"kind": step.kind, "id": step.id, "title": step.title, "link": step.link}


def _culprit_json(finding: Bisection, culprit: Culprit) -> dict[str, Any]:
    named = _step_json(culprit.steps[0]) if culprit.is_single else dict.fromkeys(("kind", "id", "title", "link"))
    return {
        **named,
        "component": culprit.component or None,
        "effect": "fixes" if culprit.fixes else "breaks",
        "confidence": culprit.confidence,
        "suspects": list(map(_step_json, culprit.steps)),
        "inside": list(map(_step_json, culprit.inside)),
        "good": finding.trials.values(culprit.good),
        "bad": finding.trials.values(culprit.bad),
        "change": finding.change(culprit.good, culprit.bad),
    }


def save_report(finding: Bisection, metric: str | None, reproduce: str | None) -> dict[str, Any]:
    culprits = [culprit for culprit in finding.culprits if culprit.steps]
    first = culprits[0] if finding.verdict == "found" else None
    if metric and any(map(finding.trials.values, (finding.good, finding.bad))):
        chart = finding.folder / "plot.svg"
    else:
        chart = None
    if chart:
        ends = [finding.trials.values(each) for each in (finding.good, finding.bad)]
        write_atomic(chart, plot(str(metric), culprits[0].searched if culprits else None, *ends).encode())
    document = {
        "format": BISECT_FORMAT,
        "kind": "bisect",
        "good": finding.good_text,
        "bad": finding.bad_text,
        "verdict": finding.verdict,
        "first_bad": first.steps[0].id if first and not first.fixes else None,
        "first_good": first.steps[0].id if first and first.fixes else None,
        "range": [step.id for culprit in culprits if not culprit.is_single for step in culprit.steps],
        "together": len(culprits) > 1,
        "culprits": [_culprit_json(finding, culprit) for culprit in culprits],
        "metric": metric,
        "change": finding.change(finding.good, finding.bad),
        "notes": finding.all_notes(),
        "trials": [{**asdict(trial), "result": result_word(trial, finding.noise)} for trial in finding.trials.all],
        "plot": chart and str(chart),
        "reproduce": reproduce,
        "report": str(finding.folder / "bisect.json"),
    }
    write_atomic(finding.folder / "bisect.json", readable_json(document))
    return document


def _sides(finding: Bisection, good: Candidate, bad: Candidate) -> list[str]:
    lines = [f"  good: {finding.level(good)}", f"  bad:  {finding.level(bad)}"]
    if change := finding.change(good, bad):
        interval = f"{change['low']:+.1%} to {change['high']:+.1%} at {finding.asked_confidence:.0%}"
        lines.append(f"  change: {change['value']:+.1%} ({interval})")
    return lines


def _culprit_lines(finding: Bisection, culprit: Culprit) -> list[str]:
    steps = culprit.steps
    sure = "" if finding.noise.is_exact else f" (confidence {min(culprit.confidence, 0.999):.1%})"
    if culprit.is_single:
        kind = steps[0].kind if steps[0].kind in ("commit", "release", "image") else None
        what = f"first {'good' if culprit.fixes else 'bad'} {kind}" if kind else "the cause"
        lines = [f"{what}: {steps[0].title}{sure}", *([f"  {steps[0].link}"] if steps[0].link else [])]
    else:
        why = "those between them could not be tried" if culprit.is_settled else "the trials did not narrow it further"
        shown = [f"  {step.title}" for step in steps]
        if len(shown) > _SHOWN_STEPS:
            shown[_SHOWN_STEPS // 2 : -_SHOWN_STEPS // 2] = [f"  ... {len(shown) - _SHOWN_STEPS} more"]
        lines = [f"the {'fix' if culprit.fixes else 'cause'} is among these {len(steps)}{sure}; {why}:", *shown]
    return [*lines, *(f"  in {step.title}" for step in culprit.inside), *_sides(finding, culprit.good, culprit.bad)]


def in_words(finding: Bisection) -> list[str]:
    verdict = finding.verdict
    culprits = [culprit for culprit in finding.culprits if culprit.steps]
    headings = {
        "no-difference": "no real difference between the ends",
        "confirmed": "the ends differ",
        "reversed": "the good end is the worse one; to find a fix, name the fixed end as --good"
        + (", and for a metric check --lower-is-better" if isinstance(finding.noise, Metric) else ""),
        "inconclusive": "no answer yet; the same command with a higher --max-trials goes on from here",
    }
    lines = [headings[verdict], *_sides(finding, finding.good, finding.bad)] if verdict in headings else []
    if len(culprits) > 1:
        lines.append(f"only these {len(culprits)} changes together cause it")
    lines += [line for culprit in culprits for line in _culprit_lines(finding, culprit)]
    ran = sum(trial.log is not None for trial in finding.trials.all)
    skipped = sum(trial.value is None for trial in finding.trials.all)
    return [*lines, *(f"note: {note}" for note in finding.all_notes()), f"{ran} trials; {skipped} skipped"]
