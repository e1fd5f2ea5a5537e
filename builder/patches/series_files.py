"""Planning the files of a series folder after patches were refreshed, added or retired."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from builder.patches.model import Patch
from builder.patches.series import QUILT_FILE, RETIRED_FOLDER, Series, quilt_entry
from builder.support.files import decode_verbatim, encode_verbatim

FileChanges = dict[Path, bytes | None]


def retire(patch: Patch, folder: Path, evidence: str) -> FileChanges:
    """Park the patch, with the reason above it. Subfolders are no part of the series."""
    target = folder / RETIRED_FOLDER / patch.name
    while target.exists():
        target = target.with_name(f"{target.stem}-again{target.suffix}")
    return {target: f"Retired: {' '.join(evidence.split())}\n\n".encode() + patch.text}


def quilt_without(series: Series, names: set[str]) -> bytes:
    lines = decode_verbatim((series.folder / QUILT_FILE).read_bytes()).splitlines(keepends=True)
    return encode_verbatim("".join(line for line in lines if Path(quilt_entry(line)[0]).name not in names))


def quilt_in_order(series: Series, names: Sequence[str]) -> bytes:
    """Each entry keeps its options and the comments above it."""
    blocks: dict[str, str] = {}
    pending = ""
    for line in decode_verbatim((series.folder / QUILT_FILE).read_bytes()).splitlines():
        pending += f"{line}\n"
        if name := quilt_entry(line)[0]:
            blocks[Path(name).name] = pending
            pending = ""
    return encode_verbatim("".join(blocks.get(name, f"{name}\n") for name in names) + pending)


def after_rebase(
    series: Series, folder: Path, refreshed: Mapping[str, bytes], retired: Mapping[str, str]
) -> FileChanges:
    """`folder` is the series' own, or a new one that takes a copy while the old series stays as it is."""
    is_copy = folder != series.folder
    files: FileChanges = {}
    for patch in series.patches:
        target = folder / patch.path.relative_to(series.folder)
        if patch.name in retired:
            files |= retire(patch, folder, retired[patch.name]) | ({} if is_copy else {target: None})
        elif patch.name in refreshed or is_copy:
            files[target] = refreshed.get(patch.name) or patch.path.read_bytes()
    if (series.folder / QUILT_FILE).is_file() and (retired or is_copy):
        files[folder / QUILT_FILE] = quilt_without(series, set(retired))
    return files
