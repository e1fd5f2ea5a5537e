"""The build's stage that lays packages, overlays, files and kernels on the base."""

from typing import Any, NamedTuple

from builder.image.build.results import Build
from builder.image.contents.layer_kind import LayerKind, layer_kinds
from builder.image.lower_layers import LowerLayer, PackedLayer, pack, with_lower_layer
from builder.image.secret_check import refuse_secrets
from builder.oci.model import Image
from builder.recipe.manifest import Manifest
from builder.recipe.sources.inputs import Inputs
from builder.support.files import code_hash, content_key, human_size, sha256


class LowerLayers(NamedTuple):
    image: Image  # the base, with our lower layers
    records: dict[str, Any]


def wanted_layers(manifest: Manifest) -> list[LayerKind]:
    return [kind for kind in layer_kinds() if kind.is_wanted(manifest)]


def _layer(kind: LayerKind, below: Image, inputs: Inputs) -> tuple[LowerLayer, PackedLayer | None]:
    cache = inputs.context.cache
    cache_key = kind.cache_key(inputs)
    key = cache_key and content_key(
        kind.name, below.digest, cache_key, code_hash("image", "image/contents", "recipe/sources", "oci", "support")
    )
    if key and (known := cache.recall("lower-layer", str(key))):
        blob, diff_id, *rest = known
        if not blob:
            return LowerLayer((), *rest), None
        if file := cache.find_blob(blob):
            return LowerLayer((), *rest), PackedLayer(file.read_bytes(), diff_id)
    with inputs.context.progress.task(f"making the layer of {kind.name}"):
        layer = kind.make_layer(below, inputs)
        refuse_secrets(kind.unpublished_files(layer, inputs), inputs)
        packed = pack(layer.entries, cache) if layer.entries else None
    if key:
        blob = packed and cache.add_blob(sha256(packed.blob), [packed.blob], kind.name).name
        cache.remember("lower-layer", str(key), [blob, packed and packed.diff_id, *layer[1:]])
    return layer, packed


def with_layer_of(kind: LayerKind, made_from: Image, lower: LowerLayers, inputs: Inputs, build: Build) -> LowerLayers:
    layer, packed = _layer(kind, made_from, inputs)
    image = lower.image
    summary = layer.summary
    if packed:
        image = with_lower_layer(image, kind.name, packed)
        summary += f"; a layer of {human_size(len(packed.blob))}"
    build.add(kind.title, "warning" if layer.warnings else "ok", summary, *layer.details, *layer.warnings)
    records = {**lower.records, kind.name: layer.record}
    build.facts["contents"] = records
    return LowerLayers(image, records)


def build_lower_layers(inputs: Inputs, build: Build) -> LowerLayers:
    lower = LowerLayers(inputs.image(), {})
    for kind in wanted_layers(inputs.manifest):
        if not kind.is_made_from_the_image:
            lower = with_layer_of(kind, lower.image, lower, inputs, build)
    return lower
