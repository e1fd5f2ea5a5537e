"""`docker save` archives, read in place and written as a stream."""

import hashlib
import json
import posixpath
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from builder.oci.layout import (
    CONTAINERD_NAME_ANNOTATION,
    LAYOUT_MARKER,
    NAME_ANNOTATION,
    blob_name,
    choose_entries,
    index_entries,
    index_for,
)
from builder.oci.model import MAX_DOCUMENT_SIZE, OCI, Descriptor, Image, load_image, manifest_for
from builder.support.errors import BadInput, NotFound
from builder.support.files import canonical_json, chunks_of, hex_of
from builder.support.streams import verified

_PLAIN_LAYER = "application/vnd.oci.image.layer.v1.tar"
_COMPRESSED_LAYERS = {b"\x1f\x8b": OCI.layer, b"\x28\xb5": f"{_PLAIN_LAYER}+zstd"}
_SAVE_AGAIN = "make it again with: docker save IMAGE -o FILE"


def layer_type(start: bytes) -> str:
    """The media type of a layer that begins with these bytes."""
    return _COMPRESSED_LAYERS.get(start[:2], _PLAIN_LAYER)


def link_target(member: tarfile.TarInfo) -> str:
    """A repeated layer is stored as a link to the first."""
    folder = posixpath.dirname(member.name) if member.issym() else ""
    return posixpath.normpath(posixpath.join(folder, member.linkname))


class ArchiveStore:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._member_of_digest: dict[str, str] = {}
        try:
            with tarfile.open(path) as archive:
                self._members = {posixpath.normpath(member.name): member for member in archive}
        except FileNotFoundError as error:
            raise NotFound(f"there is no archive at {path}", hint=_SAVE_AGAIN) from error
        except (tarfile.TarError, OSError, EOFError) as error:
            raise BadInput(f"{path} is not a readable tar archive", hint=_SAVE_AGAIN) from error

    def has(self, name: str) -> bool:
        return name in self._members

    def holds(self, descriptor: Descriptor) -> bool:
        return descriptor.digest in self._member_of_digest or self.has(blob_name(descriptor.digest))

    def _member(self, name: str) -> tarfile.TarInfo:
        member = self._members.get(posixpath.normpath(name))
        if member is not None and (member.issym() or member.islnk()):
            member = self._members.get(link_target(member))
        if member is None or not member.isfile():
            raise BadInput(f"{self.path} lacks {name}", hint=_SAVE_AGAIN)
        return member

    def chunks(self, name: str) -> Iterator[bytes]:
        with tarfile.open(self.path) as archive:
            stream = archive.extractfile(self._member(name))
            assert stream is not None
            yield from chunks_of(stream)

    def read(self, name: str) -> bytes:
        if self._member(name).size > MAX_DOCUMENT_SIZE:
            raise BadInput(f"{name} in {self.path} is over {MAX_DOCUMENT_SIZE} bytes", hint=_SAVE_AGAIN)
        return b"".join(self.chunks(name))

    def read_document(self, descriptor: Descriptor) -> bytes:
        name = self._member_of_digest.get(descriptor.digest, blob_name(descriptor.digest))
        return b"".join(verified([self.read(name)], hex_of(descriptor.digest), f"{name} in {self.path}"))

    def read_blob(self, descriptor: Descriptor) -> Iterator[bytes]:
        name = self._member_of_digest.get(descriptor.digest, blob_name(descriptor.digest))
        return verified(self.chunks(name), hex_of(descriptor.digest), f"{name} in {self.path}")

    def describe(self, name: str, plain_digest: str | None = None) -> Descriptor:
        """A descriptor for a member of an archive that has no OCI index."""
        media_type = layer_type(next(self.chunks(name), b""))
        digest = plain_digest if media_type == _PLAIN_LAYER else None
        if digest is None:
            hasher = hashlib.sha256()
            for chunk in self.chunks(name):
                hasher.update(chunk)
            digest = f"sha256:{hasher.hexdigest()}"
        self._member_of_digest[digest] = name
        return Descriptor(media_type, digest, self._member(name).size)


def read_archive(path: Path, tag: str | None) -> Image:
    store = ArchiveStore(path)
    where = f"docker-archive:{path}"
    if store.has("index.json"):
        entries = choose_entries(index_entries(store.read("index.json"), path), tag, where)
        return load_image(store, canonical_json({"manifests": entries}), where)
    return read_saved(store, tag, where)


def read_saved(store: ArchiveStore, tag: str | None, where: str) -> Image:
    """By Docker's own manifest.json, which every engine writes."""
    try:
        saved = _choose_saved_image(json.loads(store.read("manifest.json")), tag, where)
        config = store.read(saved["Config"])
        store.describe(saved["Config"])
        pairs = zip(saved["Layers"], json.loads(config)["rootfs"]["diff_ids"], strict=True)
        layers = [store.describe(name, diff_id).to_json() for name, diff_id in pairs]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(f"{store.path} has a malformed manifest.json or config", hint=_SAVE_AGAIN) from error
    return load_image(store, manifest_for(OCI, config, layers), where)


def _choose_saved_image(images: list[dict[str, Any]], tag: str | None, where: str) -> dict[str, Any]:
    names = [name for image in images for name in image.get("RepoTags") or []]
    chosen = [image for image in images if not tag or tag in (image.get("RepoTags") or [])]
    if len(chosen) != 1:
        raise BadInput(f"{where} does not hold exactly one such image", details=names, hint=f"name one: {where}:NAME")
    return chosen[0]


def _tar_member(name: str, size: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    info = tarfile.TarInfo(name)
    info.size = size
    yield info.tobuf(tarfile.GNU_FORMAT)
    yield from chunks
    yield bytes(-size % tarfile.BLOCKSIZE)


def stream_archive(image: Image, name: str, *, skip_layers: int = 0) -> Iterator[bytes]:
    """The image in both of the forms that engines load. Skipped layers are ones that the engine has."""
    placeholders = [f"in-engine/{index}.tar" for index in range(skip_layers)]
    sent = image.layers[skip_layers:]
    annotations = {CONTAINERD_NAME_ANNOTATION: name, NAME_ANNOTATION: name}
    saved = {
        "Config": blob_name(image.config_descriptor.digest),
        "RepoTags": [name],
        "Layers": [*placeholders, *(blob_name(layer.digest) for layer in sent)],
    }
    documents = {
        "oci-layout": LAYOUT_MARKER,
        "index.json": index_for([{**image.descriptor.to_json(), "annotations": annotations}]),
        "manifest.json": canonical_json([saved]),
        blob_name(image.digest): image.manifest_bytes,
        blob_name(image.config_descriptor.digest): image.config_bytes,
        # Engines check that each listed file exists, and open only those of layers that they lack.
        **dict.fromkeys(placeholders, b""),
    }
    for member, data in documents.items():
        yield from filter(None, _tar_member(member, len(data), [data]))
    for layer in dict.fromkeys(sent):
        yield from filter(None, _tar_member(blob_name(layer.digest), layer.size, image.read_blob(layer)))
    yield bytes(2 * tarfile.BLOCKSIZE)
