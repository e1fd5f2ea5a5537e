"""Build records in the cache, by image digest, and each manifest's latest."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from builder.image.labels import KIND_LABEL
from builder.oci.model import Image
from builder.oci.reference import parse_reference
from builder.oci.stores import open_image
from builder.recipe.manifest import Manifest, ServingRecipe
from builder.support.cache import Cache
from builder.support.context import Context
from builder.support.errors import BadInput
from builder.support.files import content_key, hex_of, read_versioned_json, readable_json, write_atomic
from builder.support.formats import as_stored

BUILD_RECORD_FORMAT = 1
_REBUILD = "run: dayzero build"


def _latest_name(manifest: Manifest) -> str:
    return f"latest-{content_key(str(manifest.path))}"


def keep_record(record: Mapping[str, Any], cache: Cache) -> None:
    if record["digest"]:
        write_atomic(cache.root / "builds" / f"{hex_of(record['digest'])}.json", readable_json(record))


def keep_as_latest(record: Mapping[str, Any], manifest: Manifest, cache: Cache) -> None:
    write_atomic(cache.root / "builds" / f"{_latest_name(manifest)}.json", readable_json(record))


class _Whereabouts(Struct):
    """The keys of a build record by which its image is found."""

    digest: str | None
    tag: str
    layout: str | None
    pushed: str | None
    loaded: str | None


def _read(name: str, cache: Cache) -> dict[str, Any] | None:
    path = cache.root / "builds" / f"{name}.json"
    if not path.is_file():
        return None
    record = read_versioned_json(path, newest=BUILD_RECORD_FORMAT, hint=_REBUILD)
    as_stored(record, _Whereabouts, path, _REBUILD)
    return record


def record_of(digest: str, cache: Cache) -> dict[str, Any] | None:
    return _read(hex_of(digest), cache)


def find_latest_record(manifest: Manifest, cache: Cache) -> dict[str, Any] | None:
    return _read(_latest_name(manifest), cache)


def latest_record(manifest: Manifest, cache: Cache) -> dict[str, Any]:
    record = find_latest_record(manifest, cache)
    if record is None:
        raise BadInput(
            f"{manifest.name} has not been built on this machine",
            hint=f"{_REBUILD}, or name an image with --image",
        )
    return record


def reference_in(record: Mapping[str, Any], *, prefer_pushed: bool = False) -> str | None:
    layout = f"oci:{record['layout']}:{record['tag']}" if record["layout"] else None
    pushed = f"{record['pushed']}@{record['digest']}" if record["pushed"] else None
    return (pushed or layout) if prefer_pushed else (layout or pushed)


def image_to_use(
    manifest: ServingRecipe, ref: str | None, context: Context, *, prefer_pushed: bool = False
) -> tuple[Image, str]:
    """The image and its reference."""
    if ref is not None:
        return open_image(parse_reference(ref), context), ref
    if not isinstance(manifest, Manifest):
        raise BadInput("no image is named", hint="name one with --image")
    record = latest_record(manifest, context.cache)
    ref = reference_in(record, prefer_pushed=prefer_pushed)
    if ref is None:
        loaded = f", or pass --image docker-daemon:{record['loaded']}" if record["loaded"] else ""
        raise BadInput(
            "the latest build is only in an engine, where it has no digest",
            hint=f"build it with --out or --push{loaded}",
        )
    image = open_image(parse_reference(ref), context)
    # With both --out and --push, a source build's digest is the registry's.
    if image.digest != record["digest"] and not (record.get("method") == "source" and record["pushed"]):
        raise BadInput(f"{ref} no longer holds the latest build of {manifest.name}", hint=_REBUILD)
    return image, ref


def runnable_image(
    manifest: ServingRecipe, ref: str | None, context: Context, prefer_pushed: bool = False
) -> tuple[Image, str]:
    image, ref = image_to_use(manifest, ref, context, prefer_pushed=prefer_pushed)
    if image.labels.get(KIND_LABEL) == "layer-only":
        raise BadInput(
            f"{ref} is a layer-only image, which cannot run", hint="run `dayzero build` where the base is in reach"
        )
    return image, ref
