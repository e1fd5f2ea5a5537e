"""[[files]] of a manifest: the workspace's files, by their place in the image."""

import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from msgspec import field

from builder.recipe.manifest import Manifest
from builder.recipe.sources.tree import EXECUTABLE, REGULAR, FileState
from builder.support.errors import BadInput
from builder.support.files import MB, read_limited
from builder.support.formats import Section, text

MAX_FILES = 20_000
MAX_TOTAL_SIZE = 512 * MB
_LEFT_OUT = (".git", "__pycache__", ".DS_Store")
_KERNEL_SOURCE = re.compile(r".*/(sglang|aiter)/.*\.(cuh?|h|hpp|cpp|cc|hip|inl)")
_TARGET = r"(/(?!\.\.?(/|$)|\.wh\.)[^/\x00-\x1f]{1,255}){1,100}/?"


class PlainFile(Section):
    source: Path = field(name="from")
    to: Annotated[str, text("an absolute path in the image", _TARGET)]


def _under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:
        raise BadInput(f"{folder} is a link to a folder above it", hint="remove the link")
    for child in sorted(folder.iterdir()):
        if child.name not in _LEFT_OUT:
            yield from _under(child, (*above, folder.resolve())) if child.is_dir() else [child]


def _places(entry: PlainFile, manifest: Path) -> Iterator[tuple[str, Path]]:
    if entry.source.is_dir():
        is_empty = True
        for file in _under(entry.source):
            is_empty = False
            yield posixpath.join(entry.to, file.relative_to(entry.source).as_posix()), file
        if is_empty:
            raise BadInput(f"{manifest}: files names {entry.source}, which holds no file", hint="remove the entry")
    else:
        yield entry.to + entry.source.name if entry.to.endswith("/") else entry.to, entry.source


def _state_of(file: Path, place: str, manifest: Path) -> FileState:
    if not file.is_file():
        raise BadInput(
            f"{manifest}: files names {file}, which is not a file", hint="give `from` from the manifest's folder"
        )
    if not re.fullmatch(_TARGET, place) or f"{place}/".startswith("/dayzero/"):
        raise BadInput(f"{manifest}: files cannot write {place!r}", hint="/dayzero and names with .wh. are taken")
    if _KERNEL_SOURCE.fullmatch(place):
        raise BadInput(
            f"{manifest}: files would replace the kernel source {place}, and leave its old builds in place",
            hint="make that change with a patch",
        )
    data = read_limited(file, MAX_TOTAL_SIZE)
    if data.startswith((b"#!", b"\xef\xbb\xbf#!")) and re.match(rb"\xef|[^\n]*\r", data):
        raise BadInput(f"{file} is a script that Linux cannot start", hint="save it with LF line endings and no BOM")
    return FileState(data, EXECUTABLE if os.stat(file).st_mode & 0o100 else REGULAR)


def sources_of(recipe: Manifest) -> dict[str, Path]:
    """For each place in the image, the workspace's file."""
    return dict(pair for entry in recipe.sections.get("files", ()) for pair in _places(entry, recipe.path))


def files_of(recipe: Manifest) -> dict[str, FileState]:
    """Links are followed, so the image holds what they lead to."""
    entries = recipe.sections.get("files", ())
    manifest = recipe.path
    files: dict[str, FileState] = {}
    size = 0
    for place, file in (pair for entry in entries for pair in _places(entry, manifest)):
        if place in files:
            raise BadInput(f"{manifest}: two entries of files write {place}", hint="keep one of them")
        files[place] = _state_of(file, place, manifest)
        size += len(files[place].data)
        if len(files) > MAX_FILES or size > MAX_TOTAL_SIZE:
            raise BadInput(
                f"{manifest}: files is over the limit of {MAX_FILES} files or {MAX_TOTAL_SIZE // MB} MB",
                hint="mount weights and data when the container starts",
            )
    for place in files:
        if clash := next((str(folder) for folder in Path(place).parents if str(folder) in files), None):
            raise BadInput(f"{manifest}: files makes {clash} both a file and a folder", hint="correct one `to`")
    return files
