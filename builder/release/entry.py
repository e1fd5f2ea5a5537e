"""`dayzero publish` and `dayzero promote`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from builder.image.build_records import image_to_use
from builder.image.latest_build import require_current_build
from builder.image.recorded import ImageRecord
from builder.oci.reference import parse_reference, parse_registry_reference
from builder.oci.stores import open_image
from builder.recipe.sources.opened_recipe import Recipe, open_recipe
from builder.release.cosign import Cosign
from builder.release.protection import CANDIDATE
from builder.release.publish import DEFAULT_TEMPLATE, Published, PublishOptions, publish, require_room
from builder.support.context import Context
from builder.support.errors import BadInput, CheckFailed


def signer_for(sign: bool, key: str | None, transparency_log: bool | None) -> Cosign | None:
    if transparency_log is False and not key:
        raise BadInput("--no-transparency-log goes with --key", hint="a keyless signature needs the log")
    return Cosign(key, transparency_log=transparency_log) if sign or key else None


def publish_image(
    target: str,
    image: Recipe | str,
    *,
    candidate: bool = False,
    tag_template: str = DEFAULT_TEMPLATE,
    force: bool = False,
    dry_run: bool = False,
    reports: Sequence[str | Path] = (),
    sign: bool = False,
    key: str | None = None,
    transparency_log: bool | None = None,
    manifest: str | Path | None = None,
    workspace: str | Path | None = None,
    context: Context | None = None,
) -> Published:
    """Push a recipe's latest build, or the image with this reference. Unless it is a candidate, it must have passed.

    `manifest` and `workspace` name the recipe with which an image that was built elsewhere is made again.
    """
    destination = parse_registry_reference(target)
    if destination.digest:
        raise BadInput(f"{destination} names a digest", hint="name a repository, with or without a tag")
    if isinstance(image, str):
        context = context or Context.from_environment()
        recorded = ImageRecord(open_image(parse_reference(image), context), image)
    else:
        require_current_build(image, to_publish=True)
        context = image.context
        recorded = ImageRecord(*image_to_use(image.manifest, None, image.context))
    signer = signer_for(sign, key, transparency_log)
    opener = partial(open_recipe, manifest, workspace=workspace, context=context)
    options = PublishOptions(tag_template, candidate, force, dry_run, list(map(Path, reports)), signer, opener)
    return publish(recorded, destination, options, context)


def publish_check(
    target: str,
    image: str,
    *,
    tag_template: str = DEFAULT_TEMPLATE,
    force: bool = False,
    key: str | None = None,
    context: Context | None = None,
) -> None:
    """Raises for what would stop a release even after a pass, such as the login or the tag. It stores nothing."""
    context = context or Context.from_environment()
    recorded = ImageRecord(open_image(parse_reference(image), context), image)
    options = PublishOptions(tag_template, force=force, signer=signer_for(False, key, None))
    require_room(recorded, parse_registry_reference(target), options, context)


def promote(
    candidate: str,
    *,
    tag: str | None = None,
    tag_template: str = DEFAULT_TEMPLATE,
    force: bool = False,
    dry_run: bool = False,
    reports: Sequence[str | Path] = (),
    sign: bool = False,
    key: str | None = None,
    transparency_log: bool | None = None,
    manifest: str | Path | None = None,
    workspace: str | Path | None = None,
    context: Context | None = None,
) -> Published:
    """Give a published candidate its release tag, if its reports show all that it needs."""
    context = context or Context.from_environment()
    source = parse_registry_reference(candidate)
    recorded = ImageRecord(open_image(source, context), candidate).require_ours()
    if recorded.label("kind") != "complete":
        raise CheckFailed(
            f"{source} is a {recorded.label('kind')} image, which cannot be released", hint="publish a complete build"
        )
    tag = tag or (source.tag and source.tag.removesuffix(f"-{CANDIDATE}"))
    signer = signer_for(sign, key, transparency_log)
    opener = partial(open_recipe, manifest, workspace=workspace, context=context)
    options = PublishOptions(tag_template, False, force, dry_run, list(map(Path, reports)), signer, opener)
    return publish(recorded, replace(source, tag=tag, digest=None), options, context)
