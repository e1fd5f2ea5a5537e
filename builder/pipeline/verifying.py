"""`dayzero verify`: the signature, the evidence, and the layer made again."""

import base64
import json
from collections.abc import Iterator

from builder.errors import BadInput, CheckFailed, Unavailable
from builder.gate.report import Check, judged
from builder.image.labels import BASE_DIGEST_LABEL
from builder.oci.layer import gzip_stored
from builder.oci.model import digest_of
from builder.oci.reference import Reference, RegistryReference
from builder.oci.registry import RegistryStore
from builder.release.attached import Evidence, attached_evidence
from builder.release.cosign import Cosign, access_to
from builder.release.evidence import PROVENANCE_TYPE, SBOM_TYPE, passes_the_gate, subject_of
from builder.release.protection import is_candidate
from builder.release.rebuilding import files_that_differ, rebuild_layer
from builder.release.recorded import Recorded
from builder.sources.inputs import Inputs

SIGNATURE = "signature"
_SHOWN_FILES = 5


def verify(recorded: Recorded, reference: Reference, inputs: Inputs, signer: Cosign | None) -> list[Check]:
    recorded.require_ours()
    if not isinstance(reference, RegistryReference):
        return [
            Check("evidence", "not-run", "only a published image has a signature and evidence"),
            _check_layer(recorded, inputs),
        ]
    digest = recorded.image.digest
    evidence = attached_evidence(RegistryStore(reference, inputs.context), digest)
    signature = Check(
        SIGNATURE,
        "not-run",
        "no signer was named, so nothing shows who published this; pass --key or --certificate-identity",
    )
    if signer:
        access = access_to(reference, inputs.context)
        complaints = {
            d: signer.complaint(reference.pinned(d), access)
            for d in dict.fromkeys([digest, *(each.digest for each in evidence)])
        }
        signature = judged(
            SIGNATURE,
            not complaints[digest],
            complaints[digest] or "the image is signed; only signed evidence counts below",
        )
        evidence = [each for each in evidence if complaints[digest] or not complaints[each.digest]]
    return [signature, *_check_evidence(recorded, reference, evidence), _check_layer(recorded, inputs)]


def _is_about(evidence: Evidence, digest: str) -> bool:
    try:
        return subject_of(evidence.artifact_type, evidence.document) == digest
    except (KeyError, IndexError, TypeError):
        return False


def _check_evidence(recorded: Recorded, reference: RegistryReference, evidence: list[Evidence]) -> Iterator[Check]:
    digest = recorded.image.digest
    wrong = [f"{each.digest} is about another digest" for each in evidence if not _is_about(each, digest)]
    wrong += [
        f"no {name} is attached"
        for name, kind in {"provenance": PROVENANCE_TYPE, "SBOM": SBOM_TYPE}.items()
        if all(e.artifact_type != kind for e in evidence)
    ]
    yield judged("evidence", not wrong, "; ".join(wrong) or f"{len(evidence)} documents, all about this digest")
    if recorded.label("kind") == "complete" and reference.tag and not is_candidate(reference):
        is_gated = any(passes_the_gate(each.document, digest) for each in evidence)
        yield judged(
            "smoke", is_gated, f"{'a' if is_gated else 'no'} passing full smoke report is attached to this release"
        )
    if base := recorded.image.labels.get(BASE_DIGEST_LABEL):
        yield _check_base(recorded, base, evidence)


def _check_base(recorded: Recorded, base: str, evidence: list[Evidence]) -> Check:
    for each in evidence:
        try:
            manifest = base64.b64decode(
                each.document["predicate"]["buildDefinition"]["resolvedDependencies"][0]["content"]
            )
            is_same = json.loads(manifest)["layers"] == recorded.image.manifest["layers"][:-1]
        except (KeyError, IndexError, TypeError, ValueError):
            continue
        return judged("base", is_same and digest_of(manifest) == base, f"the layers below ours must be those of {base}")
    return Check(
        "base", "not-run", "no provenance holds the base's manifest; publish from the machine that built the image"
    )


def _check_layer(recorded: Recorded, inputs: Inputs) -> Check:
    if not recorded.has_layer:
        return Check("layer", "not-run", "a source build is not reproducible")
    notes: list[str] = []
    try:
        tar = rebuild_layer(recorded, inputs, notes)
    except Unavailable as error:
        return Check("layer", "not-run", error.message)
    except (CheckFailed, BadInput) as error:
        return Check("layer", "fail", error.message)
    rebuilt, image = digest_of(gzip_stored(tar)), recorded.image
    if image.layers[-1].digest == image.diff_ids[-1]:  # an engine gives layers back unpacked
        rebuilt = digest_of(tar)
    if (rebuilt, digest_of(tar)) == (image.layers[-1].digest, image.diff_ids[-1]):
        return Check("layer", "pass", "; ".join([f"rebuilt as {rebuilt}", *notes]))
    paths = files_that_differ(recorded, tar)
    shown = ", ".join(paths[:_SHOWN_FILES]) + (f" and {len(paths) - _SHOWN_FILES} more" if paths[_SHOWN_FILES:] else "")
    notes.insert(0, f"it differs in {shown or 'owners, modes, links or packing'}")
    return Check(
        "layer", "fail", "; ".join([f"rebuilt as {rebuilt}, but the image has {image.layers[-1].digest}", *notes])
    )
