"""Keeping `build --push`, which passes no gate, off the tags of releases."""

from builder.errors import CheckFailed
from builder.oci.push import Pusher
from builder.oci.reference import RegistryReference
from builder.oci.referrers import list_referrers
from builder.oci.registry import RegistryStore
from builder.support.context import Context

CANDIDATE = "candidate"


def is_candidate(reference: RegistryReference) -> bool:
    return str(reference.tag).endswith(f"-{CANDIDATE}")


def refuse_to_move_a_release(pusher: Pusher, target: RegistryReference, digest: str | None, context: Context) -> None:
    """`digest` is that of the image to come, where it is known yet."""
    current = None if is_candidate(target) else pusher.manifest_digest(target.selector)
    if current is None or current == digest or not list_referrers(pusher.transport, current)[0]:
        return
    from builder.release.attached import attached_evidence
    from builder.release.evidence import passes_the_gate

    if any(passes_the_gate(e.document, current) for e in attached_evidence(RegistryStore(target, context), current)):
        raise CheckFailed(
            f"{target} names {current}, which has passed the gate",
            hint="push to another tag; to replace a release, gate the new image and use `dayzero publish --force`",
        )
