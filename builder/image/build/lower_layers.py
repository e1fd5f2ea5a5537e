"""The build's stage that lays packages, overlays and files on the base."""

from typing import Any, NamedTuple

from builder.image.build.results import Build
from builder.image.contents.layer_kind import LayerKind, layer_kinds
from builder.image.lower_layers import Laid, Packed, pack, with_lower_layer
from builder.image.secret_check import refuse_secrets
from builder.oci.model import Image
from builder.recipe.manifest import Manifest
from builder.recipe.sources.inputs import Inputs
from builder.support.files import code_hash, content_key, human_size, sha256


class Foundation(NamedTuple):
    image: Image  # the base, with our lower layers
    records: dict[str, Any]


def wanted_layers(manifest: Manifest) -> list[LayerKind]:
    return [kind for kind in layer_kinds() if kind.is_wanted(manifest)]


def _laid(kind: LayerKind, below: Image, inputs: Inputs) -> tuple[Laid, Packed | None]:
    cache = inputs.context.cache
    made_of = kind.made_of(inputs)
    key = made_of and content_key(
        kind.name, below.digest, made_of, code_hash("image", "image/contents", "recipe/sources", "oci", "support")
    )
    if key and (known := cache.recall("lower-layer", str(key))):
        blob, diff_id, *rest = known
        if not blob:
            return Laid((), *rest), None
        if file := cache.find_blob(blob):
            return Laid((), *rest), Packed(file.read_bytes(), diff_id)
    with inputs.context.progress.task(f"making the layer of {kind.name}"):
        laid = kind.lay(below, inputs)
        refuse_secrets(kind.unpublished_files(laid, inputs), inputs)
        layer = pack(laid.entries, cache) if laid.entries else None
    if key:
        blob = layer and cache.add_blob(sha256(layer.blob), [layer.blob], kind.name).name
        cache.remember("lower-layer", str(key), [blob, layer and layer.diff_id, *laid[1:]])
    return laid, layer


def lay_foundation(inputs: Inputs, build: Build) -> Foundation:
    image = inputs.image()
    records = {}
    for kind in wanted_layers(inputs.manifest):
        laid, layer = _laid(kind, image, inputs)
        records[kind.name] = laid.record
        image = with_lower_layer(image, kind.name, layer) if layer else image
        summary = laid.summary + (f"; a layer of {human_size(len(layer.blob))}" if layer else "")
        build.add(kind.title, "warning" if laid.warnings else "ok", summary, *laid.details, *laid.warnings)
    if records:
        build.facts["contents"] = records
    return Foundation(image, records)
