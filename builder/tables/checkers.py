"""What is wrong with the rows of each kind of table, for one recipe's sources and GPU."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from builder.tables.checks import (
    MAX_ERROR_PERCENT,
    column_problems,
    gpu_problems,
    missing_columns,
    row_problems,
    unreachable_rows,
)
from builder.tables.columns import number_in
from builder.tables.facts import AiterFacts
from builder.tables.gemm_kernels import KernelChoice, KernelRefusal
from builder.tables.merged_set import READ_AT_RUN_TIME, KindFacts
from builder.tables.table import Key, Problem, Row, Table
from builder.tables.triton_configs import config_problems


class RowChecker(Protocol):
    """What the pinned sources make of one kind's tables."""

    def header_problems(self, table: Table) -> Iterable[Problem]: ...

    def problems_of(self, row: Row) -> Iterable[Problem]: ...

    def warnings(self, row: Row) -> Iterable[Problem]:
        """Problems that stop no build."""

    def upstream_table(self, row: Row) -> str | None:
        """The table of upstream's that has the row's key."""

    def identity(self, row: Row) -> Key: ...

    def columns_for(self, rows: Sequence[Row]) -> Sequence[str]:
        """The header under which these rows are baked."""


def _columns_in(rows: Sequence[Row]) -> list[str]:
    columns = dict.fromkeys(column for row in rows for column in row.cells)
    return [column for column in columns if column != "origin"]


class MoeChecker(NamedTuple):
    facts: AiterFacts
    gpu: str
    compute_units: int

    def header_problems(self, table: Table) -> Iterable[Problem]:
        return column_problems(table)

    def problems_of(self, row: Row) -> Iterable[Problem]:
        return row_problems(row, self.facts, self.gpu, self.compute_units)

    def warnings(self, row: Row) -> Iterable[Problem]:
        return unreachable_rows([row], self.facts.lookup_rules)

    def upstream_table(self, row: Row) -> str | None:
        return (self.facts.own_keys or {}).get(row.identity)

    def identity(self, row: Row) -> Key:
        return row.identity

    def columns_for(self, rows: Sequence[Row]) -> Sequence[str]:
        """aiter's own header, since some of its commits merge only tables whose columns match it."""
        if self.facts.columns is None:
            return _columns_in(rows)
        optional = self.facts.optional_columns
        in_use = [column for column in optional if any(row.cells.get(column, "") not in ("", "0") for row in rows)]
        return [*self.facts.columns, *in_use]


class GemmChecker(NamedTuple):
    facts: KindFacts | None  # None where aiter is out of reach
    gpu: str
    compute_units: int
    needs_built: bool  # whether a kernel that is not compiled in is a problem

    def header_problems(self, table: Table) -> Iterator[Problem]:
        needed = ["kernelName"]
        if self.facts:
            needed = [name for name in self.facts.columns if name in (*self.facts.key_columns, *READ_AT_RUN_TIME)]
        return missing_columns(table, needed)

    def refusal(self, row: Row) -> KernelRefusal | None:
        found = self.facts.refusals.get(str(KernelChoice.of(row))) if self.facts else None
        return None if found and found.kind == "not-built" and self.upstream_table(row) else found

    def problems_of(self, row: Row) -> Iterator[Problem]:
        cells = row.cells
        choice = KernelChoice.of(row)
        yield from gpu_problems(row, self.gpu, self.compute_units)
        if "0" in (cells.get(size) for size in "BMNK"):
            yield row.problem("bad-value", "a size in the key is 0")
        time = number_in(cells.get("us") or "0")
        lacks_kernel = choice.libtype in ("ck", "cktile", "asm", "flydsl", "opus") and choice.name in ("", "None")
        if lacks_kernel or not 0 <= time < math.inf:
            yield row.problem("failed", f"tuning failed for this row (us is {time}, kernelName {choice.name!r})")
            return
        if cells.get("splitK") == "" and choice.libtype in ("ck", "cktile"):
            yield row.problem("bad-value", "splitK is empty; aiter reads that as NaN, and raises")
        error = 100 * number_in(cells.get("errRatio") or cells.get("err_ratio") or "0")
        if not 0 <= error <= MAX_ERROR_PERCENT:
            yield row.problem("inaccurate", f"{error:g}% of its outputs differ; the limit is {MAX_ERROR_PERCENT:.0f}%")
        if (refusal := self.refusal(row)) and (self.needs_built or refusal.kind != "not-built"):
            yield row.problem(refusal.kind, refusal.message)

    def warnings(self, row: Row) -> Iterator[Problem]:
        if (refusal := self.refusal(row)) and refusal.kind == "not-built" and not self.needs_built:
            yield row.problem(refusal.kind, refusal.message)
        if self.facts and str(choice := KernelChoice.of(row)) in self.facts.unconfirmed:
            yield row.problem("unconfirmed", f"whether this aiter has that {choice.libtype} kernel cannot be told")
        if row.cells.get("us") == "inf":
            yield row.problem("untimed", "the tuner gave up timing this kernel")

    def upstream_table(self, row: Row) -> str | None:
        return self.facts.held.get(",".join(self.identity(row))) if self.facts else None

    def identity(self, row: Row) -> Key:
        return tuple(row.cells.get(name, "") for name in self.facts.key_columns) if self.facts else row.key

    def columns_for(self, rows: Sequence[Row]) -> Sequence[str]:
        return self.facts.columns if self.facts else _columns_in(rows)


class TritonChecker(NamedTuple):
    own: Collection[str]  # sglang's configs, each as FOLDER/NAME
    gpu: str

    def header_problems(self, table: Table) -> Iterator[Problem]:
        return iter(())

    def problems_of(self, row: Row) -> Iterator[Problem]:
        return config_problems(row, self.gpu)

    def warnings(self, row: Row) -> Iterator[Problem]:
        if not row.cells["folder"] and row.line == 1:
            yield row.problem("unplaced", "a build needs it in a folder named for its Triton, such as triton_3_6_0")

    def upstream_table(self, row: Row) -> str | None:
        place = f"{row.cells['folder']}/{row.cells['config']}"
        return place if place in self.own else None

    def identity(self, row: Row) -> Key:
        return (*row.key, row.cells["folder"])

    def columns_for(self, rows: Sequence[Row]) -> Sequence[str]:
        return ()  # a config is JSON
