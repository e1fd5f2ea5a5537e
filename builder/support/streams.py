"""Byte streams as iterators of chunks."""

import hashlib
import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from builder.support.errors import CheckFailed


def verified(chunks: Iterable[bytes], expected_sha256: str, name: str) -> Iterator[bytes]:
    """Pass chunks on, holding the last one back until the hash is known to be right."""
    digest = hashlib.sha256()
    held = b""
    for chunk in chunks:
        digest.update(chunk)
        if held:
            yield held
        held = chunk
    if digest.hexdigest() != expected_sha256:
        raise CheckFailed(
            f"{name} is not what its hash says",
            details=[f"expected sha256 {expected_sha256}", f"found    sha256 {digest.hexdigest()}"],
            hint="the copy is corrupt or was replaced; fetch it again, or correct the pin",
        )
    if held:
        yield held


def counted(chunks: Iterable[bytes], advance: Callable[[int], None]) -> Iterator[bytes]:
    for chunk in chunks:
        advance(len(chunk))
        yield chunk


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._rest:
            chunk = next(self._chunks, None)
            if chunk is None:
                return 0
            self._rest = memoryview(chunk)
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size


def as_file(chunks: Iterable[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_ChunkReader(chunks), 256 * 1024)
