"""Making an image's layer again from upstream's sources and what the image records."""

import io
import tarfile
from collections.abc import Iterator

from builder.image.contents.image_recipe import recipe_in, sound_record
from builder.image.contents.layer_kind import layer_kinds
from builder.image.layer_files import layer_entries
from builder.image.recorded import ImageRecord, files_in
from builder.image.scripts import SCRIPT_PATHS, is_known
from builder.oci.layer import gzip_stored, packed, write_tar
from builder.oci.model import Image, digest_of
from builder.recipe.sources.inputs import Inputs
from builder.support.errors import BadInput, CheckFailed, Unavailable
from builder.support.shorten import first_names
from builder.support.verdicts import Check

_SHOWN_FILES = 5


def rebuild_layer(recorded: ImageRecord, inputs: Inputs, notes: list[str]) -> bytes:
    """The layer's tar."""
    with sound_record(recorded):
        items = [kind.remake(record, recorded, inputs, notes) for kind, record in recipe_in(recorded)]
        empties_caches = "empties_caches" in recorded.document("contents.json")
        return write_tar(layer_entries(items, recorded.survey, empties_caches=empties_caches))


def files_that_differ(recorded: ImageRecord, rebuilt: bytes) -> list[str]:
    with tarfile.open(fileobj=io.BytesIO(rebuilt)) as archive:
        ours = files_in(archive)
        theirs = recorded.files
    return sorted(path for path in ours.keys() | theirs.keys() if ours.get(path) != theirs.get(path))


def rebuild_lower_layers(recorded: ImageRecord, inputs: Inputs, notes: list[str]) -> Iterator[tuple[str, bytes]]:
    """The name and the tar of each, lowest first. The base's layers are read for that."""
    kinds = {kind.name: kind for kind in layer_kinds()}
    if unknown := [name for name in recorded.lower_layers if name not in kinds]:
        raise Unavailable(f"its layer of {unknown[0]} is of a kind that this dayzero does not know")
    for place, name in enumerate(recorded.lower_layers, recorded.base_layer_count):
        with sound_record(recorded):
            entries = kinds[name].remake_layer(
                kinds[name].read(recorded) or {}, recorded.up_to(place), recorded, inputs, notes
            )
        yield name, write_tar(entries)


def _is_layer(image: Image, place: int, tar: bytes) -> bool:
    """An engine gives layers back unpacked, and a large one of an earlier dayzero is not compressed."""
    blobs = (digest_of(pack(tar)) for pack in (bytes, gzip_stored, packed))
    return digest_of(tar) == image.diff_ids[place] and image.layers[place].digest in blobs


def check_layer(recorded: ImageRecord, inputs: Inputs) -> Check:
    if not recorded.has_layer:
        return Check("layer", "not-run", "a source build is not reproducible")
    notes: list[str] = []
    try:
        for place, (name, lower) in enumerate(rebuild_lower_layers(recorded, inputs, notes), recorded.base_layer_count):
            if not _is_layer(recorded.image, place, lower):
                return Check("layer", "fail", f"its layer of {name} is not what its record and sources make")
            notes.append(f"its layer of {name} is the same")
        tar = rebuild_layer(recorded, inputs, notes)
    except Unavailable as error:
        return Check("layer", "not-run", error.message)
    except (CheckFailed, BadInput) as error:
        return Check("layer", "fail", error.message)
    image = recorded.image
    if _is_layer(image, -1, tar):
        return Check("layer", "pass", "; ".join([f"rebuilt as {image.layers[-1].digest}", *notes]))
    rebuilt = digest_of(packed(tar))
    paths = files_that_differ(recorded, tar)
    if not is_known(version := recorded.scripts_version) and paths and set(paths) <= set(SCRIPT_PATHS):
        return Check("layer", "not-run", f"its scripts are of version {version}, which this dayzero does not know")
    shown = first_names(paths, _SHOWN_FILES)
    notes.insert(0, f"it differs in {shown or 'owners, modes, links or packing'}")
    return Check(
        "layer", "fail", "; ".join([f"rebuilt as {rebuilt}, but the image has {image.layers[-1].digest}", *notes])
    )
