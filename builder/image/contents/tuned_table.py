"""The one baked MoE table, and where each of its rows came from."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from builder.image.contents.kind import ContentKind, Identity, Ingredients
from builder.image.layer_files import BAKED_FILE, FileSwap, Item, own_file
from builder.image.recorded import Recorded, table_hash
from builder.image.survey import Survey
from builder.recipe.manifest import Manifest, TablePin
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.tree import FileState
from builder.support.files import readable_json, write_atomic
from builder.tables.bake import load_table
from builder.tables.facts import TABLE_LIST_VARIABLE
from builder.tables.table import Table, parse_table, write_table


class RecordedTables(NamedTuple):
    described: list[dict[str, Any]]  # the recipe's tables
    baked: bytes | None
    origins: dict[str, Any]


def joining_the_lists(files: Mapping[str, str], base: Mapping[str, str], survey: Survey) -> dict[str, str]:
    """With a table's variable set, aiter loads only what it lists. `files` has our file for each variable."""
    return {name: f"{base[name]}:{survey.files[file].path}" for name, file in files.items() if base.get(name)}


def table_item(csv: bytes | None, origins: Mapping[str, Any] | None) -> Item:
    files = [own_file("moe-origins.json", readable_json(origins))] if origins else []
    if csv is None:
        return Item(files=files)
    return Item(
        [FileSwap(BAKED_FILE, None, FileState(csv))],
        files,
        environment=partial(joining_the_lists, {TABLE_LIST_VARIABLE: BAKED_FILE}),
    )


def source_table(described: Mapping[str, Any], inputs: Inputs) -> Table | None:
    """A public table from its repository, and a team's own from the workspace."""
    own = inputs.manifest.tables
    context = inputs.context
    if "sha256" not in described:
        loaded = (load_table(pin, context) for pin in own if pin.file)
        return next((each.table for each in loaded if each.describe() == described), None)
    known = (pin.git for pin in own if pin.sha256 == described["sha256"])
    git = described.get("git") or next(known, None) or inputs.manifest.pins["aiter"].git
    pin = TablePin(described["name"], None, git, described["commit"], described["path"], described["sha256"])
    return load_table(replace(pin, kind=described.get("kind", pin.kind)), context).table


def taken_as_held(described: Mapping[str, Any]) -> str:
    return f"rows of {described['name']} are taken as the image holds them: that table is not public, and not in this workspace"


class TunedTable(ContentKind[RecordedTables]):
    follows_the_survey = True
    in_labels = ("tables",)

    def item(self, made_of: Ingredients) -> Item | None:
        baked = made_of.baked
        return table_item(baked.csv if baked.rows else None, baked.origins) if baked and made_of.tables else None

    def read(self, recorded: Recorded) -> RecordedTables:
        return RecordedTables(recorded.listed("tables"), recorded.table, recorded.document("moe-origins.json"))

    def remake(self, record: RecordedTables, recorded: Recorded, inputs: Inputs, notes: list[str]) -> Item:
        if record.baked is None:
            return table_item(None, record.origins)
        baked = parse_table(record.baked, "the baked table")
        sources = [None if "kind" in each else source_table(each, inputs) for each in record.described]
        notes += [
            taken_as_held(described)
            for described, source in zip(record.described, sources, strict=True)
            if source is None and "kind" not in described
        ]
        rows = []
        for row, origin in zip(baked.rows, record.origins["rows"], strict=True):
            source = sources[origin["table"]]
            rows.append(
                {**(source.rows[origin["row"] - 1] if source else row).cells, "gfx": str(recorded.label("gpu"))}
            )
        return table_item(write_table(rows, baked.columns), record.origins)

    def identity(self, record: RecordedTables) -> Identity:
        rows = {}
        for row in parse_table(record.baked, "the baked table").rows if record.baked else ():
            settings = (f"{column}={row.cells.get(column)}" for column in ("block_m", "ksplit", "us"))
            rows[",".join(filter(None, row.identity))] = " ".join([*row.kernels, *settings])
        return {"tables": {table["name"]: table_hash(table) for table in record.described}, "rows": rows}

    def restore(self, record: RecordedTables, manifest: Manifest, folder: Path) -> Manifest:
        if not record.baked:
            return replace(manifest, tables=())
        write_atomic(folder / "baked.csv", record.baked)
        return replace(manifest, tables=(TablePin("baked.csv", folder / "baked.csv"),))
