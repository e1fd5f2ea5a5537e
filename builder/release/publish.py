"""Publishing: the gate, then blobs, manifest, evidence and signatures, and the tag last."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from builder.errors import BadInput, CheckFailed
from builder.gate.image_need import need_of
from builder.gate.standing import Standing, standing_of
from builder.image.labels import BASE_DIGEST_LABEL, tag_for
from builder.image.recorded import Recorded
from builder.oci.model import hex_of
from builder.oci.push import Pusher, Transfer, mount_source
from builder.oci.reference import RegistryReference
from builder.oci.referrers import Attachment, attach
from builder.oci.registry import RegistryStore
from builder.recipe.accept import Accept
from builder.records.attached import REPORT_TYPE, attached_evidence, reports_among
from builder.records.builds import record_of
from builder.records.reports import keep_report, local_reports, read_report, report_id
from builder.release.cosign import Cosign
from builder.release.evidence import provenance, sbom
from builder.release.protection import CANDIDATE, is_candidate
from builder.support.context import Context
from builder.support.files import readable_json
from builder.support.suggest import did_you_mean

DEFAULT_TEMPLATE = "{model}-sglang{sglang}-{gpu}-{hash}"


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
    standing: Standing | None = None
    accept: Accept = field(default_factory=Accept)
    dry_run: bool = False
    is_signed: bool = False

    @property
    def sizes(self) -> dict[str, list[int]]:
        """Of the blobs, by what was done about them."""
        actions = ("present", "mount", "upload")
        return {action: [t.descriptor.size for t in self.transfers if t.action == action] for action in actions}

    def to_json(self) -> dict[str, Any]:
        return {
            "digest": self.digest,
            "ref": str(self.target),
            "previous": self.previous,
            "dry_run": self.dry_run,
            "attached": self.attached,
            "attached_bytes": self.attached_bytes,
            "accepted": self.accept.to_json(),
            "release": self.standing and self.standing.to_json(),
            "bytes": {action: sum(sizes) for action, sizes in self.sizes.items()},
        }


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


def _own_reports(digest: str, options: PublishOptions, context: Context) -> list[dict[str, Any]]:
    """This machine's, and the named ones. Those are kept too, so that a failure is not forgotten with its flag."""
    named = [read_report(path, digest) for path in options.reports]
    for report in [] if options.dry_run else named:
        keep_report(report, report["kind"], context.cache)
    reports = [*local_reports(digest, context.cache), *named]
    if proofs := (record_of(digest, context.cache) or {}).get("proofs"):
        reports.append({"format": 1, "kind": "proofs", "image_digest": digest, "proofs": proofs})
    return reports


def _deciding_reports_at(repository: RegistryReference, digest: str, context: Context) -> list[dict[str, Any]]:
    reports = reports_among(attached_evidence(RegistryStore(repository, context), digest))
    return [
        report for report in reports if report.get("kind") in ("smoke", "eval") and report.get("image_digest") == digest
    ]


def _brought_along(recorded: Recorded, target: RegistryReference, context: Context) -> list[dict[str, Any]]:
    """An image that is copied from another repository takes its reports with it, failures included."""
    store = recorded.image.store
    if isinstance(store, RegistryStore) and store.reference.name != target.name:
        return _deciding_reports_at(store.reference, recorded.image.digest, context)
    return []


def _distinct(reports: list[dict[str, Any]]) -> list[dict[str, Any]]:
    by_id: dict[str, dict[str, Any]] = {}
    for report in reports:
        by_id.setdefault(report_id(report), report)
    return list(by_id.values())


def _require_met(standing: Standing, digest: str, reports: list[dict[str, Any]]) -> None:
    if standing.is_met:
        return
    if all(
        check.startswith("accuracy/") and check.count("/") == 1 for check in (*standing.missing, *standing.failures)
    ):
        raise CheckFailed(
            f"a release tag needs the accuracy that the recipe asks for, and {digest} has not shown it",
            details=standing.lines(),
            hint="run `dayzero eval` on this image, with the recipe's settings",
        )
    has_smoke = any(report["kind"] == "smoke" for report in reports)
    lack = "one failed" if standing.failures else "some checks are missing" if has_smoke else "there is none"
    raise CheckFailed(
        f"a release tag needs a passing full smoke report for {digest}, and {lack}",
        details=standing.lines(),
        hint="publish it with --candidate, run `dayzero smoke --image` on a GPU node, then `dayzero promote`",
    )


def _holder_of(target: RegistryReference, pusher: Pusher, digest: str, *, may_move: bool) -> str | None:
    holder = pusher.manifest_digest(target.selector)
    if holder not in (None, digest) and not may_move:
        raise CheckFailed(f"{target} already names {holder}", hint="choose another tag, or move it with --force")
    return holder


def require_room(recorded: Recorded, asked: RegistryReference, options: PublishOptions, context: Context) -> None:
    """Raises for what would stop a release of this image after its gate: the login, or a tag that is taken."""
    target = asked.tagged(asked.tag or tag_from(options.template, recorded))
    pusher = Pusher(target, context)
    pusher.require_write_access()
    _holder_of(target, pusher, recorded.image.digest, may_move=options.force)


def publish(recorded: Recorded, asked: RegistryReference, options: PublishOptions, context: Context) -> Published:
    image, kind, need = recorded.require_ours().image, str(recorded.label("kind")), need_of(recorded)
    tag = tag_for(asked.tag or tag_from(options.template, recorded), kind)
    target = asked.tagged(tag_for(tag, CANDIDATE) if options.candidate else tag)
    is_release = kind == "complete" and not is_candidate(target)
    reports = [*_own_reports(image.digest, options, context), *_brought_along(recorded, target, context)]
    pusher = Pusher(target, context, mount_source(image, target))

    def weigh() -> tuple[Standing, list[dict[str, Any]]]:
        known = [
            *_deciding_reports_at(target, image.digest, context),
            *local_reports(image.digest, context.cache),
            *reports,
        ]
        standing = standing_of(need, image.digest, known)
        if is_release:
            _require_met(standing, image.digest, known)
        return standing, known

    standing, known = weigh()
    # A release vouches for every report that it rests on, so a signer signs those that were attached before, too.
    reports = _distinct(known if is_release else reports)

    def holder_of_the_tag() -> str | None:
        return _holder_of(target, pusher, image.digest, may_move=options.force or not is_release)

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
        standing,
        need.accept,
        options.dry_run,
        options.signer is not None,
    )
    if options.dry_run:
        return result
    result.transfers = pusher.send_blobs(image, result.transfers)
    if pusher.manifest_digest(image.digest) is None:
        pusher.put_manifest(image.manifest_bytes, image.family.manifest, image.digest)
    evidence = attach(pusher, image.descriptor, attachments)
    if options.signer:
        options.signer.sign(target, [image.digest, *evidence], context)
    # While the base was uploaded, a gate may have failed, or another run may have taken the tag.
    if is_release:
        weigh()
    result.previous = holder_of_the_tag()
    if result.previous != image.digest:
        pusher.put_manifest(image.manifest_bytes, image.family.manifest, target.selector)
    return result
