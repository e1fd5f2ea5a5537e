"""Publishing: the gate, then blobs, manifest, evidence and signatures, and the tag last."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from builder.image.build_records import record_of
from builder.image.labels import tag_for
from builder.image.recorded import ImageRecord
from builder.image.requirements.from_image import requirements_of
from builder.oci.model import Image
from builder.oci.push import Pusher, Transfer, mount_source
from builder.oci.push_records import push_record_path, record_push, repositories_of
from builder.oci.reference import RegistryReference
from builder.oci.referrers import attach
from builder.oci.registry import RegistryStore
from builder.recipe.accept import Accept
from builder.recipe.sources.opened_recipe import Recipe, open_recipe
from builder.release.attached import Evidence, attached_evidence, report_attachment, reports_among
from builder.release.cosign import Cosign
from builder.release.evidence import provenance, sbom
from builder.release.failures import attach_failures
from builder.release.origin import origin_of
from builder.release.protection import CANDIDATE, is_candidate
from builder.release.status import ReleaseStatus, failures_after_a_pass, release_status
from builder.support.context import Context
from builder.support.errors import BadInput, CheckFailed, Unavailable
from builder.support.files import hex_of
from builder.support.reports import keep_report, local_reports, read_report, report_id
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
    open_recipe: Callable[[], Recipe] = open_recipe  # for making an image again that was built elsewhere


@dataclass
class Published:
    target: RegistryReference
    digest: str
    previous: str | None  # what the tag named before
    transfers: list[Transfer]
    attached: list[str] = field(default_factory=list)
    attached_bytes: int = 0
    standing: ReleaseStatus | None = None
    accept: Accept = field(default_factory=Accept)
    dry_run: bool = False
    is_signed: bool = False
    why_no_provenance: str | None = None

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
            "why_no_provenance": self.why_no_provenance,
            "accepted": self.accept.to_json(),
            "release": self.standing and self.standing.to_json(),
            "bytes": {action: sum(sizes) for action, sizes in self.sizes.items()},
        }


def tag_from(template: str, recorded: ImageRecord) -> str:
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
    named = []
    for path in options.reports:
        named.append(report := read_report(path, digest))
        if not options.dry_run:
            keep_report(report, report["kind"], context.cache)
    reports = [*local_reports(digest, context.cache), *named]
    if proofs := (record_of(digest, context.cache) or {}).get("proofs"):
        reports.append({"format": 1, "kind": "proofs", "image_digest": digest, "proofs": proofs})
    return reports


def _deciding_reports(evidence: Iterable[Evidence], digest: str) -> list[dict[str, Any]]:
    reports = reports_among(evidence)
    return [each for each in reports if each.get("kind") in ("smoke", "eval") and each.get("image_digest") == digest]


def _evidence_at(repositories: Iterable[RegistryReference], digest: str, context: Context) -> list[Evidence]:
    evidence = []
    for repository in repositories:
        try:
            evidence += attached_evidence(RegistryStore(repository, context), digest)
        except Unavailable as error:
            record = push_record_path(digest, repository, context.cache)
            if not record.exists():
                raise
            raise Unavailable(
                f"the reports on this image in {repository.name} cannot be read: {error.message}",
                details=error.details,
                hint=f"run it again; if that repository is gone, delete {record}",
            ) from error
    return evidence


def _repositories_to_read(
    image: Image, target: RegistryReference, is_release: bool, context: Context
) -> list[RegistryReference]:
    """A copy takes the reports of its source along. A release heeds those wherever the image is known to be."""
    known = repositories_of(image, context.cache)
    if not is_release:
        known = known[:1] if isinstance(image.store, RegistryStore) else []
    return list(dict.fromkeys([target.pinned(image.digest), *known]))


def _distinct(reports: list[dict[str, Any]]) -> list[dict[str, Any]]:
    by_id: dict[str, dict[str, Any]] = {}
    for report in reports:
        by_id.setdefault(report_id(report), report)
    return list(by_id.values())


def _require_met(standing: ReleaseStatus, digest: str, reports: list[dict[str, Any]]) -> None:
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
    if standing.failures:
        lack = "one failed"
    elif has_smoke:
        lack = "some checks are missing"
    else:
        lack = "there is none"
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


def require_room(recorded: ImageRecord, asked: RegistryReference, options: PublishOptions, context: Context) -> None:
    """Raises for what would stop a release of this image after its gate: the login, the key, a tag that is taken, or
    a failure that no run with the image's own settings resolves."""
    if options.signer:
        with context.cache.scratch() as folder:
            options.signer.write_public_key(folder / "key.pub")
    target = asked.tagged(asked.tag or tag_from(options.template, recorded))
    pusher = Pusher(target, context)
    pusher.require_write_access()
    digest = recorded.image.digest
    _holder_of(target, pusher, digest, may_move=options.force)
    evidence = _evidence_at(_repositories_to_read(recorded.image, target, True, context), digest, context)
    requirements = requirements_of(recorded)
    reports = [*reports_among(evidence), *local_reports(digest, context.cache)]
    if lasting := failures_after_a_pass(requirements, requirements.gate_settings, digest, reports):
        raise CheckFailed(f"{digest} could not be released even if it passed the gate now", details=lasting)


