"""The members of a layer, as it streams by. `tarfile` takes ten times as long over a header, and a base has a million."""

import tarfile
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import NamedTuple

from builder.support.files import CHUNK_SIZE, MB, chunks_of
from builder.support.streams import as_file

UNREADABLE = (tarfile.TarError, zlib.error)
FILE = b"0"
HARD_LINK = b"1"
SYMLINK = b"2"
FOLDER = b"5"
_BLOCK = 512
_END = bytes(_BLOCK)
_MAX_EXTENSION = 16 * MB
_WITHOUT_CONTENT = (HARD_LINK, SYMLINK, FOLDER, b"3", b"4", b"6")
_LONG_VALUES = {b"L": b"path", b"K": b"linkpath"}


class Member(NamedTuple):
    name: str
    type: bytes
    mode: int
    uid: int
    gid: int
    link: str
    size: int


def _from_gzip(chunks: Iterable[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(31)
    for data in chunks:
        while data:
            if inflater.eof:  # another gzip member follows, or padding
                if not (data := data.lstrip(b"\0")):
                    break
                inflater = zlib.decompressobj(31)
            yield inflater.decompress(data, 4 * CHUNK_SIZE)
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    yield inflater.flush()
    if not inflater.eof:
        raise tarfile.ReadError("its gzip stream is cut short")


def _from_zstd(chunks: Iterable[bytes]) -> Iterator[bytes]:
    import zstandard

    try:
        yield from chunks_of(zstandard.ZstdDecompressor().stream_reader(as_file(chunks), read_across_frames=True))
    except zstandard.ZstdError as error:
        raise tarfile.ReadError(str(error)) from error


def _unpacked(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Each piece is fetched and unpacked on another core, while the one before it is read."""
    start = b""
    while len(start) < 4 and (more := next(chunks, None)) is not None:
        start += more
    pieces: Iterator[bytes] = chain([start], chunks)
    if start.startswith(b"\x1f\x8b"):
        pieces = _from_gzip(pieces)
    elif start.startswith(b"\x28\xb5\x2f\xfd"):
        pieces = _from_zstd(pieces)
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, pieces, None)
        is_empty = True
        while (piece := coming.result()) is not None:
            coming = pool.submit(next, pieces, None)
            is_empty = is_empty and not piece
            yield piece
    if start and is_empty:
        raise tarfile.ReadError("it unpacks to nothing")


def _number(field: bytes) -> int:
    if field[0] & 0x80:  # too large for octal
        return int.from_bytes(field[1:], "big")
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _pax_values(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = 0
    while start < len(data) and data[start]:
        space = data.index(b" ", start)
        end = start + int(data[start:space])
        if end <= space:
            raise ValueError("an extended header has no length")
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        yield key, value
        start = end


class TarStream:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._pieces = _unpacked(chunks)
        self._piece = b""
        self._at = 0  # `_at` may lie beyond the piece, past content that nobody asked for
        self._unread = 0

    def close(self) -> None:
        self._pieces.close()  # type: ignore[attr-defined]

    def _take(self, size: int) -> bytes:
        """The next bytes, or fewer at the end."""
        end = self._at + size
        if end <= len(self._piece):
            self._at = end
            return self._piece[end - size : end]
        parts = [self._piece[self._at : end]]
        while end > len(self._piece):
            if (piece := next(self._pieces, None)) is None:
                if self._at > len(self._piece):
                    raise tarfile.ReadError("it is cut short")
                self._at = len(self._piece)
                return b"".join(parts)
            self._at = max(self._at - len(self._piece), 0)
            end = end - len(self._piece)
            self._piece = piece
            parts.append(piece[self._at : end])
        self._at = end
        return b"".join(parts)

    def content(self, member: Member) -> bytes:
        """Of the member that was given last."""
        self._unread -= member.size
        if len(data := self._take(member.size)) < member.size:
            raise tarfile.ReadError("it is cut short")
        return data

    def __iter__(self) -> Iterator[Member]:
        try:
            yield from self._members()
        except (ValueError, IndexError) as error:
            raise tarfile.ReadError(f"a header is damaged: {error}") from error

    def _members(self) -> Iterator[Member]:
        extended: dict[bytes, bytes] = {}
        is_first = True
        while (header := self._take(_BLOCK)) and header != _END:
            if is_first or len(header) < _BLOCK:  # the layer's digest guards the rest
                tarfile.TarInfo.frombuf(header, "utf-8", "surrogateescape")
                is_first = False
            kind = header[156:157]
            size = _number(header[124:136])
            if kind in (b"x", b"g", b"L", b"K"):
                if not 0 <= size <= _MAX_EXTENSION:
                    raise ValueError("an extended header is too large")
                data = self._take(size + -size % _BLOCK)[:size]
                if kind == b"x":
                    extended.update(_pax_values(data))
                elif kind != b"g":
                    extended[_LONG_VALUES[kind]] = data.partition(b"\0")[0]
                continue
            member = self._member(header, kind, size, extended)
            extended = {}
            more_sparse_headers = kind == b"S" and header[482]
            while more_sparse_headers:
                more_sparse_headers = self._take(_BLOCK)[504]
            self._unread = member.size + -member.size % _BLOCK
            yield member
            self._at += self._unread

    @staticmethod
    def _member(header: bytes, kind: bytes, size: int, extended: dict[bytes, bytes]) -> Member:
        name = header[:100].partition(b"\0")[0]
        link = header[157:257].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        uid = _number(header[108:116])
        gid = _number(header[116:124])
        if extended:
            name = extended.get(b"path", name)
            link = extended.get(b"linkpath", link)
            uid = int(extended.get(b"uid", uid))
            gid = int(extended.get(b"gid", gid))
            size = int(extended.get(b"size", size))
            if b"GNU.sparse.name" in extended:
                name = extended[b"GNU.sparse.name"]
                kind = b"S"
        if kind in (b"\0", b"7"):
            kind = FOLDER if name.endswith(b"/") else FILE
        if size < 0:
            raise ValueError("a size is negative")
        return Member(
            name.decode(errors="surrogateescape"),
            kind,
            _number(header[100:108]) & 0o7777,
            uid,
            gid,
            link.decode(errors="surrogateescape"),
            0 if kind in _WITHOUT_CONTENT else size,
        )
