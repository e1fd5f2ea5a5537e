"""A comparison as one HTML page that needs nothing else."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from itertools import cycle
from typing import Any

from builder.measure.comparison import HEADINGS, ComparedRow, Report
from builder.measure.load import KNEE_SECONDS
from builder.support.chart import BLUE, GREY, ORANGE, Chart, ticks

_COLOURS = (BLUE, ORANGE, "#2e7d32", "#7b3fa0", "#8d6e00", "#b0245a")
_STYLE = (
    "body{font:15px system-ui,sans-serif;margin:2em auto;max-width:62em;padding:0 1em;color:#1c1c1c}"
    "table{border-collapse:collapse;width:100%}td,th{padding:.3em .7em;border-bottom:1px solid #ddd;text-align:left}"
    "td{font-variant-numeric:tabular-nums}.regression{background:#fde3e0}.improvement{background:#e1f4e4}"
    "svg{max-width:100%;font-size:12px}p{overflow-wrap:anywhere}"
)


def _chart(
    title: str, reports: Sequence[Report], value: Callable[[Mapping[str, Any]], float | None], limit: float = 0
) -> str:
    curves = [[(p["rate"], y) for p in report["sweep"] if (y := value(p)) is not None] for report in reports]
    points = [point for curve in curves for point in curve]
    rates = ticks(0, max((x for x, _ in points), default=1))
    chart = Chart(title, rates[-1], ticks(0, max([limit, *(y for _, y in points)])), width=460, left=56, below=44)
    for rate in rates:
        chart.label(rate, f"{rate:g}")
    chart.caption("requests a second")
    if limit:
        chart.rule(limit, GREY, dashed=True)
    for curve, colour in zip(curves, cycle(_COLOURS)):
        chart.line(curve, colour)
        chart.dots(curve, colour)
    return chart.svg()


def legend(labels: Sequence[str]) -> str:
    pairs = zip(labels, cycle(_COLOURS))
    return "".join(f'<p style="color:{colour}">&#9679; {escape(label)}</p>' for label, colour in pairs)


def sweep_charts(reports: Sequence[Report]) -> str:
    if not any(report.get("sweep") for report in reports):
        return ""
    speed = _chart("Output tok/s/node", reports, lambda point: point["tokens_per_second"])
    return speed + _chart("TTFT p95, s (dashed: the knee's limit)", reports, lambda p: p["ttft"]["p95"], KNEE_SECONDS)


def document(headline: str, body: str, more_style: str = "") -> str:
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{escape(headline)}</title><style>{_STYLE}{more_style}</style><h1>{escape(headline)}</h1>{body}</html>\n"
    )


def comparison_page(
    headline: str,
    labels: Sequence[str],
    reports: Sequence[Report],
    rows: Sequence[ComparedRow],
    notes: Sequence[str] = (),
) -> str:
    remarks = "".join(f"<p><b>{escape(note)}</b></p>" for note in notes)
    head = "".join(f"<th>{heading}</th>" for heading in HEADINGS)
    body = "".join(
        f'<tr class="{row.verdict}">{"".join(f"<td>{escape(cell)}</td>" for cell in row.cells())}</tr>' for row in rows
    )
    return document(headline, f"{legend(labels)}{remarks}{sweep_charts(reports)}<table><tr>{head}</tr>{body}</table>")
