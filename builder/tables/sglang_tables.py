"""The tuned rows that sglang brings: its Triton MoE configs and, from 1.0, rows that it adds to aiter's tables."""

import re
from collections.abc import Iterator
from dataclasses import replace

from builder.patches.patched_tree import PatchedTree
from builder.support.errors import BadInput
from builder.tables.kinds import KINDS
from builder.tables.table import Table, parse_table

_INSTALLER = "srt/utils/aiter_tuned_tables.py"
_ROWS = "srt/utils/aiter_tuned_configs"
_FOLDER_AND_VARIABLE = re.compile(rb'name="(\w+)",\s*env="(\w+)"')


def files_under(sglang: PatchedTree, folder: str) -> dict[str, str]:
    """The repository's path of each file, by its path below a folder of the package."""
    top = f"{sglang.tree.upstream.package}/{folder}/"
    root = sglang.tree.locate(top)
    paths = {f"{top}{file.relative_to(root)}" for file in root.rglob("*.*")}
    paths |= {path for path in sglang.changes if path.startswith(top)}
    return {path.removeprefix(top): path for path in sorted(paths) if sglang.changes.get(path, True)}


def rows_for_aiter(sglang: PatchedTree) -> Iterator[Table]:
    """A row with base_ columns only takes the place of a row of aiter's, which must have that kernel."""
    installer = sglang.read(f"{sglang.tree.upstream.package}/{_INSTALLER}")
    by_variable = {kind.variable: kind for kind in KINDS.values()}
    for folder, variable in _FOLDER_AND_VARIABLE.findall(installer.data if installer else b""):
        for name, path in files_under(sglang, f"{_ROWS}/{folder.decode()}").items():
            state = sglang.read(path)
            kind = by_variable.get(variable.decode())
            if not (state and kind and name.endswith(".csv")):
                continue
            try:
                yield parse_table(state.data, f"sglang's {folder.decode()}/{name}", keys_only=True, kind=kind)
            except BadInput as error:
                raise BadInput(error.message, hint=f"correct {path}, or sglang passes over that kind's rows") from error


def added_rows(table: Table) -> Table:
    def replaces(cells: dict[str, str]) -> bool:
        bases = [cell for column, cell in cells.items() if column.startswith("base_")]
        return bool(bases) and all(bases)

    return replace(table, rows=tuple(row for row in table.rows if not replaces(dict(row.cells))))
