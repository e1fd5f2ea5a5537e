"""Whether a published image is a release, by its tag and by all the reports that can be seen from here."""

from dataclasses import replace

from builder.image.recorded import ImageRecord
from builder.image.requirements.from_image import requirements_of
from builder.oci.reference import RegistryReference
from builder.release.attached import Evidence, reports_among
from builder.release.protection import is_candidate
from builder.release.status import ReleaseStatus, release_status
from builder.support.cache import Cache
from builder.support.reports import local_reports


def promises_nothing(recorded: ImageRecord, reference: RegistryReference) -> bool:
    """Whether its tag marks it as a candidate or as incomplete."""
    kind = recorded.label("kind")
    return is_candidate(reference) or (kind != "complete" and str(reference.tag).endswith(f"-{kind}"))


def has_a_release_tag(recorded: ImageRecord, reference: RegistryReference) -> bool:
    return bool(reference.tag) and not promises_nothing(recorded, reference)


def published_status(
    recorded: ImageRecord, reference: RegistryReference, trusted: list[Evidence], attached: list[Evidence], cache: Cache
) -> ReleaseStatus:
    """Only trusted evidence can show a pass. A failure counts whoever reported it, this machine included."""
    digest = recorded.image.digest
    requirements = requirements_of(recorded)
    shown = reports_among(trusted)
    status = release_status(requirements, digest, shown, is_released=has_a_release_tag(recorded, reference))
    known = release_status(requirements, digest, [*shown, *local_reports(digest, cache)], reports_among(attached))
    return replace(status, failures={**known.failures, **status.failures})
