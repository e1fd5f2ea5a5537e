"""Making an image's layer again from upstream's sources and what the image records."""

import io
import tarfile
from collections.abc import Iterator

from builder.contents.image_recipe import recipe_in, sound_record
from builder.contents.layer_kind import layer_kinds
from builder.errors import Unavailable
from builder.image.layer_files import layer_entries
from builder.image.recorded import Recorded, files_in
from builder.oci.layer import write_tar
from builder.sources.inputs import Inputs


def rebuild_layer(recorded: Recorded, inputs: Inputs, notes: list[str]) -> bytes:
    """The layer's tar."""
    with sound_record(recorded):
        items = [kind.remake(record, recorded, inputs, notes) for kind, record in recipe_in(recorded)]
        empties_caches = "empties_caches" in recorded.document("contents.json")
        return write_tar(layer_entries(items, recorded.survey, empties_caches=empties_caches))


def files_that_differ(recorded: Recorded, rebuilt: bytes) -> list[str]:
    with tarfile.open(fileobj=io.BytesIO(rebuilt)) as archive:
        ours, theirs = files_in(archive), recorded.files
    return sorted(path for path in ours.keys() | theirs.keys() if ours.get(path) != theirs.get(path))


def rebuild_lower_layers(recorded: Recorded, inputs: Inputs, notes: list[str]) -> Iterator[tuple[str, bytes]]:
    """The name and the tar of each, lowest first. The base's layers are read for that."""
    kinds = {kind.name: kind for kind in layer_kinds()}
    if unknown := [name for name in recorded.lower_layers if name not in kinds]:
        raise Unavailable(f"its layer of {unknown[0]} is of a kind that this dayzero does not know")
    for place, name in enumerate(recorded.lower_layers, recorded.base_layer_count):
        with sound_record(recorded):
            entries = kinds[name].lay_again(
                kinds[name].read(recorded) or {}, recorded.up_to(place), recorded, inputs, notes
            )
        yield name, write_tar(entries)
