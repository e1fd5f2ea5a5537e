"""The baked tables of every kind, and where each of their rows came from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from builder.image.contents.kind import BuildInputs, ContentKind, Identity
from builder.image.layer_files import BAKED_FILE, ContentItem, FileSwap, own_file
from builder.image.recorded import ImageRecord, table_hash
from builder.image.survey import Survey
from builder.recipe.manifest import Manifest, TablePin
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.tree import FileState
from builder.support.files import readable_json, write_atomic
from builder.tables.bake import BakedFile, RowOrigin, file_bytes
from builder.tables.kinds import MOE, TRITON, kind_named
from builder.tables.loading import load_table
from builder.tables.merged_set import SetFacts
from builder.tables.table import Row, Table, parse_table, row_name
from builder.tables.triton_configs import parse_config, place_of

ORIGINS_FORMAT = 1
# An image records the MoE table's origins in a file of their own.
_MOE_ORIGINS = "moe-origins.json"
_ORIGINS = "table-origins.json"

Described = dict[str, Any]  # a table of the recipe, as the label dayzero.tables has it


class _FileOrigins(Struct, omit_defaults=True):
    kind: str
    rows: list[RowOrigin]
    variable: str | None = None  # if the base sets it, aiter reads only the tables that it lists


class RecordedTables(NamedTuple):
    described: Sequence[Described]
    origins: Mapping[str, _FileOrigins]  # by the baked file's name
    files: Mapping[str, bytes]
    rebuilt: Sequence[str]  # aiter's modules that the layer removes

    def table(self, name: str) -> Table:
        kind = kind_named(self.origins[name].kind)
        if kind == TRITON:
            return parse_config(self.files[name], name, name)
        return parse_table(self.files[name], name, kind=kind)


def _joining_the_lists(files: Mapping[str, str], base: Mapping[str, str], survey: Survey) -> dict[str, str]:
    """With a table's variable set, aiter loads only what it lists. `files` has our file for each variable."""
    return {name: f"{base[name]}:{survey.files[file].path}" for name, file in files.items() if base.get(name)}


def _origins_of(file: BakedFile, facts: SetFacts | None) -> _FileOrigins:
    variable = None
    if file.kind.is_gemm and facts:
        variable = facts.kinds[file.kind.name].variable
    elif file.kind != TRITON:
        variable = file.kind.variable
    return _FileOrigins(file.kind.name, list(file.origins), variable)


def _item(record: RecordedTables) -> ContentItem:
    others = {name: about for name, about in record.origins.items() if name != BAKED_FILE}
    own_files = []
    if record.described:
        moe_rows = record.origins[BAKED_FILE].rows if BAKED_FILE in record.origins else []
        rows = [{"line": line, **msgspec.to_builtins(origin)} for line, origin in enumerate(moe_rows, 2)]
        document = {"format": ORIGINS_FORMAT, "tables": record.described, "rows": rows}
        own_files.append(own_file(_MOE_ORIGINS, readable_json(document)))
    if others:
        document = {"format": ORIGINS_FORMAT, "files": msgspec.to_builtins(others), "rebuilt": record.rebuilt}
        own_files.append(own_file(_ORIGINS, readable_json(document)))
    names = sorted(record.files, key=lambda name: (name != BAKED_FILE, name))
    listed = {about.variable: name for name, about in record.origins.items() if about.variable}
    swaps = [FileSwap(name, None, FileState(record.files[name])) for name in names]
    return ContentItem(swaps, own_files, environment=partial(_joining_the_lists, listed))


def _source_table(described: Described, inputs: Inputs) -> Table | None:
    """A public table from its repository, and a team's own from the workspace."""
    own = inputs.manifest.tables
    if "sha256" not in described:
        loaded = (load_table(pin, inputs.context) for pin in own if pin.file)
        return next((each.table for each in loaded if each.describe() == described), None)
    known = (pin.git for pin in own if pin.sha256 == described["sha256"])
    git = described.get("git") or next(known, None) or inputs.manifest.pins["aiter"].git
    pin = TablePin(described["name"], None, git, described["commit"], described["path"], described["sha256"])
    return load_table(replace(pin, kind=described.get("kind", pin.kind)), inputs.context).table


