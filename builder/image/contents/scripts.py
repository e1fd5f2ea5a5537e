"""dayzero's own scripts. An image records only their version."""

from collections.abc import Mapping
from pathlib import Path

from builder.image.contents.kind import BuildInputs, ContentKind, Identity
from builder.image.layer_files import ContentItem
from builder.image.recorded import ImageRecord
from builder.image.scripts import current_scripts, scripts_of
from builder.oci.layer import LayerEntry
from builder.recipe.manifest import Manifest
from builder.recipe.sources.inputs import Inputs


def scripts_item(scripts: Mapping[str, bytes]) -> ContentItem:
    return ContentItem(files=[LayerEntry(path, data=data, mode=0o755) for path, data in scripts.items()])


class Scripts(ContentKind[str]):
    def item(self, build_inputs: BuildInputs) -> ContentItem:
        return scripts_item(current_scripts())

    def read(self, recorded: ImageRecord) -> str:
        return recorded.scripts_version

    def remake(self, record: str, recorded: ImageRecord, inputs: Inputs, notes: list[str]) -> ContentItem:
        return scripts_item(scripts_of(record, recorded.files))

    def identity(self, record: str) -> Identity:
        return {"scripts": {"version": record}}

    def restore(self, record: str, manifest: Manifest, folder: Path) -> Manifest:
        return manifest  # a candidate is built with today's
