"""The repositories that this machine has sent an image to, by the image's digest."""

from pathlib import Path

from msgspec import Struct

from builder.oci.model import Image
from builder.oci.reference import RegistryReference, parse_registry_reference
from builder.oci.registry import RegistryStore
from builder.support.cache import Cache
from builder.support.files import content_key, hex_of, readable_json, write_atomic
from builder.support.formats import read_stored

PUSH_RECORD_FORMAT = 1


class _PushRecord(Struct):
    format: int
    repository: str


def _folder(digest: str, cache: Cache) -> Path:
    return cache.root / "pushed" / hex_of(digest)


def push_record_path(digest: str, repository: RegistryReference, cache: Cache) -> Path:
    """One file for each repository, so that concurrent pushes do not undo each other."""
    return _folder(digest, cache) / f"{content_key(repository.name)[:16]}.json"


def record_push(digest: str, repository: RegistryReference, cache: Cache) -> None:
    record = {"format": PUSH_RECORD_FORMAT, "repository": repository.name}
    write_atomic(push_record_path(digest, repository, cache), readable_json(record))


def repositories_of(image: Image, cache: Cache) -> list[RegistryReference]:
    """The one that the image was read from, and those that it was sent to. Each names the image by digest."""
    found = [image.store.reference] if isinstance(image.store, RegistryStore) else []
    for path in sorted(_folder(image.digest, cache).glob("[!.]*.json")):
        record = read_stored(path, _PushRecord, newest=PUSH_RECORD_FORMAT, hint="delete it")
        found.append(parse_registry_reference(record.repository))
    return list(dict.fromkeys(reference.pinned(image.digest) for reference in found))
