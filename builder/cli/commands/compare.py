import argparse
from pathlib import Path

from builder import api
from builder.cli.options import add_common
from builder.cli.output import EXIT_CODES, Outcome, columns
from builder.cli.server_options import positive
from builder.measure.comparison import HEADINGS, MARGIN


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
        "--margin", type=positive, default=MARGIN, help=f"a loss of accuracy that does not matter (default: {MARGIN})"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for compare.md and compare.html (default: a new folder in reports/)"
    )
    add_common(parser, run, manifest=False)


def run(args: argparse.Namespace) -> Outcome:
    result = api.compare(args.old, args.new, tolerance=args.tolerance, margin=args.margin, out=args.out)
    lines = [
        *result.labels,
        *(f"note: {note}" for note in result.notes),
        *columns([HEADINGS, *(row.cells() for row in result.rows)]),
        result.headline,
        f"wrote {result.markdown} and {result.html}",
    ]
    return Outcome(result.to_json(), lines, EXIT_CODES[result.verdict])
