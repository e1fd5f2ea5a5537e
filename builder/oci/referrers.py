"""Documents attached to an image: through the referrers API, or the tag that stands in for it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from builder.oci.layout import index_entries, index_for
from builder.oci.model import OCI, OCI_INDEX, Descriptor
from builder.oci.push import PARALLEL_REQUESTS, Pusher
from builder.oci.transport import Transport
from builder.support.files import canonical_json
from builder.support.parallel import in_parallel

EMPTY_TYPE = "application/vnd.oci.empty.v1+json"
_EMPTY = Descriptor.of(EMPTY_TYPE, b"{}")
_BLOB_TYPE = "application/octet-stream"
# Other tools attach provenance and SBOMs under the same types. This marks ours, and its value is their format.
EVIDENCE_ANNOTATION, EVIDENCE_FORMAT = "dayzero.evidence", "1"
_MARK = {EVIDENCE_ANNOTATION: EVIDENCE_FORMAT}
_MOST_PAGES = 100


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


def list_referrers(transport: Transport, digest: str) -> tuple[list[dict[str, Any]], bool]:
    """The descriptors, and whether the registry keeps the list itself."""
    accept = {"Accept": OCI_INDEX}
    response = transport.request("GET", transport.url(f"referrers/{digest}"), headers=accept)
    # The spec says 404 for a registry without the API; some answer that the request is bad instead.
    has_api = response.status_code not in (400, 404, 405, 406)
    if not has_api:
        response = transport.request("GET", transport.url(f"manifests/{fallback_tag(digest)}"), headers=accept)
        if response.status_code == 404:
            return [], False
    pages = transport.pages(response, "referrers", _MOST_PAGES, headers=accept)
    return [entry for page in pages for entry in index_entries(page, "the list of referrers")], has_api


def attach(pusher: Pusher, subject: Descriptor, attachments: list[Attachment]) -> list[str]:
    """Attach what is not there yet. Returns the digest of each attachment's manifest."""
    listed, has_api = list_referrers(pusher.transport, subject.digest)
    described = {each: Descriptor.of(OCI.manifest, each.manifest(subject)) for each in attachments}
    lacking = [each for each in described if all(entry.get("digest") != described[each].digest for entry in listed)]

    def send_data(data: bytes) -> None:
        if not pusher.has_blob(blob := Descriptor.of(_BLOB_TYPE, data)):
            pusher.send_blob(blob, partial(iter, [data]))

    def send_manifest(attachment: Attachment) -> None:
        pusher.put_manifest(attachment.manifest(subject), OCI.manifest, described[attachment].digest)

    # The documents are small, so their time is all in round trips.
    in_parallel(send_data, dict.fromkeys(data for each in lacking for data in (b"{}", each.data)), PARALLEL_REQUESTS)
    in_parallel(send_manifest, lacking, PARALLEL_REQUESTS)
    if lacking and not has_api:
        added = [{**described[e].to_json(), "artifactType": e.artifact_type, "annotations": _MARK} for e in lacking]
        pusher.put_manifest(index_for([*listed, *added]), OCI_INDEX, fallback_tag(subject.digest))
    return [described[attachment].digest for attachment in attachments]
