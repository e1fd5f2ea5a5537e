"""What is wrong with the rows of each kind of table, for one recipe's sources and GPU."""

import math
from collections.abc import Collection, Iterable, Iterator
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


class RowJudge(Protocol):
    """What the pinned sources make of one kind's tables."""

    def of_header(self, table: Table) -> Iterable[Problem]: ...

    def of_row(self, row: Row) -> Iterable[Problem]: ...

    def doubts(self, row: Row) -> Iterable[Problem]:
        """What stops no build."""

    def holder(self, row: Row) -> str | None:
        """The table of upstream's that has the row's key."""

    def identity(self, row: Row) -> Key: ...


class MoeJudge(NamedTuple):
    facts: AiterFacts
    gpu: str
    compute_units: int

    def of_header(self, table: Table) -> Iterable[Problem]:
        return column_problems(table)

    def of_row(self, row: Row) -> Iterable[Problem]:
        return row_problems(row, self.facts, self.gpu, self.compute_units)

    def doubts(self, row: Row) -> Iterable[Problem]:
        return unreachable_rows([row], self.facts.lookup_rules)

    def holder(self, row: Row) -> str | None:
        return (self.facts.own_keys or {}).get(row.identity)

    def identity(self, row: Row) -> Key:
        return row.identity


class GemmJudge(NamedTuple):
    facts: KindFacts | None  # None where aiter is out of reach
    gpu: str
    compute_units: int
    needs_built: bool  # whether a kernel that is not compiled in is a problem

    def of_header(self, table: Table) -> Iterator[Problem]:
        needed = ["kernelName"]
        if self.facts:
            needed = [name for name in self.facts.columns if name in (*self.facts.key_columns, *READ_AT_RUN_TIME)]
        return missing_columns(table, needed)

    def refusal(self, row: Row) -> KernelRefusal | None:
        found = self.facts.refusals.get(str(KernelChoice.of(row))) if self.facts else None
        return None if found and found.kind == "not-built" and self.holder(row) else found

    def of_row(self, row: Row) -> Iterator[Problem]:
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

    def doubts(self, row: Row) -> Iterator[Problem]:
        if (refusal := self.refusal(row)) and refusal.kind == "not-built" and not self.needs_built:
            yield row.problem(refusal.kind, refusal.message)
        if self.facts and str(choice := KernelChoice.of(row)) in self.facts.unconfirmed:
            yield row.problem("unconfirmed", f"whether this aiter has that {choice.libtype} kernel cannot be told")
        if row.cells.get("us") == "inf":
            yield row.problem("untimed", "the tuner gave up timing this kernel")

    def holder(self, row: Row) -> str | None:
        return self.facts.held.get(",".join(self.identity(row))) if self.facts else None

    def identity(self, row: Row) -> Key:
        return tuple(row.cells.get(name, "") for name in self.facts.key_columns) if self.facts else row.key


class TritonJudge(NamedTuple):
    own: Collection[str]  # sglang's configs, each as FOLDER/NAME
    gpu: str

    def of_header(self, table: Table) -> Iterator[Problem]:
        return iter(())

    def of_row(self, row: Row) -> Iterator[Problem]:
        return config_problems(row, self.gpu)

    def doubts(self, row: Row) -> Iterator[Problem]:
        if not row.cells["folder"] and row.line == 1:
            yield row.problem("unplaced", "a build needs it in a folder named for its Triton, such as triton_3_6_0")

    def holder(self, row: Row) -> str | None:
        place = f"{row.cells['folder']}/{row.cells['config']}"
        return place if place in self.own else None

    def identity(self, row: Row) -> Key:
        return (*row.key, row.cells["folder"])
