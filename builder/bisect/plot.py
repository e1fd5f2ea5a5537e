"""A metric along the line that was searched."""

import statistics
from collections.abc import Sequence

from builder.bisect.candidates.steps_between import Step
from builder.bisect.line_search import LineResult
from builder.support.chart import BLUE, GREY, ORANGE, Chart, PointSeries, ticks

_LEFT = 110
_COLUMN = 46
_LONGEST_LABEL = 22
_Column = tuple[str, str, Sequence[float]]  # label, colour, values


def _label(step: Step) -> str:
    if step.kind == "commit":
        return step.id[:10]
    if step.kind == "row":
        return step.title.removeprefix("changing the row for ")[:_LONGEST_LABEL]
    return step.id[-_LONGEST_LABEL:]


def _columns(searched: LineResult) -> list[_Column]:
    """Only what was tried, in order: most trials crowd around the culprit."""
    line = searched.line
    suspects = sum(1 << step for step in searched.located.steps)
    columns: list[_Column] = []
    for step, values in sorted(searched.values.items()):
        reached = line.graph.contains[step] & suspects if step >= 0 else 0
        colour = ORANGE if bool(reached) != line.fixes else BLUE
        if reached not in (0, suspects):
            colour = GREY
        label = "start" if step < 0 else _label(line.steps[step])
        if step in searched.located.steps:
            label = f"\u25b6 {label}"
        if values:
            columns.append((label, colour, values))
    return columns


def plot(metric: str, searched: LineResult | None, good: Sequence[float], bad: Sequence[float]) -> str:
    columns = _columns(searched) if searched else [("good", BLUE, good), ("bad", ORANGE, bad)]
    every = [value for _, _, values in columns for value in values]
    margin = (max(every) - min(every)) / 20 or max(every) / 100
    title = f"{metric}: each trial, and each candidate's mean. Blue is good, orange is bad."
    levels = ticks(max(min(every) - margin, 0), max(every) + margin)
    width = max(_LEFT + _COLUMN * len(columns), 560)
    chart = Chart(title, len(columns), levels, width=width, left=_LEFT, below=130, has_slanted_labels=True)
    for index, (label, colour, values) in enumerate(columns):
        x = index + 0.5
        chart.dots.append(PointSeries([(x, value) for value in values], colour, opacity=0.55))
        if values:
            mean = statistics.geometric_mean(values)
            chart.lines.append(PointSeries([(x - 0.3, mean), (x + 0.3, mean)], colour))
        chart.labels.append((x, label))
    return chart.svg()
