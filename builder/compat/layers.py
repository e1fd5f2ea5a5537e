"""The released way to describe a layer, and to scan one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from builder.contents.patches import patches_item
from builder.contents.scripts import scripts_item
from builder.contents.serve_profiles import profiles_item
from builder.contents.tuned_table import table_item
from builder.image.layer_files import FileSwap, Item, record_of_items, swaps_in
from builder.image.scripts import current_scripts
from builder.oci.model import Descriptor, Image
from builder.oci.scan import ScannedLayer, has_scan, scanned_layer
from builder.patching.patched_tree import PatchedTree
from builder.sources.image_files import UPSTREAM_FILES
from builder.support.context import Context


@dataclass(frozen=True)
class Contents:
    """It iterates as the list of items that the functions of `builder.image` take."""

    patched: Mapping[str, PatchedTree]
    profiles: Mapping[str, Any]
    table: bytes | None = None
    origins: Mapping[str, Any] | None = None

    def __iter__(self) -> Iterator[Item]:
        yield patches_item(self.patched)
        yield profiles_item(self.profiles)
        yield scripts_item(current_scripts())
        yield table_item(self.table, self.origins)

    def swaps(self) -> list[FileSwap]:
        return swaps_in(self)

    def patch_list(self) -> list[dict[str, Any]]:
        return list(record_of_items(self)["patches"])


def is_scanned(layer: Descriptor, context: Context) -> bool:
    return has_scan(layer, context, UPSTREAM_FILES)


def scan_layer(image: Image, layer: Descriptor, context: Context) -> ScannedLayer:
    return scanned_layer(image, layer, context, UPSTREAM_FILES)
