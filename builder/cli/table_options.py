"""What `moe`, `tables` and `ship` share."""

import argparse
import re
from collections.abc import Sequence

from builder.cli.options import open_recipe
from builder.cli.output import EXIT_CODES, Outcome
from builder.recipe.sources.opened_recipe import Recipe
from builder.tune.results import TableCheck, TableMerge, problem_lines

_SECONDS = {"s": 1, "m": 60, "h": 3600}


def duration(text: str) -> float:
    """In seconds, which is also what a bare number means."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smh]?)", text.strip().lower())
    if not (found and float(found[1])):
        raise argparse.ArgumentTypeError("give a time above 0, such as 45s, 90m or 2h")
    return float(found[1]) * _SECONDS[found[2] or "s"]


def recipe_after_tables(args: argparse.Namespace) -> Recipe:
    if args.tables and args.tables[-1].endswith(".toml"):
        args.manifest = args.tables.pop()
    return open_recipe(args)


def not_checked(lines: Sequence[str]) -> list[str]:
    return [f"not checked: {line}" for line in lines]


def check_outcome(found: TableCheck) -> Outcome:
    lines = [
        *problem_lines(found.problems),
        *problem_lines(found.warnings, "warning: "),
        *not_checked(found.not_checked),
    ]
    lines.append(
        f"{found.rows} rows, {len(found.problems)} problems" + (f", against {found.against}" if found.against else "")
    )
    return Outcome(found.to_json(), lines, EXIT_CODES[found.verdict])


def merge_outcome(merged: TableMerge) -> Outcome:
    lines = [*problem_lines(merged.left_out, "left out: "), *not_checked(merged.not_checked)]
    return Outcome(merged.to_json(), [*lines, f"wrote {merged.rows} rows to {merged.out}"])
