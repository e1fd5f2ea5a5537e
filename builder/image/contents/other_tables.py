"""The baked GEMM tables and Triton MoE configs, and where each of their rows came from."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from builder.image.contents.kind import ContentKind, Identity, Ingredients
from builder.image.contents.tuned_table import joining_the_lists, source_table, taken_as_held
from builder.image.layer_files import FileSwap, Item, own_file
from builder.image.recorded import Recorded
from builder.recipe.manifest import Manifest, TablePin
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.tree import FileState
from builder.support.files import readable_json, write_atomic
from builder.tables.bake import ORIGINS_FORMAT
from builder.tables.bake_others import gemm_csv
from builder.tables.kinds import TRITON, kind_named
from builder.tables.table import Table, parse_table, row_name
from builder.tables.triton_configs import parse_config, place_of, write_config

_ORIGINS = "table-origins.json"


class RecordedFiles(NamedTuple):
    origins: Mapping[str, Any]
    files: Mapping[str, bytes]

    def table(self, name: str) -> Table:
        kind = kind_named(self.origins["files"][name]["kind"])
        data = self.files[name]
        return parse_config(data, name, name) if kind == TRITON else parse_table(data, name, kind=kind)


def _item(origins: Mapping[str, Any], files: Mapping[str, bytes]) -> Item:
    listed = {about["variable"]: name for name, about in origins["files"].items() if "variable" in about}
    return Item(
        [FileSwap(name, None, FileState(files[name])) for name in sorted(files)],
        [own_file(_ORIGINS, readable_json(origins))],
        environment=partial(joining_the_lists, listed),
    )


class OtherTableFiles(ContentKind[RecordedFiles]):
    follows_the_survey = True

    def item(self, made_of: Ingredients) -> Item | None:
        baked = made_of.other_tables
        if not (baked and baked.files):
            return None
        about: dict[str, dict[str, Any]] = {}
        for name, file in baked.files.items():
            about[name] = {"kind": file.kind, "rows": list(file.origins)}
            if file.kind != TRITON.name:
                known = baked.facts.kinds[file.kind] if baked.facts else kind_named(file.kind)
                about[name]["variable"] = known.variable
        origins = {"format": ORIGINS_FORMAT, "files": about, "rebuilt": baked.facts.rebuilt if baked.facts else []}
        return _item(origins, {name: file.data for name, file in baked.files.items()})

    def read(self, recorded: Recorded) -> RecordedFiles | None:
        if not (origins := recorded.document(_ORIGINS)):
            return None
        return RecordedFiles(origins, {name: recorded.package_file(name) or b"" for name in origins["files"]})

    def remake(self, record: RecordedFiles, recorded: Recorded, inputs: Inputs, notes: list[str]) -> Item:
        described = dict(enumerate(recorded.listed("tables")))
        sources = {index: source_table(each, inputs) for index, each in described.items() if "kind" in each}
        notes += [taken_as_held(described[index]) for index, source in sources.items() if source is None]
        files = {}
        for name, about in record.origins["files"].items():
            baked = record.table(name)
            rows = []
            for row, origin in zip(baked.rows, about["rows"], strict=True):
                source = sources[origin["table"]]
                rows.append(source.rows[origin["row"] - 1] if source else row)
            gpu = str(recorded.label("gpu"))
            files[name] = write_config(rows) if baked.kind == TRITON else gemm_csv(rows, baked.columns, gpu)
        return _item(record.origins, files)

    def identity(self, record: RecordedFiles) -> Identity:
        rows = {}
        for table in map(record.table, record.files):
            ignored = (*table.kind.key_columns, "gfx", "tflops", "bw")
            for row in table.rows:
                settings = (f"{column}={cell}" for column, cell in row.cells.items() if column not in ignored)
                rows[row_name(table.kind, row)] = " ".join(settings)
        return {"other rows": rows}

    def restore(self, record: RecordedFiles, manifest: Manifest, folder: Path) -> Manifest:
        pins = []
        for name, data in record.files.items():
            table = record.table(name)
            file = folder / (place_of(table.rows[0]) if table.kind == TRITON else table.kind.baked_name)
            write_atomic(file, data)
            pins.append(TablePin(file.name, file, kind=table.kind.name, rebuild=bool(record.origins["rebuilt"])))
        return replace(manifest, tables=(*manifest.tables, *pins))
