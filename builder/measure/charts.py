"""The sweeps of several bench reports, side by side."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

from builder.measure.comparison import Report
from builder.measure.load import KNEE_SECONDS
from builder.support.chart import BLUE, ORANGE, Chart, PointSeries, ticks

_COLOURS = (BLUE, ORANGE, "#2e7d32", "#7b3fa0", "#8d6e00", "#b0245a")


class SweepCharts(NamedTuple):
    legend: list[tuple[str, str]]  # each report's label and colour
    charts: list[Chart]


def _chart(
    title: str, reports: Sequence[Report], value: Callable[[Mapping[str, Any]], float | None], limit: float = 0
) -> Chart:
    curves = []
    for report, colour in zip(reports, cycle(_COLOURS)):
        measured = [(point["rate"], y) for point in report["sweep"] if (y := value(point)) is not None]
        curves.append(PointSeries(measured, colour))
    points = [point for curve in curves for point in curve.points]
    rates = ticks(0, max((x for x, _ in points), default=1))
    return Chart(
        title,
        x_end=rates[-1],
        levels=ticks(0, max([limit, *(y for _, y in points)])),
        width=460,
        left=56,
        below=44,
        limit=limit,
        caption="requests a second",
        labels=[(rate, f"{rate:g}") for rate in rates],
        lines=curves,
        dots=curves,
    )


def sweep_charts(labels: Sequence[str], reports: Sequence[Report]) -> SweepCharts:
    legend = list(zip(labels, cycle(_COLOURS)))
    if not any(report.get("sweep") for report in reports):
        return SweepCharts(legend, [])
    speed = _chart("Output tok/s/node", reports, lambda point: point["tokens_per_second"])
    wait = _chart("TTFT p95, s (dashed: the knee's limit)", reports, lambda point: point["ttft"]["p95"], KNEE_SECONDS)
    return SweepCharts(legend, [speed, wait])
