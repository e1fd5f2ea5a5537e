"""Loading the tables that a manifest names."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from builder.patches.patched_tree import PatchedTree
from builder.recipe.manifest import Manifest, TablePin
from builder.recipe.manifest_format import DROPPABLE_PROBLEMS
from builder.recipe.sources.fetch import fetch_table
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.remotes import local_folder
from builder.support.context import Context
from builder.support.errors import Unavailable
from builder.support.files import sha256
from builder.tables.kinds import KINDS, MOE, TRITON, TableKind, kind_named
from builder.tables.merged_set import SetQuery
from builder.tables.sglang_tables import rows_for_aiter
from builder.tables.table import Table, read_table, write_table
from builder.tables.triton_configs import read_config


class LoadedTable(NamedTuple):
    pin: TablePin
    table: Table

    def describe(self) -> dict[str, str]:
        """Where the table is from, in words that are the same on every machine."""
        pin = self.pin
        kind = {} if self.table.kind == MOE else {"kind": self.table.kind.name}
        if pin.file:  # the hash is of the rows, so that a spreadsheet's way of saving them changes nothing
            plain = write_table((row.cells for row in self.table.rows), sorted(self.table.columns))
            return {"name": pin.name, **kind, "rows_sha256": sha256(plain)}
        public = {} if local_folder(str(pin.git)) else {"git": str(pin.git)}
        return {
            "name": pin.name,
            **kind,
            **public,
            "commit": str(pin.commit),
            "path": str(pin.path),
            "sha256": str(pin.sha256),
        }


def load_table(pin: TablePin, context: Context) -> LoadedTable:
    file = fetch_table(pin, context)
    kind = kind_named(pin.kind) if pin.kind else None
    name, place = (str(file), os.path.abspath(file)) if pin.file else (pin.name, str(pin.path))
    if kind == TRITON or (kind is None and place.lower().endswith(".json")):
        return LoadedTable(pin, read_config(file, place, name))
    return LoadedTable(pin, read_table(file, name, kind))


def tables_in_reach(inputs: Inputs) -> tuple[list[LoadedTable], list[tuple[TablePin, Unavailable]]]:
    """The recipe's tables, and those that cannot be had."""
    tables = []
    out_of_reach = []
    for pin in inputs.manifest.tables:
        try:
            tables.append(load_table(pin, inputs.context))
        except Unavailable as error:
            out_of_reach.append((pin, error))
    return tables, out_of_reach


def kinds_among(tables: Iterable[LoadedTable]) -> list[TableKind]:
    return [KINDS[name] for name in sorted({loaded.table.kind.name for loaded in tables})]


def set_query_for(manifest: Manifest, tables: Iterable[LoadedTable], sglang: PatchedTree | None) -> SetQuery:
    gemms = [loaded for loaded in tables if loaded.table.kind.is_gemm]
    return SetQuery(
        manifest.gpu,
        manifest.compute_units,
        [loaded.table for loaded in gemms],
        [loaded.table for loaded in gemms if loaded.pin.rebuild],
        list(rows_for_aiter(sglang)) if sglang else (),
    )


def require_tables(inputs: Inputs) -> None:
    """Without one of them, hours would go into shapes that it already has."""
    for pin in inputs.manifest.tables:
        load_table(pin, inputs.context)


def with_valid_rows_of(inputs: Inputs, files: Sequence[str | Path], kind: str | None = None) -> Inputs:
    """The recipe with these tables too, less their rows that could not be baked."""
    invalid = tuple(problem for problem in DROPPABLE_PROBLEMS if problem != "unconfirmed")
    extra = [TablePin(str(name), Path(name), drop_rows=invalid, kind=kind) for name in files]
    return inputs.with_manifest(replace(inputs.manifest, tables=(*inputs.manifest.tables, *extra)))
