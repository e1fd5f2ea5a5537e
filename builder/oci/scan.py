"""Streaming one layer into a cached list of its entries, with the content of the few files we may need."""

import gzip
import hashlib
import json
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Literal, NamedTuple, cast

from builder.errors import BadInput
from builder.oci.layer import WHITEOUT
from builder.oci.model import Descriptor, Image, hex_of
from builder.support.context import Context
from builder.support.files import MB, chunks_of
from builder.support.seals import find_sealed, sealed_folder
from builder.support.streams import as_file, counted

MAX_KEPT_FILE = 32 * MB
_UNREADABLE = (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)


class Entry(NamedTuple):
    path: str  # absolute, as the layer spells it
    kind: Literal["file", "folder", "symlink", "other"]
    mode: int
    uid: int
    gid: int
    link: str = ""
    sha256: str = ""  # with offset and size, only for files whose content was kept
    offset: int = 0
    size: int = 0


class Interest(NamedTuple):
    """Which files a scan is for."""

    key: str  # names the scans in the cache, so it changes when the functions do
    sought: str  # in words
    lists: Callable[[str], bool]
    keeps_content: Callable[[str], bool]  # of those that it lists


class ScannedLayer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def entries(self, *, of_interest: bool) -> Iterator[Entry]:
        """Entries of interest (with every link and whiteout), or all the others."""
        with (self._folder / ("wanted.jsonl" if of_interest else "others.jsonl")).open() as lines:
            for line in lines:
                yield Entry(*json.loads(line))

    def read(self, entry: Entry) -> bytes:
        with (self._folder / "content").open("rb") as content:
            content.seek(entry.offset)
            return content.read(entry.size)


def _cache_key(digest: str, interest: Interest) -> str:
    return f"{hex_of(digest)}-{interest.key}"


def has_scan(layer: Descriptor, context: Context, interest: Interest) -> bool:
    return find_sealed(context, "layers", _cache_key(layer.digest, interest)) is not None


def scanned_layer(image: Image, layer: Descriptor, context: Context, interest: Interest) -> ScannedLayer:
    def fill(folder: Path) -> None:
        with context.progress.task(f"reading base layer {layer.digest[7:19]}", layer.size) as advance:
            chunks = counted(image.read_blob(layer), advance)
            try:
                _record(_members(chunks), folder, interest)
            except _UNREADABLE as error:
                _drain(chunks)  # a wrong digest is the better explanation, when there is one
                raise BadInput(
                    f"layer {layer.digest} is not a readable tar: {error}", hint="copy the image again"
                ) from error
            _drain(chunks)

    return ScannedLayer(sealed_folder(context, "layers", _cache_key(layer.digest, interest), fill))


def scan_in_passing(chunks: Iterable[bytes], context: Context, interest: Interest | None) -> str:
    """Scan a blob that cannot be asked for again cheaply, and whose digest is not known yet. Returns the digest."""
    hasher = hashlib.sha256()

    def hashed() -> Iterator[bytes]:
        for chunk in chunks:
            hasher.update(chunk)
            yield chunk

    passing = hashed()
    with context.cache.scratch() as scratch:
        try:
            if interest:
                _record(_members(passing), scratch, interest)
            scanned = list(scratch.iterdir())
        except _UNREADABLE:  # if it is a layer that a survey needs, `scanned_layer` says what is wrong with it
            scanned = []
        _drain(passing)
        digest = f"sha256:{hasher.hexdigest()}"
        if interest and scanned:
            sealed_folder(
                context, "layers", _cache_key(digest, interest), lambda to: [f.rename(to / f.name) for f in scanned]
            )
    return digest


def _drain(chunks: Iterator[bytes]) -> None:
    for _ in chunks:
        pass


def _from_zstd(packed: IO[bytes]) -> Iterator[bytes]:
    import zstandard

    try:
        yield from chunks_of(zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True))
    except zstandard.ZstdError as error:
        raise tarfile.ReadError(str(error)) from error


def _members(chunks: Iterable[bytes]) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    raw = as_file(chunks)
    magic = raw.peek(4)[:4]
    stream = cast(IO[bytes], raw)
    if not magic:
        return
    if magic.startswith(b"\x1f\x8b"):
        stream = cast(IO[bytes], gzip.GzipFile(fileobj=raw))
    elif magic == b"\x28\xb5\x2f\xfd":
        stream = cast(IO[bytes], as_file(_from_zstd(stream)))
    with tarfile.open(fileobj=stream, mode="r|", bufsize=64 * 1024) as archive:
        while (member := archive.next()) is not None:
            yield archive, member
            archive.members.clear()  # type: ignore[attr-defined]  # or memory grows with the layer


def _absolute(name: str) -> str:
    return posixpath.normpath("/" + name.lstrip("/"))


def _record(members: Iterable[tuple[tarfile.TarFile, tarfile.TarInfo]], folder: Path, interest: Interest) -> None:
    kept: dict[str, Entry] = {}
    with (
        (folder / "content").open("wb") as content,
        (folder / "wanted.jsonl").open("w") as wanted,
        (folder / "others.jsonl").open("w") as others,
    ):
        for archive, member in members:
            path = _absolute(member.name)
            interesting = interest.lists(path)
            entry = Entry(path, "other", member.mode & 0o7777, member.uid, member.gid)
            if member.isdir():
                entry = entry._replace(kind="folder")
            elif member.issym():
                entry = entry._replace(kind="symlink", link=member.linkname)
            elif member.islnk():
                entry = kept.get(_absolute(member.linkname), entry._replace(kind="file"))._replace(path=path)
            elif member.isfile():
                entry = entry._replace(kind="file")
                if interesting and member.size <= MAX_KEPT_FILE and interest.keeps_content(path):
                    digest, offset = hashlib.sha256(), content.tell()
                    for chunk in chunks_of(cast(IO[bytes], archive.extractfile(member))):
                        digest.update(chunk)
                        content.write(chunk)
                    entry = kept[path] = entry._replace(sha256=digest.hexdigest(), offset=offset, size=member.size)
            shapes_tree = member.issym() or posixpath.basename(path).startswith(WHITEOUT)
            (wanted if interesting or shapes_tree else others).write(json.dumps(entry) + "\n")
