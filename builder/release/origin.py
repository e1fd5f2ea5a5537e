"""Whether dayzero built an image. Labels are anyone's text, so they alone earn no provenance."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from builder.image.build_records import record_of
from builder.image.labels import BASE_DIGEST_LABEL
from builder.image.recorded import ImageRecord
from builder.recipe.sources.opened_recipe import Recipe
from builder.release.attached import PROVENANCE_TYPE, Evidence
from builder.release.base_checks import BaseDocuments, base_at_hand, check_base, check_config, find_base
from builder.release.rebuilt_layer import check_layer
from builder.support.context import Context
from builder.support.errors import BadInput, CheckFailed
from builder.support.verdicts import Check


class Origin(NamedTuple):
    base: BaseDocuments
    doubt: str | None = None  # why it cannot be told that dayzero built the image


def _refuse_if_altered(recorded: ImageRecord, checks: Sequence[Check]) -> None:
    if failed := [f"{check.name}: {check.detail}" for check in checks if check.result == "fail"]:
        raise CheckFailed(
            f"{recorded.name} is not the image that dayzero built",
            details=failed,
            hint="make the change in the manifest, and build again",
        )


def origin_of(
    recorded: ImageRecord, evidence: Sequence[Evidence], open_recipe: Callable[[], Recipe], context: Context
) -> Origin:
    """It is ours if it was built here, has provenance already, or can be made again. An altered one is refused."""
    base = base_at_hand(recorded, evidence, context)
    if record_of(recorded.image.digest, context.cache):
        return Origin(base)
    _refuse_if_altered(recorded, [check_config(recorded, base, {})])
    if any(each.artifact_type == PROVENANCE_TYPE for each in evidence):
        return Origin(base)
    try:
        recipe = open_recipe()
    except BadInput as error:
        return Origin(base, error.message)
    base = find_base(recorded, evidence, recipe.manifest, context)
    checks = [check_config(recorded, base, recipe.manifest.env), check_layer(recorded, recipe.inputs)]
    if recorded.has_layer and BASE_DIGEST_LABEL in recorded.image.labels:
        checks.append(check_base(recorded, base))
    _refuse_if_altered(recorded, checks)
    return Origin(base, next((check.detail for check in checks if check.result == "not-run"), None))
