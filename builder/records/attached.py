"""Reading back the evidence that is attached to a published image."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from builder.errors import BadInput
from builder.oci.model import Descriptor
from builder.oci.referrers import EMPTY_TYPE, EVIDENCE_ANNOTATION, EVIDENCE_FORMAT, list_referrers
from builder.oci.registry import RegistryStore
from builder.support.files import parse_json_object

PROVENANCE_TYPE = "application/vnd.in-toto+json"
SBOM_TYPE = "application/vnd.cyclonedx+json"
REPORT_TYPE = "application/vnd.dayzero.report.v1+json"
_OUR_TYPES = (PROVENANCE_TYPE, SBOM_TYPE, REPORT_TYPE)


@dataclass(frozen=True)
class Evidence:
    digest: str  # of the attachment's manifest
    artifact_type: str
    document: dict[str, Any]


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
            kind, version = manifest.get("artifactType"), (manifest.get("annotations") or {}).get(EVIDENCE_ANNOTATION)
            if version not in (None, EVIDENCE_FORMAT):
                raise BadInput(f"{digest} has evidence from a later dayzero", hint="upgrade dayzero")
            if kind == REPORT_TYPE or (version and kind in _OUR_TYPES):
                found += [Evidence(entry["digest"], kind, document(layer)) for layer in manifest.get("layers") or ()]
    return found


def reports_among(evidence: Iterable[Evidence]) -> list[dict[str, Any]]:
    return [each.document for each in evidence if each.artifact_type == REPORT_TYPE]
