"""The lookups that aiter reports in a server's log."""

import re
from collections import Counter
from collections.abc import Iterable

from builder.tables.columns import KEY_COLUMNS
from builder.tables.table import Key

_LOOKUP = re.compile(
    r"\[fused_moe\] (?:(?P<miss>using \dstage (?:\w+ )?default|no tuned FlyDSL config)|using \dstage .{0,600}?) for \((?P<key>[^()]{0,600})\)"
)


def key_in(text: str) -> Key | None:
    """A key from the text of a Python tuple. Later aiters put the GPU's name first."""
    parts = [re.sub(r"^<(.*): -?\d+>$", r"\1", part.strip().strip("'\"")) for part in text.split(",")]
    parts = [{"True": "1", "False": "0"}.get(part, part) for part in parts if not part.startswith("gfx")]
    return (
        tuple(parts[: len(KEY_COLUMNS)])
        if len(parts) >= len(KEY_COLUMNS) and all(map(str.isdigit, parts[:6]))
        else None
    )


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
