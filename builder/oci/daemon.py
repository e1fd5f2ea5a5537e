"""Images that live in Docker or Podman.

An engine hands an image out only whole, as an export of tens of gigabytes. So the export is read once, as a stream:
its layers are scanned as they pass, and only its documents are kept. It is written to disk only if a large layer
has to go somewhere else.
"""

import json
import posixpath
import shutil
import tarfile
import threading
import weakref
from collections.abc import Iterator
from itertools import chain
from typing import IO, cast

from builder.oci.archive import ArchiveStore, layer_type, link_target, read_saved
from builder.oci.engine.connection import Connection
from builder.oci.model import MAX_DOCUMENT_SIZE, OCI, Descriptor, Image, load_image, manifest_for
from builder.oci.reference import EngineReference
from builder.oci.scan import ScanFilter, scan_in_passing
from builder.support.context import Context
from builder.support.errors import NotFound, Unavailable
from builder.support.files import CHUNK_SIZE, chunks_of, content_key, file_chunks, hex_of, sha256, write_atomic
from builder.support.streams import as_file, counted


class DaemonStore:
    def __init__(self, reference: EngineReference, context: Context, interest: ScanFilter | None = None) -> None:
        self._interest = interest
        self._reference = reference
        self._context = context
        self._engine = Connection()
        found = self._engine.inspect(reference.name)
        if found is None:
            raise NotFound(
                f"the engine at {self._engine.host} has no image {reference.name}",
                hint=f"see `docker images`, or: docker pull {reference.name}",
            )
        self._id = str(found["Id"])
        self._size = found.get("Size")
        self._on_disk: Image | None = None
        self._exporting = threading.Lock()

    def manifest(self) -> bytes:
        """One of our making, since Docker's classic store keeps none."""
        cache = self._context.cache
        key = content_key(self._id, self._interest and self._interest.key)
        if known := cache.recall("engine-image", key):
            return str(known).encode()
        self._context.progress.say(f"reading {self._reference.name} from the engine, once for this image")
        try:
            members = self._take_in()
            (saved,) = json.loads(self.read_document(members["manifest.json"]))
            layers = [members[posixpath.normpath(name)].to_json() for name in saved["Layers"]]
            manifest = manifest_for(OCI, self.read_document(members[saved["Config"]]), layers)
        except (tarfile.TarError, ValueError, KeyError, TypeError) as error:
            raise Unavailable(
                f"the engine's export of {self._reference.name} is not whole: {error!r}",
                hint=f"check the engine's free space, and: docker save {self._reference.name} | tar t",
            ) from error
        cache.remember("engine-image", key, manifest.decode())
        return manifest

    def _take_in(self) -> dict[str, Descriptor]:
        """Each member of the export by its name."""
        members: dict[str, Descriptor] = {}
        links: dict[str, str] = {}
        with self._context.progress.task(f"reading {self._reference}", self._size) as advance:
            stream = as_file(counted(self._engine.export(self._id), advance))
            with tarfile.open(fileobj=stream, mode="r|", bufsize=CHUNK_SIZE) as archive:
                for member in archive:
                    name = posixpath.normpath(member.name)
                    if member.isfile():
                        members[name] = self._describe(cast(IO[bytes], archive.extractfile(member)), member.size)
                    elif member.issym() or member.islnk():
                        links[name] = link_target(member)
        return members | {name: members[target] for name, target in links.items()}

    def _describe(self, content: IO[bytes], size: int) -> Descriptor:
        start = content.read(MAX_DOCUMENT_SIZE)
        if len(start) == size:
            self._context.cache.add_blob(sha256(start), [start], str(self._reference))
            return Descriptor.of(layer_type(start), start)
        return Descriptor(
            layer_type(start), scan_in_passing(chain([start], chunks_of(content)), self._context, self._interest), size
        )

    def _exported(self) -> Image:
        with self._exporting:
            if self._on_disk is None:
                folder = self._context.cache.new_scratch()
                weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
                archive = folder / "image.tar"
                with self._context.progress.task(f"exporting {self._reference}", self._size) as advance:
                    write_atomic(archive, counted(self._engine.export(self._id), advance))
                self._on_disk = read_saved(ArchiveStore(archive), None, str(self._reference))
            return self._on_disk

    def holds(self, descriptor: Descriptor) -> bool:
        """Without another export."""
        return self._context.cache.blob_path(hex_of(descriptor.digest)).is_file()

    def read_document(self, descriptor: Descriptor) -> bytes:
        return b"".join(self.read_blob(descriptor))

    def read_blob(self, descriptor: Descriptor) -> Iterator[bytes]:
        if kept := self._context.cache.find_blob(hex_of(descriptor.digest)):
            return file_chunks(kept)
        image = self._exported()
        if descriptor.digest not in {blob.digest for blob in (image.config_descriptor, *image.layers)}:
            raise NotFound(
                f"{self._reference} no longer holds {descriptor.digest}: the name has moved to another image",
                hint="run: dayzero build",
            )
        return image.read_blob(descriptor)


def read_daemon(reference: EngineReference, context: Context, interest: ScanFilter | None = None) -> Image:
    store = DaemonStore(reference, context, interest)
    return load_image(store, store.manifest(), str(reference))
