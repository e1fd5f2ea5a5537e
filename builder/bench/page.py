"""A comparison as one HTML page that needs nothing else."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any

from builder.bench.comparing import HEADINGS, Report, Row
from builder.bench.load import KNEE_SECONDS

_COLOURS = ("#0b62a4", "#c2570c")
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _TOP = 460, 280, 56, 44, 28
_STYLE = (
    "body{font:15px system-ui,sans-serif;margin:2em auto;max-width:62em;padding:0 1em;color:#1c1c1c}"
    "table{border-collapse:collapse;width:100%}td,th{padding:.3em .7em;border-bottom:1px solid #ddd;text-align:left}"
    "td{font-variant-numeric:tabular-nums}.regression{background:#fde3e0}.improvement{background:#e1f4e4}"
    "svg{max-width:100%;font-size:12px}p{overflow-wrap:anywhere}"
)


def _ticks(largest: float) -> list[float]:
    power = 10 ** math.floor(math.log10((largest or 1) / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= largest)
    return [step * index for index in range(math.ceil((largest or step) / step) + 1)]


def _chart(
    title: str, reports: Sequence[Report], value: Callable[[Mapping[str, Any]], float | None], limit: float = 0
) -> str:
    curves = [[(p["rate"], y) for p in report["sweep"] if (y := value(p)) is not None] for report in reports]
    points = [point for curve in curves for point in curve]
    xs, ys = _ticks(max((x for x, _ in points), default=1)), _ticks(max([limit, *(y for _, y in points)]))

    def place(x: float, y: float) -> tuple[float, float]:
        return round(_LEFT + x / xs[-1] * (_WIDTH - _LEFT - 16), 1), round(
            _HEIGHT - _BOTTOM - y / ys[-1] * (_HEIGHT - _BOTTOM - _TOP), 1
        )

    def rule(y: float, style: str) -> str:
        return f'<path d="M{_LEFT} {place(0, y)[1]}H{_WIDTH - 16}" {style}/>'

    parts = [f'<text x="{_LEFT}" y="14" font-weight="bold">{escape(title)}</text>']
    parts += [
        rule(y, 'stroke="#ddd"') + f'<text x="{_LEFT - 6}" y="{place(0, y)[1] + 4}" text-anchor="end">{y:g}</text>'
        for y in ys
    ]
    parts += [f'<text x="{place(x, 0)[0]}" y="{_HEIGHT - 26}" text-anchor="middle">{x:g}</text>' for x in xs]
    parts += [f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 8}" text-anchor="middle">requests a second</text>']
    parts += [rule(limit, 'stroke="#555" stroke-dasharray="5 4"')] if limit else []
    for curve, colour in zip(curves, _COLOURS, strict=True):
        placed = [place(*point) for point in curve]
        parts.append(
            f'<polyline fill="none" stroke="{colour}" stroke-width="2" points="{" ".join(f"{x},{y}" for x, y in placed)}"/>'
        )
        parts += [f'<circle cx="{x}" cy="{y}" r="3.5" fill="{colour}"/>' for x, y in placed]
    return f'<svg role="img" width="{_WIDTH}" viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(parts)}</svg>'


def comparison_page(
    headline: str, labels: Sequence[str], reports: Sequence[Report], rows: Sequence[Row], notes: Sequence[str] = ()
) -> str:
    legend = "".join(
        f'<p style="color:{colour}">&#9679; {escape(label)}</p>' for label, colour in zip(labels, _COLOURS, strict=True)
    )
    legend += "".join(f"<p><b>{escape(note)}</b></p>" for note in notes)
    charts = ""
    if any(report.get("sweep") for report in reports):
        charts = _chart("Output tok/s/node", reports, lambda point: point["tokens_per_second"])
        charts += _chart(
            "TTFT p95, s (dashed: the knee's limit)", reports, lambda point: point["ttft"]["p95"], KNEE_SECONDS
        )
    head = "".join(f"<th>{heading}</th>" for heading in HEADINGS)
    body = "".join(
        f'<tr class="{row.verdict}">{"".join(f"<td>{escape(cell)}</td>" for cell in row.cells())}</tr>' for row in rows
    )
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{escape(headline)}</title><style>{_STYLE}</style><h1>{escape(headline)}</h1>{legend}{charts}<table><tr>{head}</tr>{body}</table></html>\n"
    )
