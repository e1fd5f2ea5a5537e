"""What is wrong with tuned rows, for one aiter and one GPU."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from builder.tables.columns import RUNTIME_COLUMNS, TOKEN, number_in
from builder.tables.facts import AiterFacts
from builder.tables.kinds import MOE
from builder.tables.rules import LookupRules
from builder.tables.table import Key, Problem, Row, Table

# The share of mismatching outputs above which aiter's tuner itself rejects a kernel.
# AMD's shipped fp4 tables reach 23%, so a lower limit would refuse them.
MAX_ERROR_PERCENT = 50.0
_NOT_READ_AT_RUN_TIME = ("gfx", "_tag", "us", "us1", "us2", "err1", "err2", "tflops", "bw", "origin")


def column_problems(table: Table) -> Iterator[Problem]:
    return missing_columns(table, RUNTIME_COLUMNS if table.kind == MOE else ())


def missing_columns(table: Table, needed: Iterable[str]) -> Iterator[Problem]:
    if missing := [column for column in needed if column not in table.columns]:
        yield Problem(
            table.name,
            table.header_line,
            "missing-column",
            f"aiter reads columns that are missing: {', '.join(missing)}",
        )


def gpu_problems(row: Row, gpu: str, compute_units: int) -> Iterator[Problem]:
    if row.cells["cu_num"] != str(compute_units) or (row.cells.get("gfx") or gpu) != gpu:
        found = f"{row.cells.get('gfx', '')} with {row.cells['cu_num']} compute units".strip()
        yield row.problem("other-gpu", f"the row is for another GPU ({found}), not {gpu} with {compute_units}")


def _is_a_time(cell: str) -> bool:
    """aiter's own tables have a time of 0 in rows that were written by hand."""
    return 0 <= number_in(cell) < math.inf


def _why_tuning_failed(cells: Mapping[str, str]) -> str | None:
    if cells.get("kernelName1") in ("", "Null") or ("us" in cells and not _is_a_time(cells["us"])):
        return f"tuning failed for this row (us is {cells.get('us')!r}, kernelName1 {cells.get('kernelName1')!r})"
    for column in ("us1", "us2"):
        if cells.get(column) and not _is_a_time(cells[column]):
            return f"tuning failed for this row ({column} is {cells[column]!r})"
    if cells.get("kernelName2") == "" and cells.get("run_1stage", "0") == "0":
        return "a row of two stages has no kernelName2; aiter reads that as NaN, and raises"
    return None


def _unknown_columns(row: Row, facts: AiterFacts) -> Iterator[Problem]:
    if not facts.columns:
        return
    known = {*facts.columns, *facts.optional_columns}
    if row.tag:
        if "_tag" not in known:
            yield row.problem("unknown-column", f"the row is tagged {row.tag}, and this aiter has no tags")
        return
    for column, cell in row.cells.items():
        if column not in known and column not in _NOT_READ_AT_RUN_TIME and cell not in ("", "0"):
            yield row.problem("unknown-column", f"{column} is {cell[:40]!r}, and this aiter has no such column")


def row_problems(row: Row, facts: AiterFacts, gpu: str, compute_units: int) -> Iterator[Problem]:
    cells = row.cells
    yield from gpu_problems(row, gpu, compute_units)
    if "0" in row.key[:6]:
        yield row.problem("bad-value", "a size in the key is 0")
    if cause := _why_tuning_failed(cells):
        yield row.problem("failed", cause)
    for column in ("err1", "err2"):
        if cells.get(column) and not 0 <= number_in(cells[column]) <= MAX_ERROR_PERCENT:
            yield row.problem("inaccurate", f"{column} is {cells[column]}; the limit is {MAX_ERROR_PERCENT:.0f}%")
    if facts.missing_kernels and (lacking := [name for name in row.kernels if name in facts.missing_kernels]):
        yield row.problem("unknown-kernel", f"this aiter has no kernel {' or '.join(lacking)}")
    yield from _unknown_columns(row, facts)


def duplicate_of(earlier: Row, row: Row) -> Problem:
    effect = "sglang reads one file" if "config" in row.cells else "aiter would raise"
    return row.problem("duplicate", f"duplicate of the key at {earlier.table}:{earlier.line}; {effect}")


def duplicate_problems(
    rows: Iterable[Row], identity: Callable[[Row], Key] = lambda row: row.identity
) -> Iterator[Problem]:
    first: dict[Key, Row] = {}
    for row in rows:
        if (earlier := first.setdefault(identity(row), row)) is not row:
            yield duplicate_of(earlier, row)


def unreachable_rows(rows: Iterable[Row], rules: LookupRules) -> Iterator[Problem]:
    """Harmless, but tuned for nothing."""
    for row in rows:
        token = int(row.key[TOKEN])
        if token != rules.bucket(token):
            yield Problem(
                row.table,
                row.line,
                "unreachable",
                f"aiter never looks up token {token}; it rounds to {rules.bucket(token)}",
            )
