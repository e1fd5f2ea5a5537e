"""`dayzero tables find`: rows for the missing keys, from the commits of aiter after the pin."""

import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from builder.recipe.manifest import TablePin
from builder.recipe.manifest_format import DROPPABLE_PROBLEMS
from builder.recipe.manifest_writer import with_tables
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.opened_recipe import Recipe
from builder.recipe.sources.remotes import resolve_ref
from builder.support.errors import BadInput, Unavailable
from builder.support.files import sha256
from builder.support.json_records import JsonRecord
from builder.tables.checkers import RowChecker
from builder.tables.kinds import MOE, TRITON
from builder.tables.loading import require_tables
from builder.tables.recipe_checkers import RecipeCheckers
from builder.tables.table import Key, Row, Table, parse_table
from builder.tune.gaps import Gap
from builder.tune.history import TableHistory, TableVersion, history_of
from builder.tune.needs import TableNeeds, needs_of


class FoundTable(NamedTuple):
    pin: TablePin
    fills: list[Gap]

    def to_json(self) -> dict[str, Any]:
        return {**vars(self.pin), "fills": [gap.to_json() for gap in self.fills]}


@dataclass(frozen=True)
class TablesFound(JsonRecord):
    tables: list[FoundTable] = field(default_factory=list)
    missing: list[Gap] = field(default_factory=list)
    passed_over: dict[str, int] = field(
        default_factory=dict
    )  # by cause, the missing keys that have a row we cannot use
    searched: str = ""
    written: Path | None = None
    not_checked: list[str] = field(default_factory=list)


class _Candidate(NamedTuple):
    version: TableVersion
    rows: dict[int, Row]  # by the place of a gap, the row that its lookup would find


def _pinned_commit(inputs: Inputs) -> str:
    pin = inputs.manifest.pins["aiter"]
    locked = inputs.lock.sources.get("aiter")
    if locked and (locked.commit or pin.git_ref):
        return locked.commit or resolve_ref(pin.git, str(pin.git_ref), inputs.context)
    if commit := inputs.tree("aiter").commit:
        return commit
    raise BadInput(f"the commit of aiter {pin.label} is not known", hint="say where to start, with --since")


def _sizes_of(gap: Gap) -> bytes:
    """Text that a table must hold, to be worth reading."""
    cells = gap.kind.cells_of(gap.key)
    names = ("model_dim", "inter_dim", "expert", "topk") if gap.kind == MOE else ("N", "K")
    return f",{','.join(cells[name] for name in names)},".encode()


def _table_of(version: TableVersion, data: bytes) -> Table:
    return parse_table(data, posixpath.basename(version.path), kind=version.kind)


def _candidates(history: TableHistory, gaps: Sequence[Gap], needs: TableNeeds) -> Iterator[_Candidate]:
    gpu = needs.inputs.manifest.gpu
    for version in history.versions:
        own = {place: gap for place, gap in enumerate(gaps) if gap.kind.name == version.kind.name}
        sizes = set(map(_sizes_of, own.values()))
        (header, *lines) = history.read(version).splitlines() or [b""]
        if not (lines := [line for line in lines if any(size in line for size in sizes)]):
            continue
        rows: dict[Key, Row] = {}
        with suppress(BadInput):  # a commit may have a table that nothing can read
            table = _table_of(version, b"\n".join([header, *lines]))
            usable = (row for row in table.rows if not row.tag and (row.cells.get("gfx") or gpu) == gpu)
            rows = {version.kind.key_of(row.cells): row for row in usable}
        tried = {place: [k for k in needs.tuned.keys_tried(g.kind, g.key) if k in rows] for place, g in own.items()}
        if found := {place: rows[keys[0]] for place, keys in tried.items() if keys}:
            yield _Candidate(version, found)


