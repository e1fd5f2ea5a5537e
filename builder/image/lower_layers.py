"""The layers between the base and the patches. They seldom change, so a registry or an engine has them already."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from builder.oci.layer import MAX_STORED_SIZE, LayerEntry, packed, write_tar
from builder.oci.model import Image, append_layer, digest_of
from builder.recipe.sources.image_files import LOWER_LAYERS_LABEL
from builder.recipe.sources.tree import FileState
from builder.support.cache import Cache
from builder.support.files import canonical_json, content_key, sha256
from builder.support.shorten import first_names

RECORDS_LABEL = "dayzero.contents"
_MAX_NAMED_IN_A_LABEL = 150
_MAX_SHOWN = 8


class LowerLayer(NamedTuple):
    entries: Sequence[LayerEntry]
    record: Mapping[str, Any]  # for the label; it must not depend on the machine
    summary: str
    details: Sequence[str] = ()
    warnings: Sequence[str] = ()


class PackedLayer(NamedTuple):
    blob: bytes
    diff_id: str


def some_of(names: Sequence[str]) -> str:
    return first_names(names, _MAX_SHOWN)


def hashes_for_a_label(files: Mapping[str, FileState | None]) -> dict[str, str]:
    hashes = {path: sha256(state.data) if state else "removed" for path, state in sorted(files.items())}
    return hashes if len(hashes) <= _MAX_NAMED_IN_A_LABEL else {f"{len(hashes)} files": content_key(hashes)}


def pack(entries: Sequence[LayerEntry], cache: Cache) -> PackedLayer:
    """A large layer is compressed once."""
    tar = write_tar(entries)
    diff_id = digest_of(tar)
    if len(tar) <= MAX_STORED_SIZE:
        return PackedLayer(packed(tar), diff_id)
    if (known := cache.recall("packed", diff_id[7:])) and (file := cache.find_blob(known)):
        return PackedLayer(file.read_bytes(), diff_id)
    blob = packed(tar)
    cache.add_blob(sha256(blob), [blob], "a layer")
    cache.remember("packed", diff_id[7:], sha256(blob))
    return PackedLayer(blob, diff_id)


def with_lower_layer(below: Image, name: str, layer: PackedLayer) -> Image:
    names = [*json.loads(below.labels.get(LOWER_LAYERS_LABEL, "[]")), name]
    labels = {LOWER_LAYERS_LABEL: canonical_json(names).decode()}
    return append_layer(below, *layer, labels=labels, env={}, comment=f"dayzero build: {name}")


def label_of_records(records: Mapping[str, Any]) -> dict[str, str]:
    return {RECORDS_LABEL: canonical_json(records).decode()} if records else {}