def publish(recorded: ImageRecord, asked: RegistryReference, options: PublishOptions, context: Context) -> Published:
    image = recorded.require_ours().image
    kind = str(recorded.label("kind"))
    requirements = requirements_of(recorded)
    tag = tag_for(asked.tag or tag_from(options.template, recorded), kind)
    target = asked.tagged(tag_for(tag, CANDIDATE) if options.candidate else tag)
    is_release = kind == "complete" and not is_candidate(target)
    reports = _own_reports(image.digest, options, context)
    if not options.dry_run:  # first, since whatever follows may be refused
        attach_failures(image, context, also=[target]).require_whole()
    pusher = Pusher(target, context, mount_source(image, target))
    repositories = _repositories_to_read(image, target, is_release, context)

    def weigh(evidence: list[Evidence]) -> tuple[ReleaseStatus, list[dict[str, Any]]]:
        known = [*_deciding_reports(evidence, image.digest), *local_reports(image.digest, context.cache), *reports]
        standing = release_status(requirements, image.digest, known)
        if is_release:
            _require_met(standing, image.digest, known)
        return standing, known

    at_target = _evidence_at(repositories[:1], image.digest, context)
    elsewhere = _evidence_at(repositories[1:], image.digest, context)
    origin = origin_of(recorded, [*at_target, *elsewhere], options.open_recipe, context)
    reports += _deciding_reports(elsewhere, image.digest)
    standing, known = weigh(at_target)
    # A release vouches for every report that it rests on, so a signer signs those that were attached before, too.
    reports = _distinct(known if is_release else reports)

    def holder_of_the_tag() -> str | None:
        return _holder_of(target, pusher, image.digest, may_move=options.force or not is_release)

    previous = holder_of_the_tag()

    attachments = [] if origin.doubt else [provenance(recorded, target.name, origin.base), sbom(recorded, target.name)]
    attachments += map(report_attachment, reports)
    result = Published(
        target,
        image.digest,
        previous,
        pusher.plan(image),
        [attachment.name for attachment in attachments],
        sum(len(attachment.data) for attachment in attachments),
        standing,
        requirements.accept,
        options.dry_run,
        options.signer is not None,
        origin.doubt,
    )
    if options.dry_run:
        return result
    result.transfers = pusher.send_blobs(image, result.transfers)
    record_push(image.digest, target, context.cache)
    if pusher.manifest_digest(image.digest) is None:
        pusher.put_manifest(image.manifest_bytes, image.family.manifest, image.digest)
    evidence = attach(pusher, image.descriptor, attachments)
    if options.signer:
        options.signer.sign(target, [image.digest, *evidence], context)
        attach(pusher, image.descriptor, attachments)  # cosign writes the index of referrers too, and may undo others
    # While the base was uploaded, a gate may have failed, or another run may have taken the tag.
    if is_release:
        weigh(_evidence_at(repositories, image.digest, context))
    result.previous = holder_of_the_tag()
    if result.previous != image.digest:
        pusher.put_manifest(image.manifest_bytes, image.family.manifest, target.selector)
    return result
