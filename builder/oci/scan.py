"""Streaming one layer into a cached list of its entries, with the content of the few files we may need."""

import hashlib
import json
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from builder.oci.layer import WHITEOUT
from builder.oci.model import Descriptor, Image
from builder.oci.tar_stream import FILE, FOLDER, HARD_LINK, SYMLINK, UNREADABLE, TarStream
from builder.support.context import Context
from builder.support.errors import BadInput
from builder.support.files import MB, hex_of
from builder.support.seals import find_sealed, sealed_folder
from builder.support.streams import counted

MAX_KEPT_FILE = 32 * MB
Kind = Literal["file", "folder", "symlink", "other"]
_KINDS: dict[bytes, Kind] = {FILE: "file", HARD_LINK: "file", b"S": "file", FOLDER: "folder", SYMLINK: "symlink"}
_NOT_KEPT = -1


class Entry(NamedTuple):
    path: str  # absolute, as the layer spells it
    kind: Kind
    mode: int
    uid: int
    gid: int
    link: str = ""
    sha256: str = ""  # only of files whose content was kept, or that were hashed
    offset: int = 0
    size: int = 0

    @property
    def has_content(self) -> bool:
        return bool(self.sha256) and self.offset != _NOT_KEPT


class ScanFilter(NamedTuple):
    """Which files a scan is for."""

    key: str  # names the scans in the cache, so it changes when the functions do
    sought: str  # in words
    lists: Callable[[str], bool]
    keeps_content: Callable[[str], bool]  # of those that it lists
    hashes: Callable[[str], bool] = lambda path: False  # of the others


@lru_cache(maxsize=256)
def _wanted_in(file: Path, changed_at: int) -> list[Entry]:
    return [Entry(*fields) for fields in json.loads(file.read_bytes())]


class ScannedLayer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def entries(self, *, of_interest: bool) -> Iterator[Entry]:
        """Entries of interest (with every link and whiteout), or all the others."""
        if not of_interest:
            return self.others((), ("/",))
        file = self._folder / "wanted.json"
        return iter(_wanted_in(file, file.stat().st_mtime_ns))

    def others(self, paths: Collection[str], prefixes: tuple[str, ...]) -> Iterator[Entry]:
        """Those of the other entries that have one of these paths or beginnings."""
        fields = iter((self._folder / "others").read_bytes().decode(errors="surrogateescape").split("\0"))
        for path, rest in zip(fields, fields, strict=False):
            if path in paths or path.startswith(prefixes):
                kind, mode, uid, gid, sha256 = rest.split(" ")
                yield Entry(path, kind, int(mode), int(uid), int(gid), "", sha256, _NOT_KEPT)  # type: ignore[arg-type]

    def read(self, entry: Entry) -> bytes:
        with (self._folder / "content").open("rb") as content:
            content.seek(entry.offset)
            return content.read(entry.size)


def _cache_key(digest: str, interest: ScanFilter) -> str:
    return f"{hex_of(digest)}-{interest.key}"


def has_scan(layer: Descriptor, context: Context, interest: ScanFilter) -> bool:
    return find_sealed(context, "layers", _cache_key(layer.digest, interest)) is not None


def scanned_layer(image: Image, layer: Descriptor, context: Context, interest: ScanFilter) -> ScannedLayer:
    def scan(folder: Path, link_targets: Collection[str]) -> set[str]:
        with context.progress.task(f"reading base layer {layer.digest[7:19]}", layer.size) as advance:
            chunks = counted(image.read_blob(layer), advance)
            try:
                missed = _record(chunks, folder, interest, link_targets)
            except UNREADABLE as error:
                _drain(chunks)  # a wrong digest is the better explanation, when there is one
                raise BadInput(
                    f"layer {layer.digest} is not a readable tar: {error}", hint="copy the image again"
                ) from error
            _drain(chunks)
        return missed

    def fill(folder: Path) -> None:
        if missed := scan(folder, ()):
            scan(folder, missed)

    return ScannedLayer(sealed_folder(context, "layers", _cache_key(layer.digest, interest), fill))


def scan_in_passing(chunks: Iterable[bytes], context: Context, interest: ScanFilter | None) -> str:
    """Scan a blob that cannot be asked for again cheaply, and whose digest is not known yet. Returns the digest."""
    hasher = hashlib.sha256()

    def hashed() -> Iterator[bytes]:
        for chunk in chunks:
            hasher.update(chunk)
            yield chunk

    passing = hashed()
    with context.cache.scratch() as scratch:
        try:
            is_whole = interest and not _record(passing, scratch, interest, ())
            scanned = list(scratch.iterdir()) if is_whole else []
        except UNREADABLE:  # if it is a layer that a survey needs, `scanned_layer` says what is wrong with it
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


def _absolute(name: str) -> str:
    path = "/" + name.strip("/")
    return posixpath.normpath(path) if "/." in path or "//" in path else path


def _record(chunks: Iterator[bytes], folder: Path, interest: ScanFilter, link_targets: Collection[str]) -> set[str]:
    """Returns the files that had gone by unread when a hard link showed that their content is wanted."""
    known: dict[str, Entry] = {}
    wanted: list[Entry] = []
    missed: set[str] = set()
    with (
        closing(TarStream(chunks)) as archive,
        (folder / "content").open("wb") as content,
        (folder / "others").open("w", encoding="utf-8", errors="surrogateescape", newline="") as others,
    ):
        for member in archive:
            path = _absolute(member.name)
            kind = _KINDS.get(member.type, "other")
            is_listed = interest.lists(path)
            is_kept = (is_listed and interest.keeps_content(path)) or path in link_targets
            entry = Entry(path, kind, member.mode, member.uid, member.gid, member.link if kind == "symlink" else "")
            if member.type == HARD_LINK:
                entry = known.get(target := _absolute(member.link), entry)._replace(path=path)
                if is_kept and not entry.has_content:
                    missed.add(target)
            elif member.type == FILE and member.size <= MAX_KEPT_FILE and (is_kept or interest.hashes(path)):
                data = archive.content(member)
                offset = content.tell() if is_kept else _NOT_KEPT
                content.write(data if is_kept else b"")
                digest = hashlib.sha256(data).hexdigest()
                entry = known[path] = entry._replace(sha256=digest, offset=offset, size=member.size)
            if is_listed or kind == "symlink" or f"/{WHITEOUT}" in path:
                wanted.append(entry)
            else:
                others.write(f"{path}\0{kind} {entry.mode} {entry.uid} {entry.gid} {entry.sha256}\0")
    (folder / "wanted.json").write_text(json.dumps(wanted))
    return missed
