"""`dayzero verify`: the signature, the evidence, the config, and the layer made again."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from builder.image.labels import BASE_DIGEST_LABEL
from builder.image.recorded import ImageRecord
from builder.image.requirements.from_image import requirements_of
from builder.oci.reference import Reference, RegistryReference, parse_reference
from builder.oci.registry import RegistryStore
from builder.oci.stores import open_image
from builder.recipe.accept import Accept
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.opened_recipe import Recipe
from builder.release.attached import PROVENANCE_TYPE, SBOM_TYPE, Evidence, attached_evidence
from builder.release.base_checks import check_base, check_config, find_base
from builder.release.cosign import Cosign, access_to, has_signature
from builder.release.evidence import subject_of
from builder.release.published import has_a_release_tag, promises_nothing, published_status
from builder.release.rebuilt_layer import check_layer
from builder.support.context import Context
from builder.support.errors import BadInput, CheckFailed
from builder.support.json_records import JsonRecord
from builder.support.verdicts import Check, Verdict, judged, overall

SIGNATURE = "signature"
# This alone leaves the verdict to the other checks: there is nothing that could have been checked.
_UNSIGNED = Check(SIGNATURE, "not-run", "the image is not signed, so nothing shows who published it")
_NO_SIGNER = Check(SIGNATURE, "not-run", "the image is signed; name its signer with --key or --certificate-identity")


@dataclass(frozen=True)
class Verification(JsonRecord):
    digest: str
    verdict: Verdict
    checks: list[Check]
    accept: Accept

    json_names: ClassVar = {"accept": "accepted"}


def verify_image(
    recipe: Recipe,
    image: str,
    *,
    key: str | None = None,
    certificate_identity: str | None = None,
    certificate_oidc_issuer: str | None = None,
    transparency_log: bool | None = None,
) -> Verification:
    """Check an image's signature and evidence, and make its layer again. The recipe supplies what is not public."""
    identity = certificate_identity
    issuer = certificate_oidc_issuer
    if bool(identity) != bool(issuer) or (key and identity):
        raise BadInput(
            "the options do not name exactly one signer",
            hint="give --key, or --certificate-identity with --certificate-oidc-issuer",
        )
    reference = parse_reference(image)
    signer = Cosign(key, identity, issuer, transparency_log) if key or identity else None
    recorded = ImageRecord(open_image(reference, recipe.context), image)
    checks = verify(recorded, reference, recipe.inputs, signer)
    verdict = overall({check.result for check in checks if check != _UNSIGNED})
    return Verification(recorded.image.digest, verdict, checks, _accepted_by(recorded))


def _accepted_by(recorded: ImageRecord) -> Accept:
    with suppress(CheckFailed):  # a damaged record fails a check
        return requirements_of(recorded).accept
    return Accept()


def verify(recorded: ImageRecord, reference: Reference, inputs: Inputs, signer: Cosign | None) -> list[Check]:
    recorded.require_ours()
    if not isinstance(reference, RegistryReference):
        base = find_base(recorded, [], inputs.manifest, inputs.context)
        return [
            Check("evidence", "not-run", "only a published image has a signature and evidence"),
            check_config(recorded, base, inputs.manifest.env),
            check_layer(recorded, inputs),
        ]
    digest = recorded.image.digest
    store = RegistryStore(reference, inputs.context)
    evidence = attached = attached_evidence(store, digest)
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
    else:
        signature = _NO_SIGNER if has_signature(store, digest) else _UNSIGNED
    base = find_base(recorded, evidence, inputs.manifest, inputs.context)
    return [
        signature,
        _check_evidence(digest, evidence),
        *_check_smoke(recorded, reference, evidence, attached, inputs.context),
        *([check_base(recorded, base)] if BASE_DIGEST_LABEL in recorded.image.labels else []),
        check_config(recorded, base, inputs.manifest.env),
        check_layer(recorded, inputs),
    ]


def _is_about(evidence: Evidence, digest: str) -> bool:
    try:
        return subject_of(evidence.artifact_type, evidence.document) == digest
    except (KeyError, IndexError, TypeError):
        return False


def _check_evidence(digest: str, evidence: list[Evidence]) -> Check:
    wrong = [f"{each.digest} is about another digest" for each in evidence if not _is_about(each, digest)]
    wrong += [
        f"no {name} is attached"
        for name, kind in {"provenance": PROVENANCE_TYPE, "SBOM": SBOM_TYPE}.items()
        if all(e.artifact_type != kind for e in evidence)
    ]
    return judged("evidence", not wrong, "; ".join(wrong) or f"{len(evidence)} documents, all about this digest")


def _check_smoke(
    recorded: ImageRecord,
    reference: RegistryReference,
    trusted: list[Evidence],
    attached: list[Evidence],
    context: Context,
) -> Iterator[Check]:
    try:
        needed = requirements_of(recorded).checks
    except CheckFailed as error:
        yield Check("smoke", "fail", error.message)
        return
    status = published_status(recorded, reference, trusted, attached, context.cache)
    kind = recorded.label("kind")
    if status.is_met and kind == "complete":
        yield Check("smoke", "pass", status.note or f"the attached reports show all {len(needed)} needed checks")
    elif status.failures or not promises_nothing(recorded, reference):
        detail = "; ".join(status.lines()) or f"it is a {kind} image"
        yield Check("smoke", "fail" if status.failures or has_a_release_tag(recorded, reference) else "not-run", detail)
