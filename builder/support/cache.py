"""A content-addressed cache. Entries appear by rename, so readers never see half of one."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from builder.support.errors import BadInput, DayzeroError
from builder.support.files import atomic_folder, canonical_json, content_key, naming, sha256_file, write_atomic
from builder.support.streams import verified


def default_cache_root() -> Path:
    if configured := os.environ.get("DAYZERO_CACHE"):
        return Path(configured).expanduser().absolute()
    return platform_cache_root()


def platform_cache_root() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("dayzero")


class Cache(NamedTuple):
    root: Path

    def mark_of(self, kind: str, name: str) -> Path:
        """An empty file that says that we made this entry. DAYZERO_CACHE may name a folder that holds other things."""
        return self.root / "made-by-dayzero" / kind / name

    def new_entry(self, kind: str, name: str) -> Path:
        """The path of an entry that is about to be written, and that `clean` may remove."""
        path = self.root / kind / name
        if not os.path.lexists(path):
            (self._made(f"made-by-dayzero/{kind}") / name).touch()
        return path

    def blob_path(self, sha256: str) -> Path:
        return self.root / "blobs" / "sha256" / sha256

    def find_blob(self, sha256: str) -> Path | None:
        """The blob, if it is there and undamaged."""
        path = self.blob_path(sha256)
        return path if path.is_file() and sha256_file(path) == sha256 else None

    def add_blob(self, sha256: str, chunks: Iterable[bytes], name: str) -> Path:
        path = self.new_entry("blobs/sha256", sha256)
        write_atomic(path, verified(chunks, sha256, name))
        return path

    def find_folder(self, kind: str, key: str) -> Path | None:
        path = self.root / kind / key
        if not path.is_dir():
            return None
        if os.access(path, os.W_OK):
            os.utime(path)  # `clean` goes by last use
        return path

    def folder(self, kind: str, key: str, fill: Callable[[Path], object]) -> Path:
        """The folder for a key; of several runs that want it at once, one fills it."""
        if found := self.find_folder(kind, key):
            return found
        with self.lock(f"{kind}-{key}"):
            path = self.new_entry(kind, key)
            if not path.is_dir():
                with atomic_folder(path) as temporary:
                    fill(temporary)
        return path

    def recall(self, kind: str, key: str) -> Any:
        """What was remembered, or None if nothing was or it is damaged."""
        try:
            memo = json.loads((self.root / "memos" / f"{kind}-{key}.json").read_bytes())
            return memo["value"] if memo["sha256"] == content_key(memo["value"]) else None
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def remember(self, kind: str, key: str, value: object) -> None:
        stored = json.loads(canonical_json(value))  # as `recall` will see it
        memo = {"value": stored, "sha256": content_key(stored)}
        write_atomic(self.new_entry("memos", f"{kind}-{key}.json"), canonical_json(memo))

    @contextmanager
    def lock(self, name: str, if_held: DayzeroError | None = None) -> Iterator[None]:
        """Wait for the lock, or raise `if_held`."""
        from filelock import FileLock, Timeout

        try:
            held = FileLock(self._made("locks") / f"{name}.lock").acquire(blocking=if_held is None)
        except Timeout as error:
            raise if_held or error from None
        with held:
            yield

    def new_scratch(self) -> Path:
        path = self._made("scratch") / f"dayzero-{os.urandom(16).hex()}"
        path.mkdir(mode=0o700)
        return path

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder on the cache's file system, which other users cannot read."""
        path = self.new_scratch()
        try:
            with naming(path):
                yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def _made(self, name: str) -> Path:
        try:
            (self.root / name).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(
                f"cannot write to the cache {self.root}: {error.strerror}",
                hint="set DAYZERO_CACHE to a folder that you can write to",
            ) from error
        return self.root / name
