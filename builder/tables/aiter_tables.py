"""The tables that one aiter merges, and how it looks their rows up, read from its own files."""

import ast
import csv
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from builder.support.errors import BadInput
from builder.support.files import content_key, sha256
from builder.tables.aiter_files import AiterFiles
from builder.tables.columns import number_in
from builder.tables.facts import KERNEL_NAME_PARSERS, KERNEL_REGISTRY, LOOKUP_SOURCE, MODEL_TABLES
from builder.tables.gemm_padding import padded_m
from builder.tables.kinds import KINDS, MOE, TRITON, TableKind
from builder.tables.table import Key, Problem, Row, Table, parse_table

MERGE_SOURCE = "jit/core.py"
_MERGED = re.compile(r'get_config_file\(\s*"(AITER_CONFIG_\w+)",\s*\w+,\s*"(\w+)"')


def batch_sizes_tried(m: int, n: int) -> list[int]:
    return [m, padded_m(m, n, 0, level=0), padded_m(m, n, 0, level=1)]


def _as_it_is(kind: TableKind, name: str, data: bytes) -> Table:
    """Of a later aiter's kind, whose values we cannot judge."""
    reader = csv.DictReader(data.decode(errors="replace").splitlines(), restval="")
    rows = tuple(Row(name, reader.line_num, kind.key_of(cells), cells) for cells in reader)
    return Table(name, 1, tuple(reader.fieldnames or ()), rows, (), len(rows), kind)


