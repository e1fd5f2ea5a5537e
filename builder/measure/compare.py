"""`dayzero compare`."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from builder.measure.charts import sweep_charts
from builder.measure.comparison import (
    CONFIDENCE,
    HEADINGS,
    MARGIN,
    TOO_FEW,
    ComparedRow,
    Report,
    compare,
    notes_on,
    read_report,
)
from builder.support import markdown
from builder.support.files import write_atomic
from builder.support.json_records import JsonRecord
from builder.support.pages import render
from builder.support.reports import report_folder
from builder.support.verdicts import Verdict


@dataclass(frozen=True)
class Comparison(JsonRecord):
    verdict: Verdict
    headline: str
    labels: list[str]  # what A and B are
    notes: list[str]
    rows: list[ComparedRow]
    markdown: Path
    html: Path

    json_omits = ("headline", "labels")
    json_names: ClassVar = {"rows": "measures"}


def _label(letter: str, path: Path, report: Report) -> str:
    knee = report.get("knee")
    at_knee = f"; knee: {knee['tokens_per_second']:.0f} tok/s/node at {knee['rate']:g} rps" if knee else ""
    return f"{letter}: {path} (image: {report.get('image_digest') or 'not known'}{at_knee})"


def compare_reports(
    old: str | Path, new: str | Path, *, tolerance: float = 3, margin: float = MARGIN, out: str | Path | None = None
) -> Comparison:
    """Put two bench or eval reports side by side.

    `tolerance` is the change in speed, in percent, that does not matter, and `margin` the loss of a score.
    """
    paths = [Path(old), Path(new)]
    before, after = reports = list(map(read_report, paths))
    rows = compare(before, after, tolerance / 100, margin)
    remarks = notes_on(before, after)
    verdicts = [row.verdict for row in rows]
    verdict: Verdict = "fail" if "regression" in verdicts else "not-run" if "not-run" in verdicts else "pass"
    headline = f"{verdicts.count('regression')} of {len(rows)} measures regressed, at {CONFIDENCE:.0%} confidence"
    if untold := sum(row.reading == TOO_FEW for row in rows):
        headline += f"; for {untold} there are {TOO_FEW}"
    labels = list(map(_label, "AB", paths, reports))
    notes = [f"note: {remark}" for remark in remarks]
    listed = "".join(f"- {markdown.escape(line)}\n" for line in [*labels, *notes])
    table = markdown.table(HEADINGS, [row.cells() for row in rows])
    folder = report_folder(Path(out) if out else None, "compare")
    write_atomic(folder / "compare.md", f"# {headline}\n\n{listed}\n{table}".encode())
    page = render(
        "measure/templates/compare.html",
        headline=headline,
        sweeps=sweep_charts(labels, reports),
        headings=HEADINGS,
        rows=rows,
        notes=notes,
    )
    write_atomic(folder / "compare.html", page.encode())
    return Comparison(verdict, headline, labels, remarks, rows, folder / "compare.md", folder / "compare.html")
