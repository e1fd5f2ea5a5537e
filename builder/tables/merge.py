"""The fastest valid row for each key, from several tables."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from builder.support.errors import BadInput
from builder.tables.checkers import RowChecker
from builder.tables.columns import number_in
from builder.tables.kinds import MOE, TRITON, TableKind
from builder.tables.table import Key, Problem, Row, Table, key_order, write_table
from builder.tables.triton_configs import write_config


@dataclass(frozen=True)
class MergedTable:
    rows: tuple[Row, ...]
    csv: bytes
    rejected: tuple[Problem, ...]


def _microseconds(row: Row) -> float:
    return number_in(row.cells.get("us") or "inf") or math.inf


def _origin(row: Row) -> str:
    origin = row.cells.get("origin") or f"{os.path.basename(row.table)}:{row.line}"
    return f"./{origin}" if origin[0] in "=+-@" else origin  # or a spreadsheet would run it as a formula


def _require_sound_header(table: Table, checker: RowChecker) -> None:
    problems = [*table.problems, *checker.header_problems(table)]
    if in_header := [str(problem) for problem in problems if problem.line == table.header_line]:
        raise BadInput(f"{table.name} cannot be merged", details=in_header, hint="correct its header")


def merge_tables(tables: Sequence[Table], checker: RowChecker, gpu: str) -> MergedTable:
    """Tables of one kind. Among rows with no time, as in a Triton config, the first stays."""
    for table in tables:
        _require_sound_header(table, checker)
    rejected = [problem for table in tables for problem in table.problems]
    best: dict[Key, Row] = {}
    for row in (row for table in tables for row in table.rows):
        if problems := list(checker.problems_of(row)):
            rejected.append(problems[0])
        elif (key := checker.identity(row)) not in best or _microseconds(row) < _microseconds(best[key]):
            best[key] = row
    rows = tuple(best[identity] for identity in sorted(best, key=key_order))
    if tables and tables[0].kind == TRITON:
        return MergedTable(rows, write_config(rows), tuple(rejected))
    columns = [
        column for column in dict.fromkeys(column for table in tables for column in table.columns) if column != "origin"
    ]
    csv = write_table(({**row.cells, "gfx": gpu, "origin": _origin(row)} for row in rows), [*columns, "origin"])
    return MergedTable(rows, csv, tuple(rejected))


def untuned_csv(keys: Iterable[Key]) -> bytes:
    return tuner_input(MOE, sorted(set(keys), key=key_order))


def tuner_input(kind: TableKind, keys: Iterable[Key]) -> bytes:
    """The keys without `cu_num`, which a tuner takes from the GPU."""
    return write_table(map(kind.cells_of, keys), kind.key_columns[1:])
