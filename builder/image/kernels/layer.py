"""The layer of kernels: the caches' files, the script that makes a Python find them, and their record."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from builder.image.changes import entries_for
from builder.image.kernels.files import kernels_in
from builder.image.kernels.made_for import MadeFor
from builder.image.recorded import ImageRecord
from builder.oci.layer import LayerEntry
from builder.oci.model import Image
from builder.recipe.kernels_section import KERNELS
from builder.recipe.sources.image_files import ImageFilesystem
from builder.recipe.sources.tree import FileState
from builder.runners import kernel_folders
from builder.runners.kernel_folders import BAKED, MODULE
from builder.support.context import Context
from builder.support.errors import CheckFailed
from builder.support.files import content_key, sha256
from builder.support.formats import as_stored

KERNELS_FORMAT = 1
# The hash of each kernel_folders.py that was released. None is ever removed: published images hold it.
RELEASED_SCRIPTS = ("eae375f099070ee9b444030d277b1499ca92ecc4d61919f55607c21d122159e9",)
_PTH = f"import {MODULE}; {MODULE}.install()\n".encode()


class KernelsRecord(Struct):
    made_for: MadeFor
    ahead_of_time: list[str]
    captured: str | None  # the hash of the capture, if it is in the layer
    profiles: dict[str, str]  # those that the capture served, as it hashes them
    left_out: str | None  # why the recipe's capture is not in the layer
    site: str | None  # where the script is
    counts: dict[str, int]  # of kernels, by cache
    hashes: dict[str, str]  # of the files, by cache
    format: int = KERNELS_FORMAT

    def to_json(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "KernelsRecord":
        return as_stored(value, cls, "the image's record of its kernels", "build the image again")


def record_in(recorded: ImageRecord) -> KernelsRecord | None:
    stored = recorded.records.get(KERNELS)
    return KernelsRecord.from_json(stored) if stored else None


def counts_of(files: Mapping[str, bytes]) -> dict[str, int]:
    return dict(Counter(kernel.cache for kernel in kernels_in(files)))


def hashes_of(files: Mapping[str, bytes]) -> dict[str, str]:
    by_cache: dict[str, dict[str, str]] = {}
    for path, data in files.items():
        by_cache.setdefault(path.partition("/")[0], {})[path] = sha256(data)
    return {cache: content_key(hashes) for cache, hashes in sorted(by_cache.items())}


def current_script() -> bytes:
    return Path(kernel_folders.__file__).read_bytes()


def files_among(entries: list[LayerEntry]) -> dict[str, bytes]:
    """Of a layer of kernels, by CACHE/PATH."""
    inside = (entry for entry in entries if entry.kind == "file" and entry.path.startswith(f"{BAKED}/"))
    return {entry.path.removeprefix(f"{BAKED}/"): entry.data for entry in inside}


def layer_entries(
    files: Mapping[str, bytes], site: str, script: bytes, below: Image, context: Context
) -> list[LayerEntry]:
    """Every file can be read by any user, whatever mode its compiler gave it."""
    filesystem = ImageFilesystem(below, context)
    while not filesystem.find(site):
        if not filesystem.read_deeper():
            raise CheckFailed(f"the base has no folder {site}, which its python3 gave as its site-packages")
    if not site.endswith("-packages") or filesystem.resolve(site) != site:
        raise CheckFailed(f"{site!r} is no site-packages folder, so the image's Python could not find its kernels")
    changes = {f"{BAKED}/{path}": FileState(data) for path, data in files.items()}
    changes[f"{site}/{MODULE}.py"] = FileState(script)
    changes[f"{site}/{MODULE}.pth"] = FileState(_PTH)
    return entries_for(changes, filesystem)
