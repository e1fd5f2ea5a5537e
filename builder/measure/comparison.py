"""Two reports side by side. A regression is a change for the worse whose whole interval is past the tolerance."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from builder.support.errors import BadInput
from builder.support.files import read_versioned_json
from builder.support.statistics import (
    Interval,
    difference_interval,
    mean_interval,
    paired_shares_interval,
    ratio_interval,
)

REPORT_FORMAT = 1
CONFIDENCE = 0.95  # for all rows together
_REMAKE = "give a bench.json or eval.json that dayzero wrote"
_TELLING_SETTINGS = {"model_path": "models", "device": "devices", "tp_size": "TP sizes", "dp_size": "DP sizes"}
TOO_FEW = "too few questions to tell"
MARGIN = 0.01
Report = Mapping[str, Any]


@dataclass(frozen=True)
class ComparedRow:
    name: str
    old: float
    new: float
    change: Interval | None  # a share for speeds, a difference for scores; None with too few samples
    is_score: bool
    verdict: str  # regression, improvement, no clear change, not-run
    errors: tuple[float | None, float | None] = (None, None)  # the standard errors of A and B
    questions: int | None = None
    moved: tuple[int, int] | None = None  # the questions that got better and worse, where answers were paired
    reading: str = ""  # what no clear change in accuracy shows

    def cells(self) -> list[str]:
        def signed(value: float) -> str:
            return f"{value:+.3f}" if self.is_score else f"{value:+.1%}"

        if self.change:
            change = f"{signed(self.change.value)} ({signed(self.change.low)} to {signed(self.change.high)})"
        else:
            change = "too few samples"
        name = f"{self.name} ({self.questions} questions)" if self.questions else self.name
        pairs = zip((self.old, self.new), self.errors, strict=True)
        values = [f"{value:.4g}" if error is None else f"{value:.3f} +/- {error:.3f}" for value, error in pairs]
        if self.moved:
            change += f"; {self.moved[0]} better, {self.moved[1]} worse"
        return [name, *values, change, self.reading or self.verdict]


HEADINGS = ["measure", "A", "B", "change (interval)", "verdict"]


def read_report(path: Path) -> Report:
    if path.is_dir():
        path = next(
            (file for name in ("bench.json", "eval.json") if (file := path / name).is_file()), path / "bench.json"
        )
    report = read_versioned_json(path, newest=REPORT_FORMAT, hint=_REMAKE)
    if report.get("kind") not in ("bench", "eval"):
        raise BadInput(f"{path} is not a bench or eval report", hint=_REMAKE)
    return report


def _row(
    name: str, old: float, new: float, change: Interval | None, is_score: bool, more_is_better: bool, tolerance: float
) -> ComparedRow:
    verdict = "not-run" if change is None else "no clear change"
    if change and (change.high < -tolerance or change.low > tolerance):
        verdict = "improvement" if (change.value > 0) == more_is_better else "regression"
    return ComparedRow(name, old, new, change, is_score, verdict)


def _points(report: Report) -> dict[str, Any]:
    single = {"single stream": report["single_stream"]} if report["single_stream"] else {}
    return single | {f"{point['rate']:g} rps": point for point in report["sweep"]}


def _with_stalls(
    name: str, old: list[float], new: list[float], confidence: float, tolerance: float
) -> Iterator[ComparedRow]:
    """A window without tokens has no logarithm, so differences are compared; and such windows are counted."""
    level = statistics.fmean(old)
    change = None
    if level and len(old) > 1:
        change = mean_interval([(y - x) / level for x, y in zip(old, new, strict=True)], confidence)
    yield _row(f"{name}: tok/s/node while loaded", level, statistics.fmean(new), change, False, True, tolerance)
    more = new.count(0) - old.count(0)
    # One such window can be a slow first token; more are a stall.
    yield _row(f"{name}: windows with no token", old.count(0), new.count(0), Interval(more, more, more), True, False, 1)


def _unfinished(old: Report, new: Report) -> Iterator[ComparedRow]:
    """What one run measured and the other did not reach."""
    for stopped, other in ((old, new), (new, old)):
        for name, point in _points(other).items() if stopped.get("stopped") else ():
            if name not in _points(stopped):
                rates = [point["tokens_per_second"] if side is other else 0.0 for side in (old, new)]
                yield ComparedRow(f"{name}: tok/s/node", rates[0], rates[1], None, False, "not-run")


def notes_on(old: Report, new: Report) -> list[str]:
    """What differs between the runs, apart from their images, and may explain a change."""

    def told(report: Report, setting: str) -> str:
        servers = report.get("servers")
        described = [each for each in servers.values() if isinstance(each, dict)] if isinstance(servers, dict) else []
        return ", ".join(sorted({str(each[setting]) for each in described if each.get(setting)}))

    notes = [
        f"the {what} differ: A has {told(old, setting) or 'none named'}, B has {told(new, setting) or 'none named'}"
        for setting, what in _TELLING_SETTINGS.items()
        if told(old, setting) != told(new, setting)
    ]
    stops = zip("AB", (old.get("stopped"), new.get("stopped")), strict=True)
    return notes + [f"{letter} stopped before its end: {why}" for letter, why in stops if why]


def _bench_rows(old: Report, new: Report, tolerance: float) -> Iterator[ComparedRow]:
    ours = _points(new)
    theirs = _points(old)
    shared = [name for name in theirs if name in ours]
    confidence = 1 - (1 - CONFIDENCE) / max(4 * len(shared), 1)

    def speed(name: str, a: list[float], b: list[float], more_is_better: bool, paired: bool = False) -> ComparedRow:
        ratio = ratio_interval(b, a, confidence, paired=paired) if min(len(a), len(b)) > 1 else None
        change = ratio and Interval(ratio.value - 1, ratio.low - 1, ratio.high - 1)
        means = (statistics.geometric_mean(samples) if samples else 0.0 for samples in (a, b))
        return _row(name, next(means), next(means), change, False, more_is_better, tolerance)

    for name in shared:
        a = theirs[name]
        b = ours[name]
        if "tokens_by_window" in a:  # the same arrivals in both runs, so the windows pair up
            seconds = old["settings"]["seconds"] / len(a["tokens_by_window"])
            pairs = [
                (x / seconds, y / seconds)
                for x, y in zip(a["tokens_by_window"], b["tokens_by_window"], strict=True)
                if x or y
            ]
            before = [x for x, _ in pairs]
            after = [y for _, y in pairs]
            if all(before) and all(after):
                yield speed(f"{name}: tok/s/node while loaded", before, after, True, paired=True)
            else:
                yield from _with_stalls(name, before, after, confidence, tolerance)
        yield speed(f"{name}: decode tok/s a request", a["samples"]["decode_rate"], b["samples"]["decode_rate"], True)
        yield speed(f"{name}: TTFT, s", a["samples"]["ttft"], b["samples"]["ttft"], False)
        shares = [
            (p["success_rate"], math.sqrt(p["success_rate"] * (1 - p["success_rate"]) / p["requests"])) for p in (b, a)
        ]
        yield _row(
            f"{name}: success rate",
            shares[1][0],
            shares[0][0],
            difference_interval(*shares[0], *shares[1], confidence),
            True,
            True,
            0,
        )
    yield from _unfinished(old, new)


def _differences(result: Report, old: Report, new: Report) -> list[list[float]] | None:
    """By question, for the task or for each that it is the mean of. None for a report that kept no answers."""
    groups = []
    for task in result.get("parts") or [result["task"]]:
        own = ([r for r in each["results"] if r["task"] == task] for each in (old, new))
        a, b = (
            next(r for r in rs if "parts" in result or r["metric"] == result["metric"]).get("answers") for rs in own
        )
        if not (a and b):
            return None
        if a.keys() != b.keys():
            raise BadInput(f"the two reports asked other questions of {task}", hint="run both on the same data")
        groups.append([b[question] - a[question] for question in a])
    return groups


def _eval_rows(old: Report, new: Report, margin: float) -> Iterator[ComparedRow]:
    theirs, ours = ({(entry["task"], entry["metric"]): entry for entry in report["results"]} for report in (old, new))
    shared = [name for name in theirs if name in ours]
    confidence = 1 - (1 - CONFIDENCE) / max(len(shared), 1)
    for name in shared:
        a = theirs[name]
        b = ours[name]
        change = None
        moved = None
        if a.get("method") and b.get("method") and a["method"] != b["method"]:
            raise BadInput(
                f"{name[0]} was run with {a['method']} and {b['method']}", hint="run both with the same options"
            )
        if groups := _differences(a, old, new):
            change = paired_shares_interval(groups, confidence)
            each = [one for group in groups for one in group]
            moved = (sum(one > 0 for one in each), sum(one < 0 for one in each))
        elif None not in (a["stderr"], b["stderr"]):
            change = difference_interval(b["score"], b["stderr"], a["score"], a["stderr"], confidence)
        row = _row(" ".join(name), a["score"], b["score"], change, True, a["higher_is_better"], 0)
        if change and row.verdict == "no clear change":
            worst = -change.low if a["higher_is_better"] else change.high
            is_told = worst <= margin and change.low < change.high
            row = replace(row, reading=f"no loss over {margin:g}" if is_told else TOO_FEW)
        yield replace(row, errors=(a["stderr"], b["stderr"]), questions=a.get("questions"), moved=moved)


def compare(old: Report, new: Report, tolerance: float, margin: float = MARGIN) -> list[ComparedRow]:
    try:
        if old["kind"] != new["kind"]:
            raise BadInput(
                f"a {old['kind']} report cannot be compared with a {new['kind']} report", hint="give two of one kind"
            )
        if differing := [
            f"{name}: {value} and {new['settings'].get(name)}"
            for name, value in {"text": None, **old["settings"]}.items()
            if value != new["settings"].get(name)
        ]:
            raise BadInput(
                "the two reports measured different workloads", details=differing, hint="run both with the same options"
            )
        rows = list(_bench_rows(old, new, tolerance) if old["kind"] == "bench" else _eval_rows(old, new, margin))
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise BadInput(f"a report is damaged: {error!r}", hint=_REMAKE) from error
    if not rows:
        raise BadInput("the two reports have no measure in common", hint="run both with the same rates or tasks")
    return rows
