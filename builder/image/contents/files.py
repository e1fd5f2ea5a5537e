"""[[files]]: files of the workspace, anywhere in the image."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from builder.image.changes import bytecode_folders, entries_for, real_path
from builder.image.contents.kind import Identity
from builder.image.contents.layer_kind import LayerKind, LayerRecord
from builder.image.lower_layers import LowerLayer, hashes_for_a_label, some_of
from builder.image.recorded import ImageRecord
from builder.image.secret_check import NamedFile
from builder.oci.layer import WHITEOUT, LayerEntry
from builder.oci.model import Image
from builder.recipe.manifest import Manifest
from builder.recipe.sources.image_files import ImageFilesystem
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.plain_files import PlainFile, files_of
from builder.recipe.sources.tree import EXECUTABLE, REGULAR, FileState, write_state
from builder.support.errors import BadInput
from builder.support.files import sha256, stays_inside


def _placed(files: Mapping[str, FileState], below: Image, inputs: Inputs) -> LowerLayer:
    filesystem = ImageFilesystem(below, inputs.context, whole=True)
    changes = {real_path(filesystem, path): state for path, state in files.items()}
    filesystem.take_in([*changes, *bytecode_folders(changes)])
    there = {path: node for path in changes if (node := filesystem.find(path, follow=False))}
    if folders := [path for path, node in there.items() if node.is_folder]:
        raise BadInput(
            f"{inputs.manifest.path}: files would write a file at {folders[0]}, which is a folder in the base",
            hint="end `to` with a / to put the file into it",
        )
    details = [some_of(sorted(changes)), *([f"in the place of the base's: {some_of(sorted(there))}"] if there else [])]
    return LowerLayer(
        entries_for(changes, filesystem), {"files": hashes_for_a_label(changes)}, f"{len(files)} placed", details
    )


def _held_by(recorded: ImageRecord, name: str) -> dict[str, FileState]:
    entries = recorded.lower_entries(name) if name in recorded.lower_layers else []
    files = (entry for entry in entries if entry.kind == "file" and f"/{WHITEOUT}" not in entry.path)
    return {entry.path: FileState(entry.data, EXECUTABLE if entry.mode & 0o100 else REGULAR) for entry in files}


class PlainFiles(LayerKind):
    settings = list[PlainFile]
    in_labels = ("files",)
    title = "files"

    def is_wanted(self, manifest: Manifest) -> bool:
        return bool(manifest.sections.get(self.name))

    def make_layer(self, below: Image, inputs: Inputs) -> LowerLayer:
        return _placed(files_of(inputs.manifest), below, inputs)

    def unpublished_files(self, layer: LowerLayer, inputs: Inputs) -> Iterable[NamedFile]:
        return ()  # a build checks them at its start, under their names in the workspace

    def read(self, recorded: ImageRecord) -> LayerRecord | None:
        record = super().read(recorded)
        return record and {**record, "contents": lambda: _held_by(recorded, self.name)}

    def remake_layer(
        self, record: LayerRecord, below: Image, recorded: ImageRecord, inputs: Inputs, notes: list[str]
    ) -> Sequence[LayerEntry]:
        if (
            self.is_wanted(inputs.manifest)
            and (own := self.make_layer(below, inputs)).record["files"] == record["files"]
        ):
            return own.entries
        notes.append("its files were not made again, and are taken from the image: they are not this workspace's")
        held = _placed(record["contents"](), below, inputs)
        return held.entries if held.record["files"] == record["files"] else []

    def fingerprint(self, inputs: Inputs) -> object:
        return {path: (sha256(state.data), state.mode) for path, state in files_of(inputs.manifest).items()}

    def identity(self, record: LayerRecord) -> Identity:
        return {"files": dict(record["files"])}

    def components(self, record: LayerRecord) -> list[dict[str, Any]]:
        hashes = {path: sha256(state.data) for path, state in record["contents"]().items()} or record["files"]
        return [{"type": "file", "name": p, "hashes": [{"alg": "SHA-256", "content": h}]} for p, h in hashes.items()]

    def restore(self, record: LayerRecord, manifest: Manifest, folder: Path) -> Manifest:
        files = {path: state for path, state in record["contents"]().items() if stays_inside(path[1:])}
        for path, state in files.items():
            write_state(folder / self.name / path[1:], state)
        entries = [PlainFile(folder / self.name / path[1:], path) for path in files]
        return replace(manifest, sections={**manifest.sections, self.name: entries})
