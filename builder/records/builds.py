"""Build records in the cache, by image digest, and each manifest's latest."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from builder.errors import BadInput
from builder.oci.model import Image, hex_of
from builder.oci.reference import parse_reference
from builder.oci.stores import open_image
from builder.recipe.manifest import Manifest, Served
from builder.support.cache import Cache
from builder.support.context import Context
from builder.support.files import content_key, read_versioned_json, readable_json, write_atomic
from builder.support.formats import as_stored

BUILD_RECORD_FORMAT = 1
KIND_LABEL = "dayzero.kind"
_REBUILD = "run: dayzero build"


def _latest_name(manifest: Manifest) -> str:
    return f"latest-{content_key(str(manifest.path))}"


def keep_record(record: Mapping[str, Any], manifest: Manifest, cache: Cache) -> None:
    for name in filter(None, (record["digest"] and hex_of(record["digest"]), _latest_name(manifest))):
        write_atomic(cache.root / "builds" / f"{name}.json", readable_json(record))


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


def latest_record(manifest: Manifest, cache: Cache) -> dict[str, Any]:
    record = _read(_latest_name(manifest), cache)
    if record is None:
        raise BadInput(
            f"{manifest.name} has not been built on this machine",
            hint=f"{_REBUILD}, or name an image with --image",
        )
    return record


def image_to_use(
    manifest: Served, ref: str | None, context: Context, *, prefer_pushed: bool = False
) -> tuple[Image, str]:
    """The image and its reference."""
    if ref is None:
        if not isinstance(manifest, Manifest):
            raise BadInput("no image is named", hint="name one with --image")
        record = latest_record(manifest, context.cache)
        layout = record["layout"] and f"oci:{record['layout']}:{record['tag']}"
        pushed = record["pushed"] and f"{record['pushed']}@{record['digest']}"
        ref = (pushed or layout) if prefer_pushed else (layout or pushed)
        if ref is None:
            loaded = f", or pass --image docker-daemon:{record['loaded']}" if record["loaded"] else ""
            raise BadInput(
                "the latest build is only in an engine, where it has no digest",
                hint=f"build it with --out or --push{loaded}",
            )
    return open_image(parse_reference(ref), context), ref


def runnable_image(
    manifest: Served, ref: str | None, context: Context, prefer_pushed: bool = False
) -> tuple[Image, str]:
    image, ref = image_to_use(manifest, ref, context, prefer_pushed=prefer_pushed)
    if image.labels.get(KIND_LABEL) == "layer-only":
        raise BadInput(
            f"{ref} is a layer-only image, which cannot run", hint="run `dayzero build` where the base is in reach"
        )
    return image, ref
