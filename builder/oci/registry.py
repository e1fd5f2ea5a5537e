"""Reading images from a registry. Whatever is fetched is kept in the cache, by digest."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

from builder.oci.kept_layers import kept
from builder.oci.model import MANIFEST_TYPES, MAX_DOCUMENT_SIZE, Descriptor, Image, load_image
from builder.oci.reference import RegistryReference
from builder.support.context import Context
from builder.support.errors import Unavailable
from builder.support.files import file_chunks, hex_of, read_limited, sha256

if TYPE_CHECKING:
    from builder.oci.transport import Transport

ACCEPT_MANIFESTS = {"Accept": ", ".join(MANIFEST_TYPES)}


class RegistryStore:
    def __init__(self, reference: RegistryReference, context: Context) -> None:
        self.reference = reference
        self._context = context

    @cached_property
    def transport(self) -> "Transport":
        # Imported late: a build from a locked, cached base never opens a connection.
        from builder.oci.transport import Transport

        self._context.require_network(str(self.reference))
        repository = self.reference.repository
        return Transport(self.reference.registry, repository, (f"repository:{repository}:pull",), self._context.cache)

    def fetch_manifest(self, selector: str) -> bytes:
        from builder.support import http

        transport = self.transport
        response = transport.request(
            "GET", transport.url(f"manifests/{selector}"), headers=ACCEPT_MANIFESTS, stream=True
        )
        data = http.read_body(transport.expect(response, f"asked for {selector}", 200), MAX_DOCUMENT_SIZE)
        claimed = selector if selector.startswith("sha256:") else response.headers.get("Docker-Content-Digest", "")
        expected = hex_of(claimed) if claimed.startswith("sha256:") else sha256(data)
        self._context.cache.add_blob(expected, [data], f"the manifest of {self.reference}")
        return data

    def list_tags(self) -> list[str]:
        return self.transport.list_tags()

    def read_document(self, descriptor: Descriptor) -> bytes:
        if found := self._context.find_pinned(hex_of(descriptor.digest)):
            return read_limited(found, MAX_DOCUMENT_SIZE)
        if descriptor.media_type in MANIFEST_TYPES:
            return self.fetch_manifest(descriptor.digest)
        if descriptor.size > MAX_DOCUMENT_SIZE:
            raise Unavailable(f"the config of {self.reference} is over {MAX_DOCUMENT_SIZE} bytes")
        return b"".join(self.read_blob(descriptor))

    def read_blob(self, descriptor: Descriptor) -> Iterator[bytes]:
        if found := self._context.find_pinned(hex_of(descriptor.digest)):
            return file_chunks(found)
        name = f"blob {descriptor.digest[7:19]} of {self.reference.name}"
        return kept(descriptor, name, partial(self._download, descriptor, name), self._context)

    def _download(self, descriptor: Descriptor, name: str, received: int) -> Iterator[bytes]:
        """Stream a blob from that byte on, taking a broken download up where it stopped."""
        from builder.support import http

        transport = self.transport
        failures = 0
        while True:
            headers = {"Range": f"bytes={received}-"} if received else {}
            response = transport.request(
                "GET", transport.url(f"blobs/{descriptor.digest}"), headers=headers, stream=True
            )
            transport.expect(response, f"asked for {descriptor.digest}", 200, 206)
            position = received if response.status_code == 206 else 0
            try:
                for chunk in http.body_chunks(response):
                    fresh = chunk[max(received - position, 0) :]
                    position += len(chunk)
                    if position > descriptor.size:
                        raise Unavailable(f"{name} is longer than its manifest says")
                    if fresh:
                        received = position
                        failures = 0
                        yield fresh
                return
            except http.Interrupted:
                failures += 1
                if failures == http.ATTEMPTS:
                    raise
                http.wait_before_retry(failures)


def read_registry(reference: RegistryReference, context: Context) -> Image:
    store = RegistryStore(reference, context)
    if reference.digest:
        document = store.read_document(Descriptor(MANIFEST_TYPES[0], reference.digest, 0))
    elif context.offline and (known := context.cache.recall("tag", sha256(str(reference).encode()))):
        context.progress.say(f"offline: taking {reference} as last seen, {known}")
        return read_registry(reference.pinned(known), context)
    else:
        document = store.fetch_manifest(reference.selector)
        context.cache.remember("tag", sha256(str(reference).encode()), f"sha256:{sha256(document)}")
    return load_image(store, document, str(reference))
