"""Writing a layer whose bytes depend on its entries alone."""

import io
import struct
import tarfile
import zlib
from collections.abc import Iterable
from typing import Literal, NamedTuple

from builder.support.errors import Unavailable
from builder.support.files import sha256

WHITEOUT = ".wh."
OPAQUE_WHITEOUT = ".wh..wh..opq"
# 1980-01-01: the earliest time that zip can hold, and not zero, which build tools read as "missing".
FIXED_TIME = 315532800
_STORED_BLOCK_SIZE = 0xFFFF
MAX_STORED_SIZE = 512 * 1024
_LEVEL = 6
_SAMPLE_SHA256 = "e8333aca8750f7cbbd4b3c4791e901666d968e986522b1f128bd71d241a15a3f"


class LayerEntry(NamedTuple):
    path: str  # absolute
    kind: Literal["file", "folder", "symlink"] = "file"
    data: bytes = b""  # a file's content, or a link's target
    mode: int = 0o644
    uid: int = 0
    gid: int = 0


def whiteout(path: str) -> LayerEntry:
    folder, _, name = path.rpartition("/")
    return LayerEntry(f"{folder}/{WHITEOUT}{name}")


def write_tar(entries: Iterable[LayerEntry]) -> bytes:
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as archive:
        for entry in sorted(entries, key=lambda entry: entry.path.split("/")):
            info = tarfile.TarInfo(entry.path.lstrip("/"))
            info.mode = entry.mode
            info.uid = entry.uid
            info.gid = entry.gid
            info.mtime = FIXED_TIME
            if entry.kind == "folder":
                info.type = tarfile.DIRTYPE
            elif entry.kind == "symlink":
                info.type = tarfile.SYMTYPE
                info.linkname = entry.data.decode(errors="surrogateescape")
            else:
                info.size = len(entry.data)
            archive.addfile(info, io.BytesIO(entry.data))
    return output.getvalue()


def gzip_stored(data: bytes) -> bytes:
    """Valid gzip made of stored blocks. No compressor runs, so no zlib version can change a digest."""
    parts = [b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"]
    for start in range(0, max(len(data), 1), _STORED_BLOCK_SIZE):
        block = data[start : start + _STORED_BLOCK_SIZE]
        is_last = start + _STORED_BLOCK_SIZE >= len(data)
        parts += [struct.pack("<BHH", is_last, len(block), len(block) ^ 0xFFFF), block]
    parts.append(struct.pack("<II", zlib.crc32(data), len(data) & 0xFFFFFFFF))
    return b"".join(parts)


def packed(tar: bytes) -> bytes:
    """A layer's blob. A large one is compressed by one pinned build of libdeflate, which is checked first."""
    if len(tar) <= MAX_STORED_SIZE:
        return gzip_stored(tar)
    import deflate

    sample = b"".join(b"%d %d\n" % (number, number * number % 977) for number in range(20_000))
    if sha256(bytes(deflate.gzip_compress(sample, _LEVEL))) != _SAMPLE_SHA256:
        raise Unavailable(
            "this machine's `deflate` package compresses to other bytes, so the image would get another digest",
            hint="install the version that dayzero pins, from its wheel",
        )
    return bytes(deflate.gzip_compress(tar, _LEVEL))
