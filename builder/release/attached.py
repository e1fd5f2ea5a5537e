"""The evidence that is attached to a published image."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from builder.oci.model import Descriptor
from builder.oci.referrers import EMPTY_TYPE, EVIDENCE_ANNOTATION, EVIDENCE_FORMAT, Attachment, list_referrers
from builder.oci.registry import RegistryStore
from builder.support.errors import BadInput, FailureNotAttached
from builder.support.files import parse_json_object, readable_json
from builder.support.json_records import JsonRecord
from builder.support.secrets import redact_document

PROVENANCE_TYPE = "application/vnd.in-toto+json"
SBOM_TYPE = "application/vnd.cyclonedx+json"
REPORT_TYPE = "application/vnd.dayzero.report.v1+json"
_OUR_TYPES = (PROVENANCE_TYPE, SBOM_TYPE, REPORT_TYPE)


@dataclass(frozen=True)
class Evidence:
    digest: str  # of the attachment's manifest
    artifact_type: str
    document: dict[str, Any]


@dataclass(frozen=True)
class FailureDelivery(JsonRecord):
    attached_to: tuple[str, ...] = ()  # repositories
    not_attached: tuple[str, ...] = ()  # for each other one: the cause, and what to do

    def lines(self) -> list[str]:
        return [*(f"the failure is attached to the image in {name}" for name in self.attached_to), *self.not_attached]

    def require_whole(self) -> None:
        if self.not_attached:
            raise FailureNotAttached("the image has failed, and a registry does not know", details=self.not_attached)


def attached_evidence(store: RegistryStore, digest: str) -> list[Evidence]:
    """Ours alone: what scanners and other tools attach is not read."""

    def document(entry: dict[str, Any]) -> dict[str, Any]:
        data = store.read_document(Descriptor.from_json(entry))
        return parse_json_object(data, f"the attachment {entry.get('digest')}", "publish the image again")

    found = []
    for entry in list_referrers(store.transport, digest)[0]:
        # Some versions of Harbor list the config's type, so the manifest has the last word.
        if (entry.get("artifactType") or EMPTY_TYPE) in (*_OUR_TYPES, EMPTY_TYPE):
            manifest = document(entry)
            kind = manifest.get("artifactType")
            version = (manifest.get("annotations") or {}).get(EVIDENCE_ANNOTATION)
            if version not in (None, EVIDENCE_FORMAT):
                raise BadInput(f"{digest} has evidence from a later dayzero", hint="upgrade dayzero")
            if kind == REPORT_TYPE or (version and kind in _OUR_TYPES):
                found += [Evidence(entry["digest"], kind, document(layer)) for layer in manifest.get("layers") or ()]
    return found


def report_attachment(report: Mapping[str, Any]) -> Attachment:
    return Attachment(REPORT_TYPE, f"{report.get('kind')}.json", readable_json(redact_document(report)))


def reports_among(evidence: Iterable[Evidence]) -> list[dict[str, Any]]:
    return [each.document for each in evidence if each.artifact_type == REPORT_TYPE]
