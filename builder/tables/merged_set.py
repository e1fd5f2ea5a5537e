"""All the tables as aiter will merge them, whoever brought a row. A base's survey keeps the result in the lock."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from builder.support.context import Context
from builder.support.files import content_key
from builder.tables.aiter_files import AiterFiles
from builder.tables.aiter_tables import AiterTables
from builder.tables.checks import duplicate_problems, missing_columns
from builder.tables.facts import KERNEL_NAME_PARSERS, KERNEL_REGISTRY, flydsl_names, missing_kernels
from builder.tables.gemm_kernels import GemmKernels, KernelChoice, KernelRefusal
from builder.tables.kinds import KINDS, MOE, TableKind
from builder.tables.table import Key, Problem, Row, Table

_VERSION = 1
READ_AT_RUN_TIME = ("libtype", "kernelId", "solidx", "splitK", "kernelName")


@dataclass(frozen=True)
class SetQuery:
    """The rows that come on top of aiter's."""

    gpu: str
    compute_units: int
    ours: Sequence[Table] = ()  # GEMM tables
    rebuilding: Sequence[Table] = ()  # those of them for which a module may be compiled again
    sglangs: Sequence[Table] = ()

    @cached_property
    def key(self) -> str:
        def rows(tables: Sequence[Table]) -> list[Key]:
            return sorted(
                {(t.kind.name, *row.key, *KernelChoice.of(row), *row.kernels) for t in tables for row in t.rows}
            )

        return content_key(_VERSION, self.gpu, rows(self.ours), rows(self.rebuilding), rows(self.sglangs))


@dataclass(frozen=True)
class KindFacts:
    columns: list[str]
    key_columns: list[str]
    variable: str
    held: dict[str, str]  # of the keys that were asked about, those that aiter has, with its table
    refusals: dict[str, KernelRefusal]  # by the text of a KernelChoice
    unconfirmed: list[str] = field(default_factory=list)  # the choices that could not be checked


@dataclass(frozen=True)
class SetFacts:
    origin: str
    asked: str = ""
    digest: str = ""
    rows: int = 0  # of aiter's own, with the patches
    knows_builds: bool = False
    kinds: dict[str, KindFacts] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)  # each would break the server, or waste a patch's row
    of_sglang: list[Problem] = field(default_factory=list)  # these matter only to a model with that shape
    rebuilt: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)

    def sglang_lines(self) -> list[str]:
        first = {(each.table, each.kind): each for each in reversed(self.of_sglang)}
        counts = Counter((each.table, each.kind) for each in self.of_sglang)
        return [f"{count} rows of {about[0]} are {about[1]}, as in {first[about]}" for about, count in counts.items()]


