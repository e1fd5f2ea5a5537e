"""`dayzero verify`: the signature, the evidence, and the layer made again."""

import base64
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from builder.errors import BadInput, CheckFailed, Unavailable
from builder.gate.image_need import need_of
from builder.gate.report import Check, judged
from builder.gate.standing import standing_of
from builder.image.labels import BASE_DIGEST_LABEL
from builder.image.recorded import Recorded
from builder.image.scripts import SCRIPT_PATHS, is_known
from builder.oci.layer import gzip_stored, packed
from builder.oci.model import Image, digest_of
from builder.oci.reference import Reference, RegistryReference, parse_reference
from builder.oci.registry import RegistryStore
from builder.oci.stores import open_image
from builder.proofs.model import Verdict, overall
from builder.recipe.accept import Accept
from builder.records.attached import PROVENANCE_TYPE, SBOM_TYPE, Evidence, attached_evidence, reports_among
from builder.records.reports import local_reports
from builder.release.cosign import Cosign, access_to
from builder.release.evidence import subject_of
from builder.release.protection import is_candidate
from builder.release.rebuilt_layer import files_that_differ, rebuild_layer, rebuild_lower_layers
from builder.sources.inputs import Inputs
from builder.sources.opened_recipe import Recipe
from builder.support.context import Context
from builder.support.shorten import first_names

SIGNATURE = "signature"
_SHOWN_FILES = 5


@dataclass(frozen=True)
class Verification:
    digest: str
    verdict: Verdict
    checks: list[Check]
    accept: Accept

    def to_json(self) -> dict[str, Any]:
        checks = [vars(check) for check in self.checks]
        return {"digest": self.digest, "verdict": self.verdict, "checks": checks, "accepted": self.accept.to_json()}


def verify_image(
    recipe: Recipe,
    image: str,
    *,
    key: str | None = None,
    certificate_identity: str | None = None,
    certificate_oidc_issuer: str | None = None,
    transparency_log: bool = True,
) -> Verification:
    """Check an image's signature and evidence, and make its layer again. The recipe supplies what is not public."""
    identity, issuer = certificate_identity, certificate_oidc_issuer
    if bool(identity) != bool(issuer) or (key and identity):
        raise BadInput(
            "the signer is not clear", hint="give --key, or --certificate-identity with --certificate-oidc-issuer"
        )
    reference, signer = (
        parse_reference(image),
        Cosign(key, identity, issuer, transparency_log) if key or identity else None,
    )
    recorded = Recorded(open_image(reference, recipe.context), image)
    checks = verify(recorded, reference, recipe.inputs, signer)
    # With no signer named, the signature is shown as not run, and the verdict is about the rest.
    verdict = overall({check.result for check in checks if signer or check.name != SIGNATURE})
    return Verification(recorded.image.digest, verdict, checks, _accepted_by(recorded))


def _accepted_by(recorded: Recorded) -> Accept:
    with suppress(CheckFailed):  # a damaged record fails a check
        return need_of(recorded).accept
    return Accept()


def verify(recorded: Recorded, reference: Reference, inputs: Inputs, signer: Cosign | None) -> list[Check]:
    recorded.require_ours()
    if not isinstance(reference, RegistryReference):
        return [
            Check("evidence", "not-run", "only a published image has a signature and evidence"),
            _check_layer(recorded, inputs),
        ]
    digest = recorded.image.digest
    evidence = attached = attached_evidence(RegistryStore(reference, inputs.context), digest)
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
    base = recorded.image.labels.get(BASE_DIGEST_LABEL)
    return [
        signature,
        _check_evidence(digest, evidence),
        *_check_smoke(recorded, reference, evidence, attached, inputs.context),
        *([_check_base(recorded, base, evidence)] if base else []),
        _check_layer(recorded, inputs),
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
    recorded: Recorded,
    reference: RegistryReference,
    trusted: list[Evidence],
    attached: list[Evidence],
    context: Context,
) -> Iterator[Check]:
    """Only trusted evidence can show a pass. A failure counts whoever reported it, this machine included."""
    digest = recorded.image.digest
    try:
        need = need_of(recorded)
    except CheckFailed as error:
        yield Check("smoke", "fail", error.message)
        return
    shown = reports_among(trusted)
    standing = standing_of(need, digest, shown)
    known = standing_of(need, digest, [*shown, *local_reports(digest, context.cache)], reports_among(attached))
    standing = replace(standing, failures={**known.failures, **standing.failures})
    kind = str(recorded.label("kind"))
    promises_nothing = is_candidate(reference) or str(reference.tag).endswith(f"-{kind}")
    is_release = bool(reference.tag) and not promises_nothing
    if standing.is_met and kind == "complete":
        yield Check("smoke", "pass", standing.note or f"the attached reports show all {len(need.checks)} needed checks")
    elif standing.failures or not promises_nothing:
        detail = "; ".join(standing.lines()) or f"it is a {kind} image"
        yield Check("smoke", "fail" if standing.failures or is_release else "not-run", detail)


def _check_base(recorded: Recorded, base: str, evidence: list[Evidence]) -> Check:
    for each in evidence:
        try:
            manifest = base64.b64decode(
                each.document["predicate"]["buildDefinition"]["resolvedDependencies"][0]["content"]
            )
            is_same = json.loads(manifest)["layers"] == recorded.image.manifest["layers"][: recorded.base_layer_count]
        except (KeyError, IndexError, TypeError, ValueError):
            continue
        except CheckFailed as error:
            return Check("base", "fail", error.message)
        return judged("base", is_same and digest_of(manifest) == base, f"the layers below ours must be those of {base}")
    return Check(
        "base", "not-run", "no provenance holds the base's manifest; publish from the machine that built the image"
    )


def _is_layer(image: Image, place: int, tar: bytes) -> bool:
    """An engine gives layers back unpacked, and a large one of an earlier dayzero is not compressed."""
    blobs = (digest_of(pack(tar)) for pack in (bytes, gzip_stored, packed))
    return digest_of(tar) == image.diff_ids[place] and image.layers[place].digest in blobs


def _check_layer(recorded: Recorded, inputs: Inputs) -> Check:
    if not recorded.has_layer:
        return Check("layer", "not-run", "a source build is not reproducible")
    notes: list[str] = []
    try:
        for place, (name, lower) in enumerate(rebuild_lower_layers(recorded, inputs, notes), recorded.base_layer_count):
            if not _is_layer(recorded.image, place, lower):
                return Check("layer", "fail", f"its layer of {name} is not what its record and sources make")
            notes.append(f"its layer of {name} is the same")
        tar = rebuild_layer(recorded, inputs, notes)
    except Unavailable as error:
        return Check("layer", "not-run", error.message)
    except (CheckFailed, BadInput) as error:
        return Check("layer", "fail", error.message)
    image = recorded.image
    if _is_layer(image, -1, tar):
        return Check("layer", "pass", "; ".join([f"rebuilt as {image.layers[-1].digest}", *notes]))
    rebuilt = digest_of(packed(tar))
    paths = files_that_differ(recorded, tar)
    if not is_known(version := recorded.scripts_version) and paths and set(paths) <= set(SCRIPT_PATHS):
        return Check("layer", "not-run", f"its scripts are of version {version}, which this dayzero does not know")
    shown = first_names(paths, _SHOWN_FILES)
    notes.insert(0, f"it differs in {shown or 'owners, modes, links or packing'}")
    return Check(
        "layer", "fail", "; ".join([f"rebuilt as {rebuilt}, but the image has {image.layers[-1].digest}", *notes])
    )
