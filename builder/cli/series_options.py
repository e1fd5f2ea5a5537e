"""The options of commands that compare a series with an upstream."""

import argparse
from collections.abc import Sequence

from builder.cli.output import columns
from builder.patches.merge.outcome import PatchReport
from builder.rebase.summary import conflict_lines, state_word


def add_series_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--patches", metavar="DIR", help="another folder of patches")
    parser.add_argument(
        "--from", dest="made_for", metavar="REF", help="what the patches were made for (default: the pin)"
    )
    parser.add_argument(
        "--source", choices=["auto", "git", "wheel"], default="auto", help="how to fetch a sglang release"
    )
    parser.add_argument("--no-proofs", action="store_true", help="compare text only")


def add_package_option(parser: argparse.ArgumentParser) -> None:
    words = "another line for python.packages, such as transformers==5.12.1; may be repeated"
    parser.add_argument("--package", dest="packages", metavar="REQUIREMENT", action="append", default=[], help=words)


def status_lines(report: Sequence[PatchReport]) -> list[str]:
    rows = []
    for entry in report:
        rows.append((entry["name"], state_word(entry), entry["evidence"]))
        rows += [("", "", f"conflict: {line}") for line in conflict_lines(entry)]
        rows += [("", "", f"review: {line}") for line in entry["review"]]
        if entry["absent"]:
            rows.append(("", "", f"not compared, since this source lacks them: {', '.join(entry['absent'])}"))
    return columns(rows) or ["there are no patches"]
