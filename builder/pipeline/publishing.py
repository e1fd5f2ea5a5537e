"""`dayzero publish` and `promote`: the gate, then blobs, manifest, evidence and signatures, and the tag last."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from builder.errors import BadInput, CheckFailed
from builder.image.labels import BASE_DIGEST_LABEL, tag_for
from builder.oci.model import hex_of
from builder.oci.push import Pusher, Transfer, mount_source
from builder.oci.reference import RegistryReference
from builder.oci.referrers import Attachment, attach
from builder.oci.registry import RegistryStore
from builder.pipeline.records import kept_reports, record_of
from builder.release.attached import attached_evidence
from builder.release.cosign import Cosign
from builder.release.evidence import REPORT_TYPE, passes_the_gate, provenance, sbom
from builder.release.protection import CANDIDATE, is_candidate
from builder.release.recorded import Recorded
from builder.support.context import Context
from builder.support.files import read_versioned_json, readable_json
from builder.support.suggest import did_you_mean

DEFAULT_TEMPLATE = "{model}-sglang{sglang}-{gpu}-{hash}"
_REPORT_KINDS = ("smoke", "bench", "eval")


@dataclass(frozen=True)
class PublishOptions:
    template: str = DEFAULT_TEMPLATE
    candidate: bool = False
    force: bool = False
    dry_run: bool = False
    reports: Sequence[Path] = ()
    signer: Cosign | None = None


@dataclass
class Published:
    target: RegistryReference
    digest: str
    previous: str | None  # what the tag named before
    transfers: list[Transfer]
    attached: list[str] = field(default_factory=list)
    attached_bytes: int = 0


def tag_from(template: str, recorded: Recorded) -> str:
    values = {
        "model": str(recorded.label("model")).rstrip("/").rpartition("/")[2].lower(),
        "manifest": str(recorded.label("manifest")),
        "sglang": recorded.version_of("sglang"),
        "gpu": str(recorded.label("gpu")),
        "hash": hex_of(recorded.image.digest)[:12],
    }

    def value(found: re.Match[str]) -> str:
        if found[1] not in values:
            raise BadInput(f"the tag template has no field {found[0]}", hint=did_you_mean(found[1], values))
        return re.sub(r"[^\w.-]", "-", values[found[1]], flags=re.ASCII)

    return re.sub(r"\{(\w*)\}", value, template)


def _reports(digest: str, named: Sequence[Path], context: Context) -> list[dict[str, Any]]:
    reports, hint = [], "give a report of smoke, bench or eval"
    for path in [*kept_reports(digest, context.cache), *named]:
        report = read_versioned_json(path, newest=1, hint=hint)
        if report.get("kind") not in _REPORT_KINDS:
            raise BadInput(f"{path} is not a report: its kind is {report.get('kind')!r:.40}", hint=hint)
        if report.get("image_digest") != digest:
            raise CheckFailed(
                f"{path} is about {report.get('image_digest') or 'an unknown image'}, not {digest}",
                hint="run it on this image",
            )
        reports += [] if report in reports else [report]
    if proofs := (record_of(digest, context.cache) or {}).get("proofs"):
        reports.append({"format": 1, "kind": "proofs", "image_digest": digest, "proofs": proofs})
    return reports


def _require_gate(digest: str, reports: list[dict[str, Any]], target: RegistryReference, context: Context) -> None:
    """A verdict from this machine comes first, so a newer failure is not outvoted by an older, attached pass."""
    verdicts = [
        r for r in reports if r.get("kind") == "smoke" and (r.get("verdict") == "fail" or passes_the_gate(r, digest))
    ]
    if not verdicts:
        attached = attached_evidence(RegistryStore(target, context), digest)
        verdicts = [evidence.document for evidence in attached if passes_the_gate(evidence.document, digest)]
    if not verdicts or not all(passes_the_gate(report, digest) for report in verdicts):
        raise CheckFailed(
            f"a release tag needs a passing full smoke report for {digest}, and {'one failed' if verdicts else 'there is none'}",
            hint="publish it with --candidate, run `dayzero smoke --image` on a GPU node, then `dayzero promote`",
        )


def publish(recorded: Recorded, asked: RegistryReference, options: PublishOptions, context: Context) -> Published:
    image, kind = recorded.require_ours().image, str(recorded.label("kind"))
    tag = tag_for(asked.tag or tag_from(options.template, recorded), kind)
    target = asked.tagged(tag_for(tag, CANDIDATE) if options.candidate else tag)
    is_release = kind == "complete" and not is_candidate(target)
    reports = _reports(image.digest, options.reports, context)
    pusher = Pusher(target, context, mount_source(image, target))
    if is_release:
        _require_gate(image.digest, reports, target, context)

    def holder_of_the_tag() -> str | None:
        holder = pusher.manifest_digest(target.selector)
        if is_release and holder not in (None, image.digest) and not options.force:
            raise CheckFailed(f"{target} already names {holder}", hint="choose another tag, or move it with --force")
        return holder

    previous = holder_of_the_tag()

    base = image.labels.get(BASE_DIGEST_LABEL)
    base_manifest = context.find_pinned(hex_of(base)) if base else None
    attachments = [
        provenance(recorded, target.name, base_manifest.read_bytes() if base_manifest else None),
        sbom(recorded, target.name),
    ]
    attachments += [Attachment(REPORT_TYPE, f"{report.get('kind')}.json", readable_json(report)) for report in reports]
    result = Published(
        target,
        image.digest,
        previous,
        pusher.plan(image),
        [attachment.name for attachment in attachments],
        sum(len(attachment.data) for attachment in attachments),
    )
    if options.dry_run:
        return result
    result.transfers = pusher.send_blobs(image, result.transfers)
    if pusher.manifest_digest(image.digest) is None:
        pusher.put_manifest(image.manifest_bytes, image.family.manifest, image.digest)
    evidence = attach(pusher, image.descriptor, attachments)
    if options.signer:
        options.signer.sign(target, [image.digest, *evidence], context)
    result.previous = holder_of_the_tag()  # another run may have taken it while the base was uploaded
    if result.previous != image.digest:
        pusher.put_manifest(image.manifest_bytes, image.family.manifest, target.selector)
    return result