class AiterTables:
    def __init__(self, files: AiterFiles, gpu: str, compute_units: int) -> None:
        self.files = files
        self.gpu = gpu
        self.compute_units = compute_units
        self._merge = files.text(MERGE_SOURCE)
        self._tables: dict[tuple[str, bytes], Table] = {}
        self._definitions: dict[str, dict[str, str]] = {}

    @cached_property
    def kinds(self) -> dict[str, TableKind]:
        """Where its merge cannot be read, those that we know and that it has a table of."""
        named = {name: variable for variable, name in _MERGED.findall(self._merge)} or {
            name: kind.variable
            for name, kind in KINDS.items()
            if kind != TRITON and self.files.read(f"configs/{name}.csv") is not None
        }
        return {name: self._described(name, variable) for name, variable in named.items()}

    def _described(self, name: str, variable: str) -> TableKind:
        """aiter takes a table's key from the header of its "untuned" twin."""
        kind = replace(KINDS.get(name) or TableKind(name, variable, ()), variable=variable)
        twin = self.files.text(f"configs/{'untuned'.join(name.rsplit('tuned', 1))}.csv")
        if kind == MOE or not twin.strip():
            return kind
        has_units = "cu_num" in self.header(kind) or name in KINDS
        columns = (["cu_num"] if has_units else []) + twin.splitlines()[0].replace(" ", "").split(",")
        return replace(kind, key_columns=tuple(dict.fromkeys(columns)))

    @property
    def raises_on_duplicates(self) -> bool:
        """Early versions keep the fastest row."""
        return "duplicate shape entries" in self._merge or not self._merge

    def header(self, kind: TableKind) -> list[str]:
        first = self.files.text(f"configs/{kind.name}.csv").partition("\n")[0]
        return [name.strip() for name in first.split(",") if name.strip()]

    def paths(self, kind: TableKind) -> list[str]:
        if listed := self.files.env.get(kind.variable):
            return listed.split(":")
        for_models = filter(kind.is_merged, self.files.listing(MODEL_TABLES))
        default = re.search(rf'"{kind.variable}",\s*f"{{AITER_ROOT_DIR}}/aiter/(configs/\w+\.csv)"', self._merge)
        return [
            default[1] if default else f"configs/{kind.name}.csv",
            *(f"{MODEL_TABLES}/{name}" for name in for_models),
        ]

    def table(self, kind: TableKind, path: str, data: bytes) -> Table:
        name = posixpath.basename(path)
        if (name, data) not in self._tables:
            try:
                is_known = kind.name in KINDS
                table = parse_table(data, name, keys_only=True, kind=kind) if is_known else _as_it_is(kind, name, data)
            except (BadInput, csv.Error) as error:
                table = Table(name, 1, (), (), (Problem(name, 1, "unreadable", str(error)),), 0, kind)
            self._tables[name, data] = table
        return self._tables[name, data]

    def tables(self, kind: TableKind) -> list[Table]:
        return [
            self.table(kind, path, data) for path in self.paths(kind) if (data := self.files.read(path)) is not None
        ]

    @cached_property
    def stock(self) -> "AiterTables":
        """Without the patches: what a base's kernels were compiled from."""
        if not self.files.patched:
            return self
        stock = AiterTables(replace(self.files, patched={}), self.gpu, self.compute_units)
        stock._tables = self._tables
        return stock

    def is_for_this_gpu(self, row: Row) -> bool:
        is_of_it = row.cells.get("gfx", "") in ("", "0", self.gpu)
        return is_of_it and row.cells.get("cu_num", str(self.compute_units)) == str(self.compute_units)

    def _fastest(self, kind: TableKind, rows: list[Row]) -> list[Row]:
        """As an early merge chooses. The earliest lets a faster row of another GPU push ours out."""
        skipped = 0 if '"cu_num"' in self._merge else 1
        slowest_first = sorted(rows, key=lambda row: number_in(row.cells.get("us") or "0"), reverse=True)
        return list({kind.key_of(row.cells)[skipped:]: row for row in slowest_first}.values())

    def own_rows(self, kind: TableKind) -> dict[Key, Row]:
        tables = self.tables(kind)
        rows = [row for table in reversed(tables) for row in table.rows]
        if len(tables) > 1 and kind.is_gemm and not self.raises_on_duplicates:
            rows = self._fastest(kind, rows)
        return {kind.key_of(row.cells): row for row in rows if self.is_for_this_gpu(row)}

    def _defined_in(self, path: str) -> dict[str, str]:
        """The text of each function and variable of a module."""
        if path not in self._definitions:
            self._definitions[path] = found = {}
            with suppress(SyntaxError, ValueError):
                for node in ast.parse(self.files.text(path)).body:
                    if isinstance(node, ast.FunctionDef):
                        found[node.name] = ast.unparse(node)
                    elif isinstance(node, ast.Assign):
                        found[ast.unparse(node.targets[0])] = ast.unparse(node)
        return self._definitions[path]

    def pads(self, kind: TableKind) -> bool | None:
        """Whether a batch size with no row takes a larger one's. None if the lookup is not found."""
        defined = self._defined_in(kind.entry[0]) if kind.entry[0] else {}
        called = re.findall(r"\b(get_\w*config\w*)\(", defined.get(kind.entry[1], ""))
        lookups = [defined[name] for name in called if name in defined]
        return "get_padded_m(" in lookups[0] if lookups else None

    def runs_libtype(self, kind: TableKind, libtype: str) -> bool | None:
        defined = self._defined_in(kind.entry[0]) if kind.entry[0] else {}
        if kind.entry[1] not in defined:
            return None
        code = defined[kind.entry[1]] + defined.get("solMap", "")
        if "libtype" not in code:
            return libtype in ("ck", "asm")
        return libtype in kind.also_runs or f"'{libtype}'" in code

    def keys_tried(self, kind: TableKind, key: Key) -> Iterator[Key]:
        cells = kind.cells_of(key)
        pads = self.pads(kind)
        if pads is None:
            pads = "B" not in cells
        for size in batch_sizes_tried(int(cells["M"]), int(cells["N"])) if pads else [int(cells["M"])]:
            yield kind.key_of({**cells, "M": str(size)})

    @cached_property
    def digest(self) -> str:
        """Equal for a base and a source that have the same tables and read them alike."""
        stock = self.stock
        paths = [MERGE_SOURCE, LOOKUP_SOURCE, KERNEL_REGISTRY, KERNEL_NAME_PARSERS]
        paths += [path for kind in stock.kinds.values() for path in stock.paths(kind)]
        return content_key({path: sha256(stock.files.read(path) or b"") for path in paths})
