"""Trimming the cache."""

import re
import shutil
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from builder.support.cache import platform_cache_root
from builder.support.context import Context

_TEMPORARY = re.compile(r"(\.tmp|dayzero)-[0-9a-f]{32}")
# The folders of what dayzero can make again.
_DISPOSABLE = (
    *("blobs/sha256", "trees", "layers", "images", "memos", "scratch", "tools", "stores", "kernels", "seals"),
    *("dry-run-environments", "dry-run-trees", "dry-run-kernels", "quark-environments", "eval-environments"),
)


def _size(path: Path) -> int:
    files = path.rglob("*") if path.is_dir() and not path.is_symlink() else [path]
    return sum(file.lstat().st_size for file in files)


class Cleaned(NamedTuple):
    cache: Path
    removed: int
    freed_bytes: int


def _remove(entry: Path) -> None:
    if entry.is_dir() and not entry.is_symlink():
        # Renamed first, so that an interrupted removal leaves no half entry under a real key.
        shutil.rmtree(entry.rename(entry.with_name(f".tmp-{uuid.uuid4().hex}")))
    else:
        entry.unlink(missing_ok=True)


def clean(days: float = 30, *, context: Context | None = None) -> Cleaned:
    """Remove from the cache what dayzero made, has not used for so many days, and can make again."""
    context = context or Context.from_environment()
    cache = context.cache
    cutoff = time.time() - days * 86400
    is_all_ours = cache.root == platform_cache_root()
    removed = freed = foreign = 0
    for kind in _DISPOSABLE:
        folder = cache.root / kind
        for entry in sorted(folder.iterdir()) if folder.is_dir() else ():
            mark = cache.mark_of(kind, entry.name)
            if not (is_all_ours or mark.exists() or _TEMPORARY.fullmatch(entry.name)):
                foreign += 1
            elif entry.lstat().st_mtime <= cutoff:
                removed += 1
                freed += _size(entry)
                _remove(entry)
                mark.unlink(missing_ok=True)
    if foreign:
        context.progress.say(f"left alone: {foreign} entries of {cache.root} that dayzero has no record of making")
    return Cleaned(cache.root, removed, freed)
