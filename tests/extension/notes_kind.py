"""A content kind in one file: a note of the workspace, put into the sglang package."""

from dataclasses import replace
from pathlib import Path

from builder.image.contents.kind import ContentKind
from builder.image.layer_files import ContentItem, FileSwap
from builder.recipe.sources.tree import FileState
from builder.support.files import write_atomic
from builder.support.formats import Section


class NoteSettings(Section):
    file: Path


class Note(ContentKind):
    settings = NoteSettings

    def _item(self, text):
        return ContentItem(
            swaps=[FileSwap("sglang/NOTE.txt", None, FileState(text.encode()))], record={self.name: text}
        )

    def item(self, build_inputs):
        settings = build_inputs.inputs.manifest.sections.get(self.name)
        return self._item(settings.file.read_text()) if settings else None

    def remake(self, record, recorded, inputs, notes):
        return self._item(record)

    def identity(self, record):
        return {self.name: {"text": record}}

    def restore(self, record, manifest, folder):
        write_atomic(folder / "note.txt", record.encode())
        return replace(manifest, sections={**manifest.sections, self.name: NoteSettings(folder / "note.txt")})
