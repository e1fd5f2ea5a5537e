"""Resolutions made by hand. One is found again by its clashing lines, wherever they stand in whichever file."""

import re
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from builder.patches.merge.text_merge import merged_cleanly
from builder.patches.patched_tree import PatchedTree
from builder.support.cache import Cache
from builder.support.files import content_key, readable_json, write_atomic
from builder.support.formats import read_stored

RESOLUTION_FORMAT = 1
Change = tuple[bytes | None, bytes | None]  # a file before and after the person's edit


@dataclass(frozen=True)
class Resolution:
    conflicted: bytes
    resolved: bytes | None
    # The other files that were edited along with it. Those edits are made again only for the same patch.
    others: dict[str, Change]
    patch: str


class _Stored(Struct):
    format: int
    resolution: Resolution


class _DoesNotFit(Exception):
    pass


def _again(change: Change, now: bytes | None) -> bytes | None:
    before, after = change
    if now in (before, after):
        return after
    if before is None or after is None or now is None or (merged := merged_cleanly(before, now, after)) is None:
        raise _DoesNotFit
    return merged


class ResolutionStore:
    def __init__(self, cache: Cache) -> None:
        self._folder = cache.root / "work" / "resolutions"

    def _file(self, key: str) -> Path:
        return self._folder / f"{key}.json"

    @property
    def identity(self) -> str:
        return content_key([(file.name, file.stat().st_mtime_ns) for file in sorted(self._folder.glob("*.json"))])

    def keep(self, key: str, resolution: Resolution) -> None:
        write_atomic(self._file(key), readable_json(msgspec.to_builtins(_Stored(RESOLUTION_FORMAT, resolution))))

    def forget(self) -> int:
        files = [file for file in self._folder.glob("*.json") if re.fullmatch(r"[0-9a-f]{64}", file.stem)]
        for file in files:
            file.unlink()
        return len(files)

    def replay(
        self, key: str, path: str, conflicted: bytes, patch: str, tree: PatchedTree
    ) -> dict[str, bytes | None] | None:
        if not (file := self._file(key)).is_file():
            return None
        known = read_stored(file, _Stored, newest=RESOLUTION_FORMAT, hint="run: dayzero rebase --forget").resolution
        if known.others and known.patch != patch:
            return None
        try:
            files = {
                name: _again(change, (now := tree.read(name)) and now.data) for name, change in known.others.items()
            }
            return files | {path: _again((known.conflicted, known.resolved), conflicted)}
        except _DoesNotFit:
            return None
