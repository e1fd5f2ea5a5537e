"""Cached folders that are checked before they are trusted, and made again when they are damaged.

A seal holds a hash of a folder's content, and one of its files' sizes and times. As in git, the content is read only
when those have changed; and once after each restart, since a power cut can empty a file and leave its times alone.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from builder.support.context import Context
from builder.support.files import atomic_folder, canonical_json, sha256_file, write_atomic


def _files(folder: str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        listed = sorted(entries, key=lambda entry: entry.name)
    for entry in listed:
        if not entry.is_dir(follow_symlinks=False):
            yield entry
        elif entry.name != "__pycache__":
            yield from _files(entry.path)


def _hash(folder: Path, describe: Callable[[os.DirEntry[str]], object]) -> str:
    start = len(str(folder))
    described = [(entry.path[start:], describe(entry)) for entry in _files(str(folder))]
    return hashlib.sha256(canonical_json(described)).hexdigest()


def _content(entry: os.DirEntry[str]) -> object:
    if entry.is_symlink():
        return os.readlink(entry)
    return sha256_file(Path(entry)), entry.stat().st_mode & 0o100


def _status(entry: os.DirEntry[str]) -> object:
    status = entry.stat(follow_symlinks=False)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _glance(folder: Path) -> str:
    return f"{_hash(folder, _status)} since {round(time.time() - time.monotonic(), -1)}"


def _seal_path(context: Context, kind: str, key: str) -> Path:
    return context.cache.root / "seals" / f"{kind}-{key}.json"


def find_sealed(context: Context, kind: str, key: str) -> Path | None:
    """The folder, if it is there and holds what it was filled with."""
    folder = context.cache.find_folder(kind, key)
    seal = _seal_path(context, kind, key)
    if folder is None:
        return None
    try:
        content, last_glance = json.loads(seal.read_bytes())
        glance = _glance(folder)
        if glance != last_glance and _hash(folder, _content) != content:
            return None
    except (FileNotFoundError, ValueError, TypeError):
        return None
    with suppress(OSError):  # a cache may be read-only
        if glance == last_glance:
            os.utime(seal)  # `clean` goes by last use
        else:
            write_atomic(seal, canonical_json([content, glance]))
    return folder


def sealed_folder(context: Context, kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """The folder for a key; of several runs that want it at once, one fills it."""
    if found := find_sealed(context, kind, key):
        return found
    with context.cache.lock(f"{kind}-{key}"):
        if found := find_sealed(context, kind, key):
            return found
        folder = context.cache.new_entry(kind, key)
        seal = context.cache.new_entry("seals", _seal_path(context, kind, key).name)
        if folder.exists():
            cause = "is damaged" if seal.exists() else "has no recorded hash to check it by"
            context.progress.say(f"warning: the cached {folder} {cause}; making it again")
        with atomic_folder(folder) as temporary:
            fill(temporary)
            write_atomic(seal, canonical_json([_hash(temporary, _content), _glance(temporary)]))
            if folder.exists():
                shutil.rmtree(folder)
    return folder
