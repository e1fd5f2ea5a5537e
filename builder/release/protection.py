"""Keeping `build --push`, which passes no gate, off the tags of releases."""

from builder.oci.push import Pusher
from builder.oci.reference import RegistryReference
from builder.oci.referrers import list_referrers
from builder.oci.registry import RegistryStore
from builder.support.context import Context
from builder.support.errors import CheckFailed

CANDIDATE = "candidate"


def is_candidate(reference: RegistryReference) -> bool:
    return str(reference.tag).endswith(f"-{CANDIDATE}")


def refuse_to_move_a_release(target: RegistryReference, digest: str | None, context: Context) -> None:
    """`digest` is that of the image to come, where it is known yet."""
    if is_candidate(target):
        return
    pusher = Pusher(target, context)
    current = pusher.manifest_digest(target.selector)
    if current is None or current == digest or not list_referrers(pusher.transport, current)[0]:
        return
    if _has_passed(target, current, context):
        raise CheckFailed(
            f"{target} names {current}, which has passed the gate",
            hint="push to another tag; to replace a release, gate the new image and use `dayzero publish --force`",
        )


def _has_passed(target: RegistryReference, digest: str, context: Context) -> bool:
    """A later failure does not free the tag: people may be running what it names."""
    from builder.image.recorded import ImageRecord
    from builder.image.requirements.from_image import requirements_of
    from builder.oci.stores import open_image
    from builder.release.attached import attached_evidence, reports_among
    from builder.release.runs import passes_the_gate, run_of

    reports = reports_among(attached_evidence(RegistryStore(target, context), digest))
    smoke = [report for report in reports if report.get("kind") == "smoke"]
    if not smoke or any(passes_the_gate(report, digest) for report in smoke):
        return bool(smoke)
    requirements = requirements_of(ImageRecord(open_image(target.pinned(digest), context), str(target)))
    return set(requirements.checks) <= {check for report in smoke for check in run_of(report, requirements).passed}