class _Search:
    def __init__(self, history: TableHistory, gaps: Sequence[Gap], needs: TableNeeds, rebuild: bool) -> None:
        self.history = history
        self.gaps = gaps
        self.needs = needs
        self.rebuild = rebuild
        self.causes: dict[int, str] = {}
        aiter = needs.tuned.aiter
        own = aiter.own_rows(MOE).values() if aiter and any(gap.kind == MOE for gap in gaps) else ()
        self._moe_kernels = {name for row in own for name in row.kernels}

    def _objections(self, row: Row, checker: RowChecker) -> list[str]:
        kinds = [problem.kind for problem in (*checker.problems_of(row), *checker.warnings(row))]
        return [kind for kind in kinds if kind not in ("unreachable", "untimed")]

    def _is_doubtful(self, row: Row) -> bool:
        """No list has the MoE kernels of CK and assembly, so only those of aiter's own rows are sure."""
        return "token" in row.cells and any(
            not name.startswith("flydsl_") and name not in self._moe_kernels for name in row.kernels
        )

    def _usable(self, candidates: list[_Candidate]) -> list[_Candidate]:
        tables = [Table("", 0, (), tuple(c.rows.values()), (), 0, c.version.kind) for c in candidates]
        checkers = RecipeCheckers(self.needs.inputs, tables)
        usable = []
        for version, rows in candidates:
            checker = checkers.of(version.kind)
            good = {}
            is_safe = True
            for place, row in rows.items():
                objections = [
                    each for each in self._objections(row, checker) if not (self.rebuild and each == "not-built")
                ]
                if not objections and self._is_doubtful(row):  # nothing could keep it out of the image
                    objections = ["unconfirmed"]
                    is_safe = False
                if objections:
                    self.causes[place] = objections[0]
                else:
                    good[place] = row
            if is_safe:
                usable.append(_Candidate(version, good))
        return usable

    def _pin(self, candidate: _Candidate, others: Sequence[FoundTable]) -> TablePin | None:
        """None if the table has a flaw that no manifest can leave out."""
        version = candidate.version
        inputs = self.needs.inputs
        table = _table_of(version, data := self.history.read(version))
        checker = RecipeCheckers(inputs, [table]).of(version.kind)
        drops = {kind for row in table.rows if not row.tag for kind in self._objections(row, checker)}
        rebuild = self.rebuild and any("not-built" in self._objections(row, checker) for row in candidate.rows.values())
        identities = Counter(
            checker.identity(row) for row in table.rows if row.key[0] == str(inputs.manifest.compute_units)
        )
        if others or inputs.manifest.tables or max(identities.values()) > 1:
            drops.add("duplicate")
        if table.problems or any(checker.header_problems(table)) or not drops <= set(DROPPABLE_PROBLEMS):
            return None
        inputs.context.cache.add_blob(sha256(data), [data], version.path)
        tags = tuple(sorted({row.tag for row in table.rows if row.tag}))
        source = (inputs.manifest.pins["aiter"].git, version.commit, version.path, sha256(data))
        kinds = tuple(sorted(drops - {"not-built"} if rebuild else drops))
        return TablePin(table.name, None, *source, tags, kinds, version.kind.name, rebuild)

    def choose(self) -> list[FoundTable]:
        """Each time the version that fills most gaps; among equals the earliest, which is nearest to the pin."""
        candidates = self._usable(list(_candidates(self.history, self.gaps, self.needs)))
        chosen: list[FoundTable] = []
        filled: set[int] = set()
        while candidates := [each for each in candidates if each.rows.keys() - filled]:
            best = max(candidates, key=lambda each: len(each.rows.keys() - filled))
            candidates.remove(best)
            if pin := self._pin(best, chosen):
                chosen.append(FoundTable(pin, [self.gaps[place] for place in best.rows if place not in filled]))
                filled |= best.rows.keys()
            else:
                self.causes |= dict.fromkeys(best.rows, "in a damaged table")
        self.causes = {place: cause for place, cause in self.causes.items() if place not in filled}
        return chosen


def tables_find(
    recipe: Recipe,
    *,
    profiles: Sequence[str] = (),
    kinds: Sequence[str] = (),
    log: str | Path | None = None,
    model_path: str | None = None,
    python: str | Path | None = None,
    since: str | None = None,
    until: str = "HEAD",
    rebuild: bool = False,
    dry_run: bool = False,
) -> TablesFound:
    """Pin the later tables of aiter that fill the recipe's gaps. `rebuild` also takes rows that need compiling."""
    inputs = recipe.inputs
    url = recipe.manifest.pins["aiter"].git
    if not dry_run:
        recipe.workspace.require_writable()
    require_tables(inputs)
    needs = needs_of(inputs, profiles=profiles, kinds=kinds, log=log, model_path=model_path, python=python)
    gaps = [gap for gap in needs.gaps if gap.kind != TRITON]
    result = TablesFound(missing=needs.gaps, not_checked=needs.not_checked)
    if not gaps:
        return result
    if needs.tuned.aiter is None:
        raise Unavailable(f"the pinned aiter must judge the rows: {needs.tuned.reached.obstacle}")
    first = resolve_ref(url, since, inputs.context) if since else _pinned_commit(inputs)
    wanted = list({gap.kind.name: gap.kind for gap in gaps}.values())
    with history_of(url, first, until, wanted, inputs.context) as history:
        with inputs.context.progress.task(f"searching {len(history.versions)} versions of aiter's tables"):
            found = (search := _Search(history, gaps, needs, rebuild)).choose()
        searched = f"{history.commits} commits of aiter, from {first[:12]} to {history.last[:12]}"
    if found and not dry_run:
        recipe.commit({recipe.manifest.path: with_tables(recipe.manifest, [each.pin for each in found])})
        result = replace(result, written=recipe.manifest.path)
    missing = [gap for gap in needs.gaps if not any(gap in each.fills for each in found)]
    return replace(
        result, tables=found, missing=missing, passed_over=dict(Counter(search.causes.values())), searched=searched
    )
