"""Trimming the cache."""

import shutil
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from builder.support.cache import Cache
from builder.support.context import Context

# Only what dayzero can make again, and only in folders of its own: DAYZERO_CACHE may be shared.
_DISPOSABLE = (
    *("blobs/sha256", "trees", "layers", "images", "memos", "scratch", "tools", "stores", "kernels", "seals"),
    *("dry-run-environments", "dry-run-trees", "quark-environments", "eval-environments"),
)


def _size(path: Path) -> int:
    files = path.rglob("*") if path.is_dir() and not path.is_symlink() else [path]
    return sum(file.lstat().st_size for file in files)


def clean_cache(cache: Cache, older_than_days: float) -> tuple[int, int]:
    """Remove entries unused for so long; returns their count and bytes."""
    cutoff = time.time() - older_than_days * 86400
    entries = [entry for kind in _DISPOSABLE if (cache.root / kind).is_dir() for entry in (cache.root / kind).iterdir()]
    stale = [entry for entry in entries if entry.lstat().st_mtime <= cutoff]
    freed = sum(map(_size, stale))
    for entry in stale:
        if entry.is_dir() and not entry.is_symlink():
            # Renamed first, so that an interrupted removal leaves no half entry under a real key.
            shutil.rmtree(entry.rename(entry.with_name(f".tmp-{uuid.uuid4().hex}")))
        else:
            entry.unlink(missing_ok=True)
    return len(stale), freed


class Cleaned(NamedTuple):
    cache: Path
    removed: int
    freed_bytes: int


def clean(days: float = 30, *, context: Context | None = None) -> Cleaned:
    """Remove from the cache what was not used for so many days, and can be made again."""
    cache = (context or Context.from_environment()).cache
    return Cleaned(cache.root, *clean_cache(cache, days))
