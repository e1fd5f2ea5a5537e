"""sglang's Triton MoE configs: a JSON file for each shape and device, with the tiles for some batch sizes."""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from builder.patches.patched_tree import PatchedTree
from builder.support.errors import BadInput
from builder.support.files import MB, parse_json_object, read_limited
from builder.tables.kinds import TRITON
from builder.tables.table import Problem, Row, Table

_NAME = re.compile(r"E=\d+,N=\d+,device_name=(?P<device>[\w.()-]*?)(,\w+=[\w\[\], ]+?)*(_down)?\.json", re.ASCII)
_FOLDER = re.compile(r"triton_\d+(_\d+)+")
_BLOCKS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")
_NEEDED = (*_BLOCKS, "GROUP_SIZE_M")
_OPTIONAL = ("num_warps", "num_stages", "num_ctas", "waves_per_eu", "matrix_instr_nonkdim", "kpack", "USE_TMA")
# A ROCm without the card's name calls it Radeon Graphics, or nothing.
_DEVICES = {"gfx950": r".*MI35\d.*|AMD_Radeon_Graphics|", "gfx942": r".*MI3[02]\d.*|AMD_Radeon_Graphics|"}
_OWN_COLUMNS = ("config", "M", "folder", "origin")


def read_config(file: Path, place: str, name: str) -> Table:
    return parse_config(read_limited(file, MB), place, name)


def parse_config(data: bytes, place: str, name: str) -> Table:
    """`place` is its path, whose last two parts say what it was tuned for. A row's line is its place in the file."""
    folder = posixpath.basename(posixpath.dirname(place))
    config = posixpath.basename(place)
    if not _NAME.fullmatch(config):
        raise BadInput(
            f"{name} is not named as sglang looks a Triton MoE config up",
            hint="keep the tuner's name, such as E=8,N=4096,device_name=AMD_Instinct_MI300X.json",
        )
    rows = []
    problems = []
    entries = parse_json_object(data, name, "give the file that sglang's tuner wrote")
    for number, (size, settings) in enumerate(entries.items(), 1):
        if not re.fullmatch(r"[0-9]{1,12}", size):
            problems.append(Problem(name, number, "bad-value", f"{size[:40]!r} is not a batch size"))
        elif not isinstance(settings, dict) or not all(isinstance(value, int) for value in settings.values()):
            problems.append(Problem(name, number, "bad-value", f"the settings for {size} are not whole numbers"))
        else:
            cells = {column: json.dumps(value) for column, value in settings.items()}
            cells |= {"config": config, "M": str(int(size)), "folder": folder if _FOLDER.fullmatch(folder) else ""}
            rows.append(Row(name, number, TRITON.key_of(cells), cells))
    if not entries:
        problems.append(Problem(name, 1, "failed", "it has no batch size, so sglang takes its defaults silently"))
    columns = tuple(dict.fromkeys(column for row in rows for column in row.cells))
    return Table(name, 0, columns, tuple(rows), tuple(problems), len(entries), TRITON)


def write_config(rows: Iterable[Row]) -> bytes:
    entries = {
        row.cells["M"]: {name: json.loads(cell) for name, cell in sorted(row.cells.items()) if name not in _OWN_COLUMNS}
        for row in sorted(rows, key=lambda row: int(row.cells["M"]))
    }
    return json.dumps(entries, indent=4).encode() + b"\n"


def place_of(row: Row) -> str:
    """Below sglang's folder of configs."""
    if not row.cells["folder"]:
        raise BadInput(
            f"{row.table} does not say which Triton it was tuned with",
            hint="put it into a folder named for the image's Triton, such as triton_3_6_0",
        )
    return f"{row.cells['folder']}/{row.cells['config']}"


def without_device(config: str) -> str:
    return re.sub(r"device_name=[^,]*?(?=,|(_down)?\.json$)", "", config)


def config_problems(row: Row, gpu: str) -> Iterator[Problem]:
    cells = row.cells
    named = _NAME.fullmatch(row.cells["config"])
    if named and not re.fullmatch(_DEVICES[gpu], named["device"]):
        yield row.problem("other-gpu", f"the config is for another GPU ({named['device']}), not {gpu}")
    if missing := [name for name in _NEEDED if name not in cells]:
        yield row.problem("missing-column", f"batch size {cells['M']} lacks {', '.join(missing)}")
    for name in (*_BLOCKS, "num_warps"):
        if name in cells and not (cells[name].isdigit() and int(cells[name]).bit_count() == 1):
            yield row.problem("bad-value", f"{name} is {cells[name]} at {cells['M']}; Triton needs a power of two")
    for name in sorted(cells.keys() - {*_NEEDED, *_OPTIONAL, *_OWN_COLUMNS}):
        yield row.problem("unknown-column", f"sglang would pass {name[:40]!r} to a kernel that has no such setting")


def configs_folder(sglang: PatchedTree) -> str:
    """From the package's folder."""
    package = sglang.tree.package_folder
    for reader in sorted(package.glob("srt/layers/moe/**/fused_moe_triton_config.py")):
        return f"{reader.parent.relative_to(package)}/configs"
    raise BadInput(
        f"sglang {sglang.tree.label} has no fused_moe_triton_config.py, so it would read no Triton MoE config",
        hint="take the config out of [[tables]]",
    )
