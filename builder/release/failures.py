"""Attaching an image's failures wherever it is published, so that no other machine releases it on an earlier pass."""

from collections.abc import Iterable
from typing import Any

from builder.image.labels import KIND_LABEL
from builder.image.recorded import ImageRecord
from builder.image.requirements.from_image import requirements_of
from builder.image.requirements.record import ReleaseRequirements
from builder.oci.model import Image
from builder.oci.push_records import push_record_path, repositories_of
from builder.oci.reference import RegistryReference
from builder.release.attached import FailureDelivery, report_attachment
from builder.release.runs import run_of
from builder.release.status import release_status
from builder.support.context import Context
from builder.support.errors import DayzeroError
from builder.support.reports import local_reports


def _failing_reports(requirements: ReleaseRequirements, digest: str, context: Context) -> list[dict[str, Any]]:
    """Nothing, if later runs on this machine have resolved every failure."""
    reports = local_reports(digest, context.cache)
    unresolved = release_status(requirements, digest, reports).failures
    if not unresolved:
        return []
    failing = [report for report in reports if report["kind"] == "smoke" and run_of(report, requirements).failed]
    if any(floor.check in unresolved for floor in requirements.accuracy):  # it is the mean of them all that fails
        failing += [report for report in reports if report["kind"] == "eval"]
    return failing


def _advice(repository: RegistryReference, image: Image, error: DayzeroError, context: Context) -> str:
    advice = (
        f"the failure is NOT attached in {repository.name}, so another machine could release the image: "
        f"{error.message}. To attach it, run with a login that can write there: "
        f"dayzero publish {repository.name} --image {repository} --candidate (on another machine, add --report FILE)"
    )
    record = push_record_path(image.digest, repository, context.cache)
    return f"{advice}. If that repository is gone, delete {record}" if record.exists() else advice


def attach_failures(image: Image, context: Context, also: Iterable[RegistryReference] = ()) -> FailureDelivery:
    """`also` are repositories that may hold the image, beside those that this machine knows of."""
    repositories = [*repositories_of(image, context.cache), *(each.pinned(image.digest) for each in also)]
    if KIND_LABEL not in image.labels or not repositories:
        return FailureDelivery()
    reports = _failing_reports(requirements_of(ImageRecord(image, image.digest)), image.digest, context)
    if not reports:
        return FailureDelivery()
    from builder.oci.push import Pusher
    from builder.oci.referrers import attach

    attached_to = []
    not_attached = []
    for repository in dict.fromkeys(repositories):
        try:
            pusher = Pusher(repository, context)
            if pusher.manifest_digest(image.digest):
                attach(pusher, image.descriptor, list(map(report_attachment, reports)))
                attached_to.append(repository.name)
        except DayzeroError as error:
            not_attached.append(_advice(repository, image, error, context))
    return FailureDelivery(tuple(attached_to), tuple(not_attached))