def _settings_of(row: Row, table: Table) -> str:
    """What `diff` shows of a row."""
    if table.kind == MOE:
        return " ".join([*row.kernels, *(f"{name}={row.cells.get(name)}" for name in ("block_m", "ksplit", "us"))])
    ignored = (*table.kind.key_columns, "gfx", "tflops", "bw")
    return " ".join(f"{name}={cell}" for name, cell in row.cells.items() if name not in ignored)


class TunedTables(ContentKind[RecordedTables]):
    follows_the_survey = True
    in_labels = ("tables",)

    def item(self, build_inputs: BuildInputs) -> ContentItem | None:
        baked = build_inputs.baked
        if not (baked and build_inputs.tables):
            return None
        facts = baked.set_facts
        record = RecordedTables(
            described=[loaded.describe() for loaded in build_inputs.tables],
            origins={name: _origins_of(file, facts) for name, file in baked.files.items()},
            files={name: file.data for name, file in baked.files.items()},
            rebuilt=facts.rebuilt if facts else [],
        )
        return _item(record)

    def read(self, recorded: ImageRecord) -> RecordedTables:
        origins = {}
        if recorded.package_file(BAKED_FILE) is not None:
            rows = msgspec.convert(recorded.document(_MOE_ORIGINS).get("rows", []), list[RowOrigin])
            origins[BAKED_FILE] = _FileOrigins(MOE.name, rows, MOE.variable)
        document = recorded.document(_ORIGINS)
        origins |= msgspec.convert(document.get("files", {}), dict[str, _FileOrigins])
        files = {name: recorded.package_file(name) or b"" for name in origins}
        return RecordedTables(recorded.listed("tables"), origins, files, document.get("rebuilt", []))

    def remake(self, record: RecordedTables, recorded: ImageRecord, inputs: Inputs, notes: list[str]) -> ContentItem:
        used = sorted({origin.table for about in record.origins.values() for origin in about.rows})
        sources = {index: _source_table(record.described[index], inputs) for index in used}
        for index in used:
            if sources[index] is None:
                name = record.described[index]["name"]
                notes.append(
                    f"rows of {name} were not made again, and are taken from the image: that table is not public, and not in this workspace"
                )
        files = {}
        for name, about in record.origins.items():
            baked = record.table(name)
            rows = []
            for row, origin in zip(baked.rows, about.rows, strict=True):
                source = sources[origin.table]
                rows.append(source.rows[origin.row - 1] if source else row)
            files[name] = file_bytes(baked.kind, rows, baked.columns, str(recorded.label("gpu")))
        return _item(record._replace(files=files))

    def identity(self, record: RecordedTables) -> Identity:
        sections: dict[str, dict[str, str]] = {"rows": {}}
        for table in map(record.table, record.files):
            section = sections.setdefault("rows" if table.kind == MOE else "other rows", {})
            for row in table.rows:
                section[row_name(table.kind, row)] = _settings_of(row, table)
        return {"tables": {table["name"]: table_hash(table) for table in record.described}, **sections}

    def restore(self, record: RecordedTables, manifest: Manifest, folder: Path) -> Manifest:
        pins = []
        for name, data in record.files.items():
            table = record.table(name)
            file = folder / (place_of(table.rows[0]) if table.kind == TRITON else table.kind.baked_name)
            write_atomic(file, data)
            rebuild = bool(record.rebuilt) and table.kind != MOE
            pins.append(TablePin(file.name, file, kind=table.kind.name, rebuild=rebuild))
        return replace(manifest, tables=tuple(pins))