class SetChecker:
    def __init__(self, aiter: AiterTables, asked: SetQuery, context: Context) -> None:
        self.aiter = aiter
        self.asked = asked
        self.context = context
        self.kernels = GemmKernels(aiter, context)
        self.rebuilt = sorted(
            {
                refusal.module
                for table in asked.rebuilding
                if (kind := aiter.kinds.get(table.kind.name))
                for refusal in self.kernels.refusals(kind, self._new_choices(kind, [table])).values()
                if refusal.module
            }
        )

    def _new_choices(self, kind: TableKind, tables: Sequence[Table]) -> set[KernelChoice]:
        own = self.aiter.own_rows(kind)
        rows = (row for table in tables for row in table.rows if self.aiter.is_for_this_gpu(row))
        return {KernelChoice.of(row) for row in rows if kind.key_of(row.cells) not in own}

    def _refusals(self, kind: TableKind, choices: set[KernelChoice]) -> dict[KernelChoice, KernelRefusal]:
        found = self.kernels.refusals(kind, choices)
        return {choice: refusal for choice, refusal in found.items() if refusal.module not in self.rebuilt}

    def facts_of(self, kind: TableKind) -> KindFacts:
        rows = [row for table in self.asked.ours if table.kind.name == kind.name for row in table.rows]
        own = self.aiter.own_rows(kind)
        keys = sorted({kind.key_of(row.cells) for row in rows})
        choices = {KernelChoice.of(row) for row in rows if self.aiter.is_for_this_gpu(row)}
        refusals = self._refusals(kind, choices)
        return KindFacts(
            self.aiter.header(kind),
            list(kind.key_columns),
            kind.variable,
            {",".join(key): own[key].table for key in keys if key in own},
            {str(choice): refusals[choice] for choice in sorted(refusals)},
            sorted(map(str, choices & self.kernels.unconfirmed)),
        )

    def unrunnable(self, kind: TableKind, rows: Sequence[Row]) -> Iterator[Problem]:
        rows = [row for row in rows if self.aiter.is_for_this_gpu(row)]
        if kind.is_gemm:
            refusals = self._refusals(kind, set(map(KernelChoice.of, rows)))
            for row in rows:
                refusal = refusals.get(KernelChoice.of(row))
                if refusal and (refusal.kind != "not-built" or self.aiter.files.prebuilt is not None):
                    yield row.problem(refusal.kind, refusal.message)
        elif rows and (registry := self.aiter.files.read(KERNEL_REGISTRY)):
            names = flydsl_names([Table("", 0, (), tuple(rows), (), 0)])
            lacking = missing_kernels(registry, names, self.context, self.aiter.files.read(KERNEL_NAME_PARSERS) or b"")
            for row in rows:
                if name := next((name for name in row.kernels if name in lacking), None):
                    yield row.problem("unknown-kernel", f"this aiter has no kernel {name}")

    def duplicates(self, kind: TableKind) -> Iterator[Problem]:
        """aiter raises for the rows of any GPU."""

        def identity(row: Row) -> Key:
            gpu = row.cells.get("gfx") or (self.aiter.gpu if self.aiter.is_for_this_gpu(row) else "")
            return (*kind.key_of(row.cells), gpu, row.tag)

        tables = self.aiter.tables(kind)
        if kind.key_columns and len(tables) > 1 and self.aiter.raises_on_duplicates:
            yield from duplicate_problems((row for table in tables for row in table.rows), identity)

    def of_patches(self, kind: TableKind) -> Iterator[Problem]:
        files = self.aiter.files
        header = self.aiter.header(kind)
        for path in self.aiter.paths(kind):
            if not (data := files.patched.get(path)):
                continue
            table = self.aiter.table(kind, path, data)
            before = files.read_stock(path)
            old = self.aiter.table(kind, path, before) if before else Table("", 0, (), (), (), 0)
            yield from (each for each in table.problems if each.message not in {p.message for p in old.problems})
            if kind.is_gemm and table.rows:  # aiter fills a missing column with 0, which no lookup finds
                yield from missing_columns(table, [name for name in ("gfx", *READ_AT_RUN_TIME) if name in header])
            known = {(row.key, KernelChoice.of(row), *row.kernels) for row in old.rows}
            added = [row for row in table.rows if (row.key, KernelChoice.of(row), *row.kernels) not in known]
            yield from self.unrunnable(kind, added) if kind.name in KINDS else ()

    def of_sglang(self, kind: TableKind) -> Iterator[Problem]:
        """sglang leaves a table alone whose variable is set."""
        if not self.aiter.files.env.get(kind.variable):
            rows = [row for table in self.asked.sglangs if table.kind.name == kind.name for row in table.rows]
            yield from self.unrunnable(kind, rows)


def _listed_and_unreadable(aiter: AiterTables, kind: TableKind) -> list[str]:
    """Of the tables that the base's variable names."""
    if kind == MOE or not aiter.files.env.get(kind.variable):
        return []
    return [path for path in aiter.paths(kind) if aiter.files.read(path) is None]


def check_merged_set(files: AiterFiles, asked: SetQuery, context: Context, *, whole: bool = True) -> SetFacts:
    """Unless `whole`, only the kinds that we add to."""
    aiter = AiterTables(files, asked.gpu, asked.compute_units)
    ours = {table.kind.name for table in asked.ours}
    checker = SetChecker(aiter, asked, context)
    kinds = [k for k in aiter.kinds.values() if whole or k.name in ours]
    facts = {kind.name: checker.facts_of(kind) for kind in kinds if kind.name in ours}
    problems = [each for kind in kinds for each in (*checker.duplicates(kind), *checker.of_patches(kind))]
    unreadable = []
    for kind in kinds:
        if paths := _listed_and_unreadable(aiter, kind):
            unreadable.append(f"{', '.join(paths)}, which cannot be read")
            if kind.name in ours:
                message = f"the base's {kind.variable} names it, and ours might collide"
                problems.append(Problem(paths[0], 1, "unreadable", message))
    of_sglang = [problem for kind in kinds for problem in checker.of_sglang(kind)]
    return SetFacts(
        files.origin,
        asked.key,
        aiter.digest,
        sum(table.row_count for kind in kinds for table in aiter.tables(kind)),
        files.prebuilt is not None,
        facts,
        problems,
        of_sglang,
        checker.rebuilt,
        [*checker.kernels.not_checked, *unreadable],
    )
