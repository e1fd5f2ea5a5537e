import argparse
from dataclasses import asdict
from pathlib import Path

from builder.bench.comparing import CONFIDENCE, HEADINGS, Report, compare, notes_on, read_report
from builder.bench.page import comparison_page
from builder.cli.options import add_common
from builder.cli.output import EXIT_CODES, Outcome, columns
from builder.cli.server_options import positive
from builder.pipeline.records import report_folder
from builder.support import markdown
from builder.support.files import write_atomic


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="A", help="the baseline's report")
    parser.add_argument("new", type=Path, metavar="B", help="the candidate's")
    parser.add_argument(
        "--tolerance",
        type=positive,
        default=3,
        metavar="PERCENT",
        help="a change in speed that does not matter (default: 3)",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for compare.md and compare.html (default: a new folder in reports/)"
    )
    add_common(parser, run, manifest=False)


def _label(letter: str, path: Path, report: Report) -> str:
    knee = report.get("knee")
    at_knee = f"; knee: {knee['tokens_per_second']:.0f} tok/s/node at {knee['rate']:g} rps" if knee else ""
    return f"{letter}: {path} (image: {report.get('image_digest') or 'not known'}{at_knee})"


def run(args: argparse.Namespace) -> Outcome:
    reports = [read_report(args.old), read_report(args.new)]
    rows = compare(reports[0], reports[1], args.tolerance / 100)
    verdicts = [row.verdict for row in rows]
    verdict = "fail" if "regression" in verdicts else "not-run" if "not-run" in verdicts else "pass"
    headline = f"{verdicts.count('regression')} of {len(rows)} measures regressed, at {CONFIDENCE:.0%} confidence"
    labels = [
        _label(letter, path, report) for letter, path, report in zip("AB", (args.old, args.new), reports, strict=True)
    ]
    remarks = notes_on(reports[0], reports[1])
    notes = [f"note: {remark}" for remark in remarks]
    cells, folder = [row.cells() for row in rows], report_folder(args.out, "compare")
    text = (
        f"# {headline}\n\n"
        + "".join(f"- {markdown.escape(label)}\n" for label in [*labels, *notes])
        + "\n"
        + markdown.table(HEADINGS, cells)
    )
    files = {"markdown": folder / "compare.md", "html": folder / "compare.html"}
    write_atomic(files["markdown"], text.encode())
    write_atomic(files["html"], comparison_page(headline, labels, reports, rows, notes).encode())
    document = {
        "verdict": verdict,
        "notes": remarks,
        "measures": list(map(asdict, rows)),
        **{name: str(path) for name, path in files.items()},
    }
    return Outcome(
        document,
        [*labels, *notes, *columns([HEADINGS, *cells]), headline, f"wrote {files['markdown']} and {files['html']}"],
        EXIT_CODES[verdict],
    )
