"""Documents attached to an image: through the referrers API, or through tags where a registry lacks it.

The OCI spec then keeps the list in an index under one tag. A tag has no compare-and-swap, so of two writers one can
undo the other. Each of our documents therefore has a tag of its own too, which no other writer touches.
"""

import random
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from builder.oci.layout import index_entries, index_for
from builder.oci.model import OCI, OCI_INDEX, Descriptor
from builder.oci.push import PARALLEL_REQUESTS, Pusher
from builder.oci.transport import Transport
from builder.support.errors import NotFound, Unavailable
from builder.support.files import canonical_json, hex_of, parse_json_object
from builder.support.parallel import in_parallel

EMPTY_TYPE = "application/vnd.oci.empty.v1+json"
_EMPTY = Descriptor.of(EMPTY_TYPE, b"{}")
_BLOB_TYPE = "application/octet-stream"
# Other tools attach provenance and SBOMs under the same types. This marks ours, and its value is their format.
EVIDENCE_ANNOTATION = "dayzero.evidence"
EVIDENCE_FORMAT = "1"
_MARK = {EVIDENCE_ANNOTATION: EVIDENCE_FORMAT}
_MOST_PAGES = 100
_MOST_INDEX_WRITES = 20

Entry = dict[str, Any]  # a descriptor, as an index lists it


@dataclass(frozen=True)
class Attachment:
    artifact_type: str
    name: str
    data: bytes

    def manifest(self, subject: Descriptor) -> bytes:
        """It holds no time, so the same document attaches as the same manifest."""
        layer = {
            **Descriptor.of(self.artifact_type, self.data).to_json(),
            "annotations": {"org.opencontainers.image.title": self.name},
        }
        head = {"schemaVersion": 2, "mediaType": OCI.manifest, "artifactType": self.artifact_type}
        body = {"config": _EMPTY.to_json(), "layers": [layer], "subject": subject.to_json()}
        return canonical_json({**head, **body, "annotations": _MARK})


def fallback_tag(digest: str) -> str:
    return digest.replace(":", "-")


def _own_tag(subject: str, attachment: str) -> str:
    return f"{fallback_tag(subject)}.dayzero-{hex_of(attachment)[:32]}"


def _entry_for(manifest: bytes, artifact_type: object) -> Entry:
    return {**Descriptor.of(OCI.manifest, manifest).to_json(), "artifactType": artifact_type, "annotations": _MARK}


def _entries_at(transport: Transport, path: str, absent: tuple[int, ...]) -> list[Entry] | None:
    accept = {"Accept": OCI_INDEX}
    response = transport.request("GET", transport.url(path), headers=accept)
    if response.status_code in absent:
        return None
    pages = transport.pages(response, "referrers", _MOST_PAGES, headers=accept)
    return [entry for page in pages for entry in index_entries(page, "the list of referrers")]


def _from_api(transport: Transport, digest: str) -> list[Entry] | None:
    # The spec says 404 for a registry without the API; some answer that the request is bad instead.
    return _entries_at(transport, f"referrers/{digest}", absent=(400, 404, 405, 406))


def _from_index(transport: Transport, digest: str) -> list[Entry]:
    return _entries_at(transport, f"manifests/{fallback_tag(digest)}", absent=(404,)) or []


def _from_own_tags(transport: Transport, digest: str, known: list[Entry]) -> list[Entry]:
    """The documents that are not among the known ones."""
    try:
        tags = {tag for tag in transport.list_tags() if tag.startswith(_own_tag(digest, ""))}
    except NotFound:  # the repository is new
        return []
    tags -= {_own_tag(digest, str(entry.get("digest"))) for entry in known}

    def fetch(tag: str) -> Entry | None:
        response = transport.request("GET", transport.url(f"manifests/{tag}"), headers={"Accept": OCI.manifest})
        if transport.expect(response, f"asked for {tag}", 200, 404).status_code == 404:
            return None  # it is being written
        manifest = parse_json_object(response.content, f"the manifest {tag}", "remove that tag")
        return _entry_for(response.content, manifest.get("artifactType"))

    return [entry for entry in in_parallel(fetch, sorted(tags), PARALLEL_REQUESTS) if entry]


def list_referrers(transport: Transport, digest: str) -> tuple[list[Entry], bool]:
    """The descriptors, and whether the registry keeps the list itself."""
    from_api = _from_api(transport, digest)
    if from_api is not None:
        return from_api, True
    indexed = _from_index(transport, digest)
    return [*indexed, *_from_own_tags(transport, digest, indexed)], False


def _complete_index(pusher: Pusher, digest: str, known: list[Entry]) -> None:
    """Make the index, which other tools read, list all our documents and all that it was seen to hold.

    Every writer reads again after it has written, so the last one puts back whatever it undid.
    """
    wanted = {entry.get("digest"): entry for entry in known}
    for attempt in range(_MOST_INDEX_WRITES):
        wanted |= {entry["digest"]: entry for entry in _from_own_tags(pusher.transport, digest, [*wanted.values()])}
        indexed = {entry.get("digest"): entry for entry in _from_index(pusher.transport, digest)}
        if wanted.keys() <= indexed.keys():
            return
        wanted = indexed | wanted
        pusher.put_manifest(index_for([*wanted.values()]), OCI_INDEX, fallback_tag(digest))
        time.sleep(random.random() * attempt / 20)  # so that rivals fall out of step
    raise Unavailable(
        f"the evidence is attached, but other writers keep changing the tag {fallback_tag(digest)}, which lists it",
        hint="run the command again",
    )


def attach(pusher: Pusher, subject: Descriptor, attachments: list[Attachment]) -> list[str]:
    """Attach what is not there yet. Returns the digest of each attachment's manifest."""
    listed, has_api = list_referrers(pusher.transport, subject.digest)
    entries = {each: _entry_for(each.manifest(subject), each.artifact_type) for each in attachments}
    present = {entry.get("digest") for entry in listed}
    lacking = [each for each, entry in entries.items() if entry["digest"] not in present]

    def send_data(data: bytes) -> None:
        if not pusher.has_blob(blob := Descriptor.of(_BLOB_TYPE, data)):
            pusher.send_blob(blob, partial(iter, [data]))

    def send_manifest(attachment: Attachment) -> None:
        digest = entries[attachment]["digest"]
        selector = digest if has_api else _own_tag(subject.digest, digest)
        pusher.put_manifest(attachment.manifest(subject), OCI.manifest, selector)

    # The documents are small, so their time is all in round trips.
    in_parallel(send_data, dict.fromkeys(data for each in lacking for data in (b"{}", each.data)), PARALLEL_REQUESTS)
    in_parallel(send_manifest, lacking, PARALLEL_REQUESTS)
    if not has_api:
        _complete_index(pusher, subject.digest, [*listed, *entries.values()])
    return [entries[attachment]["digest"] for attachment in attachments]
