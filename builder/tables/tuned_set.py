"""Every tuned row that the recipe's image will have, and which of them a lookup finds."""

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from builder.patches.patched_tree import PatchedTree
from builder.patches.series_inputs import patched_aiter
from builder.recipe.sources.inputs import Inputs
from builder.tables.aiter_tables import AiterTables
from builder.tables.bake import BakedFile
from builder.tables.columns import GEMM_READERS
from builder.tables.image_aiter import AiterInReach, image_aiter
from builder.tables.kinds import KINDS, MOE, TRITON, TableKind
from builder.tables.lookup import TunedKeys
from builder.tables.merged_set import SetChecker, SetQuery
from builder.tables.recipe_tables import RecipeTables, recipe_tables
from builder.tables.sglang_tables import added_rows, files_under, rows_for_aiter
from builder.tables.table import Key, Problem, Row, Table
from builder.tables.triton_configs import configs_folder


class FoundRow(NamedTuple):
    table: str
    problem: Problem | None = None  # the row is found, and cannot run


def gemm_key(kind: TableKind, values: Mapping[str, Any]) -> Key:
    """In a table's spelling. Raises ValueError or KeyError for values that make no key of this kind."""
    return tuple(GEMM_READERS[column](str(values[column]), False) for column in kind.key_columns)


class TunedSet:
    """With `stock`, without the recipe's tables and patches. Each part is read when it is first asked about."""

    def __init__(self, inputs: Inputs, sglang: PatchedTree, *, stock: bool = False) -> None:
        self._inputs = inputs.with_manifest(replace(inputs.manifest, moe_shape=None))
        self._sglang = sglang
        self._stock = stock
        self._rows: dict[str, dict[Key, Row]] = {}
        self._problems: dict[tuple[str, Key], Problem | None] = {}

    @cached_property
    def ours(self) -> RecipeTables:
        return recipe_tables(self._inputs, stock=self._stock, sglang=self._sglang)

    def _our_files(self, kind: TableKind) -> dict[str, BakedFile]:
        return self.ours.files([each for each in self.ours.kinds if each.name == kind.name])

    @cached_property
    def reached(self) -> AiterInReach:
        return image_aiter(self._inputs, None if self._stock else patched_aiter(self._inputs))

    @cached_property
    def aiter(self) -> AiterTables | None:
        files = self.reached.files
        manifest = self._inputs.manifest
        return AiterTables(files, manifest.gpu, manifest.compute_units) if files else None

    @cached_property
    def _checker(self) -> SetChecker | None:
        if self.aiter is None:
            return None
        return SetChecker(self.aiter, SetQuery(self.aiter.gpu, self.aiter.compute_units), self._inputs.context)

    @cached_property
    def _sglangs_tables(self) -> list[Table]:
        return list(map(added_rows, rows_for_aiter(self._sglang)))

    @cached_property
    def _triton_configs(self) -> list[str]:
        return [*self._our_files(TRITON), *files_under(self._sglang, configs_folder(self._sglang))]

    def _of_sglang(self, kind: TableKind) -> list[Row]:
        manifest = self._inputs.manifest
        tables = [each for each in self._sglangs_tables if each.kind.name == kind.name]
        if not tables or kind.variable in manifest.env or (self.aiter and self.aiter.files.env.get(kind.variable)):
            return []
        ours = (str(manifest.compute_units), manifest.gpu)
        return [r for t in tables for r in t.rows if (r.cells["cu_num"], r.cells.get("gfx") or manifest.gpu) == ours]

    @cached_property
    def moe(self) -> TunedKeys:
        facts = self.ours.checkers.moe_facts
        tables = {row.identity: row.table for row in self._of_sglang(MOE)}
        tables |= facts.own_keys or {}
        tables |= {row.identity: MOE.baked_name for row in self.ours.baked(MOE).rows}
        return TunedKeys(tables, facts.lookup_rules)

    def gemm_kind(self, name: str) -> TableKind | None:
        """As this aiter keys it. None where we cannot follow its lookup."""
        return self.aiter.kinds.get(name) if self.aiter and name in KINDS and KINDS[name].is_gemm else None

    def _rows_of(self, kind: TableKind) -> dict[Key, Row]:
        if kind.name not in self._rows:
            self._rows[kind.name] = rows = {kind.key_of(row.cells): row for row in self._of_sglang(kind)}
            if self.aiter:
                rows |= self.aiter.own_rows(kind)
            for file in self._our_files(kind).values():
                rows |= {kind.key_of(row.cells): replace(row, table=kind.baked_name) for row in file.rows}
        return self._rows[kind.name]

    def keys_tried(self, kind: TableKind, key: Key) -> list[Key]:
        return list(self.aiter.keys_tried(kind, key)) if self.aiter and kind.is_gemm else [key]

    def _found(self, kind: TableKind, row: Row) -> FoundRow:
        """Ours have been judged, and the base has compiled its own."""
        if row.table == kind.baked_name or self._checker is None:
            return FoundRow(row.table)
        if (kind.name, row.key) not in self._problems:
            problems = self._checker.unrunnable(kind, [row])
            is_sglangs = row.table.startswith("sglang's")
            self._problems[kind.name, row.key] = next(
                (p for p in problems if is_sglangs or p.kind != "not-built"), None
            )
        return FoundRow(row.table, self._problems[kind.name, row.key])

    def find(self, kind: TableKind, key: Key) -> FoundRow | None:
        if kind == TRITON:
            return next(
                (FoundRow(place) for place in self._triton_configs if posixpath.basename(place) == key[0]), None
            )
        if kind == MOE:
            if (table := self.moe.table_of(key)) is None:
                return None
            own = [row for row in self._of_sglang(MOE) if (row.table, row.key) == (table, self.moe.find(key))]
            return self._found(kind, own[0]) if own else FoundRow(table)
        rows = self._rows_of(kind)
        return next((self._found(kind, rows[tried]) for tried in self.keys_tried(kind, key) if tried in rows), None)
