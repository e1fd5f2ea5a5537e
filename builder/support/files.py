"""Bounded reads, atomic writes and content hashes."""

import errno
import hashlib
import io
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

import webencodings

from builder.support.errors import BadInput

MB = 1024 * 1024
CHUNK_SIZE = MB
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def chunks_of(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(CHUNK_SIZE), b"")


def file_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        yield from chunks_of(stream)


def sha256_file(path: Path) -> str:
    digest = hashlib.sha256()
    for chunk in file_chunks(path):
        digest.update(chunk)
    return digest.hexdigest()


def canonical_json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def readable_json(value: object) -> bytes:
    return (json.dumps(value, sort_keys=True, indent=2) + "\n").encode()


def content_key(*parts: object) -> str:
    return sha256(canonical_json(parts))


def read_limited(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as stream:
            data = stream.read(limit + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}", hint="check the path") from error
    if len(data) > limit:
        raise BadInput(f"{path} is over the limit of {limit // MB} MB", hint="check that it is the right file")
    return data


def decode_text(data: bytes) -> str:
    """UTF-8, or what a byte order mark says."""
    return str(webencodings.decode(data, webencodings.UTF8, "replace")[0])


def decode_verbatim(data: bytes, name: object = "a file") -> str:
    """For text that is run, baked or written back: no guess is made, and `encode_verbatim` gives a stray byte back."""
    try:
        return str(webencodings.decode(data, webencodings.UTF8, "surrogateescape")[0])
    except UnicodeDecodeError as error:
        raise BadInput(f"{name} is in UTF-16, and damaged: {error}", hint="save it again, as UTF-8") from error


def encode_verbatim(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def require_utf8(text: str, where: object) -> None:
    """Refuse text of `decode_verbatim` that has stray bytes: nothing tells which encoding they are in."""
    if re.search("[\udc80-\udcff]", text):
        raise BadInput(f"{where} is not in UTF-8, and its encoding cannot be told", hint="save the file as UTF-8")


def read_utf8(path: Path, limit: int) -> str:
    """With plain line ends."""
    text = decode_verbatim(read_limited(path, limit), path)
    require_utf8(text, path)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json_object(data: bytes, name: object, hint: str) -> dict[str, Any]:
    try:
        value = json.loads(decode_text(data))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{name} is not valid JSON: {error}", hint=hint) from error
    if not isinstance(value, dict):
        raise BadInput(f"{name} does not hold a JSON object", hint=hint)
    return value


def read_versioned_json(path: Path, *, newest: int, hint: str, limit: int = 64 * MB) -> dict[str, Any]:
    """Read one of our stored formats, refusing a version from a later release."""
    document = parse_json_object(read_limited(path, limit), path, hint)
    version = document.get("format")
    if type(version) is not int or version < 1:
        found = f"; it has {version!r:.40}, where a whole number such as 1 belongs" if "format" in document else ""
        raise BadInput(f'{path} has no "format" version{found}', hint=hint)
    if version > newest:
        raise BadInput(f"{path} has format {version}; this dayzero reads up to {newest}", hint="upgrade dayzero")
    return document


def _sibling(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.parent / f".tmp-{os.urandom(16).hex()}"


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A write that finds no room names no file, or a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM and (error.filename is None or ".tmp-" in str(error.filename)):
            error.filename = str(path)
        raise


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    temporary = _sibling(path)
    try:
        with naming(path), temporary.open("wb") as stream:
            yield stream
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomic(path: Path, data: bytes | Iterable[bytes]) -> None:
    with atomic_file(path) as stream:
        for chunk in [data] if isinstance(data, bytes) else data:
            stream.write(chunk)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Fill a folder that appears at `path` only once it is whole."""
    temporary = _sibling(path)
    temporary.mkdir()
    try:
        with naming(path):
            yield temporary
        os.rename(temporary, path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def stays_inside(relative: str) -> bool:
    """Whether a slash-separated path names something in a tree, outside git's own folder."""
    parts = relative.split("/")
    return "\0" not in relative and all(part not in ("", ".", "..") and part.lower() != ".git" for part in parts)


def human_size(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"


def text_lines(path: Path) -> Iterator[str]:
    """The lines of a log of any size, in UTF-8 or UTF-16. A line over a megabyte comes in pieces."""
    try:
        with path.open("rb") as raw:
            rest = ""
            for piece in webencodings.iter_decode(chunks_of(raw), webencodings.UTF8, "replace")[0]:
                text = rest + piece
                lines = io.StringIO(text.removesuffix("\r"), newline=None).readlines()
                rest = lines.pop() if lines and not lines[-1].endswith("\n") and len(lines[-1]) < MB else ""
                if text.endswith("\r"):
                    rest += "\r"  # its line feed may be in the next piece
                yield from lines
            yield from io.StringIO(rest, newline=None)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}", hint="check the path") from error


@cache
def code_hash(*packages: str) -> str:
    """A hash of our own subpackages, for cache keys of what they compute."""
    hashes = []
    for name in packages:
        files = sorted(file for file in (Path(__file__).parent.parent / name).iterdir() if file.suffix in (".py", ".h"))
        assert files, f"there is no package {name}"
        hashes += [sha256(file.read_bytes()) for file in files]
    return content_key(hashes)


def hex_of(digest: str) -> str:
    return digest.removeprefix("sha256:")
