"""Making an image's layer again from upstream's sources and what the image records."""

import io
import tarfile

from builder.contents.image_recipe import recipe_in, sound_record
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
