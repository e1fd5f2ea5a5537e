"""The lookups that aiter and sglang report in a server's log."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable

from builder.tables.columns import KEY_COLUMNS
from builder.tables.kinds import KINDS, TableKind, kind_of_file
from builder.tables.table import Key

_LOOKUP = re.compile(
    r"\[fused_moe\] (?:(?P<miss>using \dstage (?:\w+ )?default|no tuned FlyDSL config)|using \dstage .{0,600}?) for \((?P<key>[^()]{0,600})\)"
)
_GEMM_MISS = re.compile(r"shape is (?P<fields>.{0,400}?),? not found tuned config in (?P<table>[^\s,]+)")
_GEMM_FIELD = re.compile(r"\b(\w+)[:=]'?([\w.]+)")
_CONFIG_MISS = re.compile(
    r"MoE kernel config.*not found at (.{1,600}?\.json)|not found at (.{1,600}?\.json)\. Fallback"
)


def gemm_miss_in(line: str) -> tuple[TableKind | None, dict[str, str]] | None:
    """The table, if we know it, and the key's cells but for the GPU's."""
    if not (found := _GEMM_MISS.search(line)):
        return None
    cells = {name.replace("otype", "outdtype"): value for name, value in _GEMM_FIELD.findall(found["fields"])}
    if found["table"] == "CKGEMM":  # the batched kinds do not name their file
        return KINDS[f"{'bf16' if 'is bf16' in found['fields'] else 'a8w8'}_tuned_batched_gemm"], cells
    return kind_of_file(found["table"]), cells


def config_miss_in(line: str) -> str | None:
    found = _CONFIG_MISS.search(line)
    return posixpath.basename(found[1] or found[2]) if found else None


def key_in(text: str) -> Key | None:
    """A key from the text of a Python tuple. Later aiters put the GPU's name first."""
    parts = [re.sub(r"^<(.*): -?\d+>$", r"\1", part.strip().strip("'\"")) for part in text.split(",")]
    parts = [{"True": "1", "False": "0"}.get(part, part) for part in parts if not part.startswith("gfx")]
    if len(parts) >= len(KEY_COLUMNS) and all(map(str.isdigit, parts[:6])):
        return tuple(parts[: len(KEY_COLUMNS)])
    return None


def lookups_in(lines: Iterable[str]) -> tuple[Counter[Key], Counter[Key], int]:
    """Lines for each key that fell back, for each that hit, and the count of lookups that could not be read."""
    misses: Counter[Key] = Counter()
    hits: Counter[Key] = Counter()
    unread = 0
    for line in lines:
        for found in _LOOKUP.finditer(line) if "[fused_moe]" in line else ():
            if key := key_in(found["key"]):
                (misses if found["miss"] else hits)[key] += 1
            else:
                unread += 1
    return misses, hits, unread
