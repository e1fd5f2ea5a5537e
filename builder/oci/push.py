"""Sending an image to a registry: only what it lacks, and the tag last."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple
from urllib.parse import urljoin

import requests

from builder.oci.layout import LayoutStore
from builder.oci.model import Descriptor, Image, digest_of
from builder.oci.reference import RegistryReference
from builder.oci.registry import ACCEPT_MANIFESTS, RegistryStore
from builder.oci.transport import Transport
from builder.support import http
from builder.support.context import Context
from builder.support.errors import CheckFailed, Unavailable
from builder.support.files import MB
from builder.support.parallel import in_parallel
from builder.support.streams import counted

PARALLEL_TRANSFERS = 4
PARALLEL_REQUESTS = 8  # of those that carry little or nothing
_SMALL_BLOB = 4 * MB
_MANIFEST_ATTEMPTS = 6
_MANIFEST_PAUSE_SECONDS = 0.1
_UPLOAD_FAULTS = http.RETRIED_STATUSES | {400, 401, 404, 416}

Action = Literal["present", "mount", "upload"]


class Transfer(NamedTuple):
    descriptor: Descriptor
    action: Action


class _SizedBody:
    """A streamed body with a Content-Length, which some registries insist on."""

    def __init__(self, chunks: Iterable[bytes], size: int) -> None:
        self._chunks = chunks
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._chunks)


def _skip(chunks: Iterable[bytes], count: int) -> Iterator[bytes]:
    for chunk in chunks:
        if count < len(chunk):
            yield chunk[count:]
        count = max(count - len(chunk), 0)


def mount_source(image: Image, target: RegistryReference) -> str | None:
    """The repository on the target's registry that holds the image's base layers, if there is one."""
    store = image.store
    if isinstance(store, LayoutStore) and not all(map(store.holds, image.layers)):
        store = store.base_store()
    if isinstance(store, RegistryStore) and store.reference.registry == target.registry:
        return store.reference.repository if store.reference.repository != target.repository else None
    return None


def _may_be_mounted(image: Image, descriptor: Descriptor) -> bool:
    """What we made, or hold in a layout, is not in the repository that the other layers come from."""
    is_held = isinstance(image.store, LayoutStore) and image.store.holds(descriptor)
    return not (is_held or descriptor.digest in image.own_blobs or descriptor == image.config_descriptor)


class Pusher:
    def __init__(self, target: RegistryReference, context: Context, mount_from: str | None = None) -> None:
        if context.offline:
            raise Unavailable(f"cannot push to {target.name} with --offline", hint="leave --offline out")
        scopes = [f"repository:{target.repository}:pull,push"]
        if mount_from:
            scopes.append(f"repository:{mount_from}:pull")
        self.transport = Transport(target.registry, target.repository, tuple(scopes), context.cache)
        self._mount_from = mount_from
        self._progress = context.progress

    def push(self, image: Image, selector: str) -> list[Transfer]:
        done = self.send_blobs(image, self.plan(image))
        self.put_manifest(image.manifest_bytes, image.family.manifest, selector)
        return done

    def plan(self, image: Image) -> list[Transfer]:
        def decide(descriptor: Descriptor) -> Transfer:
            if self.has_blob(descriptor):
                return Transfer(descriptor, "present")
            return Transfer(
                descriptor, "mount" if self._mount_from and _may_be_mounted(image, descriptor) else "upload"
            )

        return in_parallel(decide, dict.fromkeys([*image.layers, image.config_descriptor]), PARALLEL_REQUESTS)

    def send_blobs(self, image: Image, plan: list[Transfer]) -> list[Transfer]:
        """Carry out a plan and return what really happened: a registry may decline a mount."""
        total = sum(step.descriptor.size for step in plan if step.action == "upload")
        with self._progress.task(f"pushing to {self.transport.registry}", total or None) as advance:

            def carry_out(step: Transfer) -> Transfer:
                if step.action == "present":
                    return step
                blob = step.descriptor
                done = self.send_blob(blob, lambda: counted(image.read_blob(blob), advance), step.action == "mount")
                return Transfer(blob, done)

            return in_parallel(carry_out, plan, PARALLEL_TRANSFERS)

    def require_write_access(self) -> None:
        """Opens an upload and cancels it. A registry that keeps it lets it expire."""
        response = self.transport.request("POST", self.transport.url("blobs/uploads/"))
        location = self.transport.expect(response, "starting an upload", 202).headers["Location"]
        self.transport.request("DELETE", urljoin(response.url, location))

    def has_blob(self, descriptor: Descriptor) -> bool:
        response = self.transport.request("HEAD", self.transport.url(f"blobs/{descriptor.digest}"))
        return self.transport.expect(response, "asked for a blob", 200, 404).status_code == 200

    def manifest_digest(self, selector: str) -> str | None:
        """What a tag or digest names now, or None."""
        url = self.transport.url(f"manifests/{selector}")
        response = self.transport.request("GET", url, headers=ACCEPT_MANIFESTS)
        if self.transport.expect(response, f"asked for {selector}", 200, 404).status_code == 404:
            return None
        return response.headers.get("Docker-Content-Digest") or digest_of(response.content)

    def put_manifest(self, data: bytes, media_type: str, selector: str) -> requests.Response:
        url = self.transport.url(f"manifests/{selector}")
        for attempt in range(_MANIFEST_ATTEMPTS):
            time.sleep(attempt * _MANIFEST_PAUSE_SECONDS)
            response = self.transport.request("PUT", url, data=data, headers={"Content-Type": media_type})
            # Distribution loses sight of a blob or manifest for a moment while another writer stores the same one.
            if response.status_code != 400 or "BLOB_UNKNOWN" not in response.text:
                break
        self.transport.expect(response, f"writing {selector}", 200, 201)
        stored = response.headers.get("Docker-Content-Digest", digest_of(data))
        if stored != digest_of(data):
            raise CheckFailed(f"the registry stored {selector} as {stored}, not {digest_of(data)}", hint="push again")
        return response

    def send_blob(self, blob: Descriptor, read: Callable[[], Iterable[bytes]], try_mount: bool = False) -> Action:
        location: str | None = None
        failures = furthest = 0
        while True:
            location, offset = self._resume(location) if location else (None, 0)
            if furthest < offset <= blob.size:  # a large layer may break many times, and still arrive
                failures = 0
                furthest = offset
            if not (location := location or self._begin(blob, try_mount)):
                return "mount"
            response = None
            is_last = failures == http.ATTEMPTS - 1
            try:
                response = self._upload(location, blob, _skip(read(), offset), offset)
            except (http.Interrupted, CheckFailed):  # the line broke, or the source sent corrupt bytes
                if is_last:
                    raise
            is_fault = response is None or response.status_code in _UPLOAD_FAULTS
            if is_fault and self.has_blob(blob):  # only the answer was lost
                return "upload"
            if response is not None and (is_last or not is_fault):
                self.transport.expect(response, f"receiving {blob.digest}", 201)
                return "upload"
            if response is not None and response.status_code in (400, 404, 416):
                location = None
            http.wait_before_retry(failures, response)
            failures += 1

    def _begin(self, blob: Descriptor, try_mount: bool) -> str | None:
        """Open an upload and return its URL, or None when the blob was mounted."""
        url = self.transport.url("blobs/uploads/")
        if try_mount:
            response = self.transport.request("POST", url, params={"mount": blob.digest, "from": self._mount_from})
            if response.status_code == 201:
                return None
        if not try_mount or response.status_code != 202:
            response = self.transport.expect(self.transport.request("POST", url), "starting an upload", 202)
        return urljoin(response.url, response.headers["Location"])

    def _resume(self, location: str) -> tuple[str | None, int]:
        """Where a broken upload stands, or no location when the registry cannot say."""
        response = self.transport.request("GET", location)
        last_byte = response.headers.get("Range", "").rpartition("-")[2]
        if response.status_code != 204 or not last_byte.isdigit() or last_byte == "0":  # "0-0" is also "empty"
            return None, 0
        return urljoin(response.url, response.headers.get("Location", location)), int(last_byte) + 1

    def _upload(self, location: str, blob: Descriptor, chunks: Iterable[bytes], offset: int) -> requests.Response:
        headers = {"Content-Type": "application/octet-stream"}
        finish: dict[str, Any] = {"repeatable": False, "params": {"digest": blob.digest}, "headers": headers}
        if blob.size <= _SMALL_BLOB and not offset:
            return self.transport.request("PUT", location, data=b"".join(chunks), **finish)
        if offset < blob.size:
            # One PATCH for all that is left, as Docker sends it: no chunk size suits both GHCR and ECR.
            resumed = {"Content-Range": f"{offset}-{blob.size - 1}"} if offset else {}
            body = _SizedBody(chunks, blob.size - offset)
            response = self.transport.request("PATCH", location, repeatable=False, data=body, headers=headers | resumed)
            if response.status_code not in (201, 202, 204):
                return response
            location = urljoin(response.url, response.headers.get("Location", location))
        response = self.transport.request("PUT", location, **finish)
        if response.status_code == 401:  # the token ran out while the bytes went, and has now been renewed
            response = self.transport.request("PUT", location, **finish)
        return response
