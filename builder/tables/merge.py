"""The fastest valid row for each key, from several tables."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from builder.errors import BadInput
from builder.tables.checks import column_problems, row_problems
from builder.tables.columns import KEY_COLUMNS, number_in
from builder.tables.facts import AiterFacts
from builder.tables.table import Key, Problem, Row, Table, key_order, write_table


@dataclass(frozen=True)
class Merged:
    rows: tuple[Row, ...]
    csv: bytes
    rejected: tuple[Problem, ...]


def _microseconds(row: Row) -> float:
    return number_in(row.cells.get("us") or "inf") or math.inf


def _origin(row: Row) -> str:
    origin = row.cells.get("origin") or f"{os.path.basename(row.table)}:{row.line}"
    return f"./{origin}" if origin[0] in "=+-@" else origin  # or a spreadsheet would run it as a formula


def merge_tables(tables: Sequence[Table], facts: AiterFacts, gpu: str, compute_units: int) -> Merged:
    for table in tables:
        if broken := [str(p) for p in (*table.problems, *column_problems(table)) if p.line == table.header_line]:
            raise BadInput(f"{table.name} cannot be merged", details=broken, hint="correct its header")
    rejected = [problem for table in tables for problem in table.problems]
    best: dict[Key, Row] = {}
    for row in (row for table in tables for row in table.rows):
        if problems := list(row_problems(row, facts, gpu, compute_units)):
            rejected.append(problems[0])
        elif row.identity not in best or _microseconds(row) < _microseconds(best[row.identity]):
            best[row.identity] = row
    rows = tuple(best[identity] for identity in sorted(best, key=key_order))
    columns = [
        column for column in dict.fromkeys(column for table in tables for column in table.columns) if column != "origin"
    ]
    csv = write_table(({**row.cells, "gfx": gpu, "origin": _origin(row)} for row in rows), [*columns, "origin"])
    return Merged(rows, csv, tuple(rejected))


def untuned_csv(keys: Iterable[Key]) -> bytes:
    """The tuner's input: the key without `cu_num`, which it takes from the GPU."""
    return write_table(
        (dict(zip(KEY_COLUMNS, key, strict=True)) for key in sorted(set(keys), key=key_order)), KEY_COLUMNS[1:]
    )
