"""Removing by name what would let a stale kernel build win.

Its folder is emptied too, but fuse-overlayfs 1.10 shows the old files again once the folder's parent has been written to.
"""

import posixpath
from collections.abc import Sequence

from builder.oci.filesystem import LayerStack
from builder.oci.layer import LayerEntry, whiteout

_NAMES = (".so", "/.ninja_log")  # without its log, ninja compiles every object again


def binaries_in(folders: Sequence[str], filesystem: LayerStack) -> list[str]:
    if folders:
        filesystem.take_in(folders)
    found = (pair for folder in folders for pair in filesystem.walk(folder))
    return sorted(path for path, node in found if path.endswith(_NAMES) and not node.is_folder)


def whiteouts_in(folders: Sequence[str], binaries: Sequence[str]) -> list[LayerEntry]:
    """For those of the binaries that lie in one of the folders, with the subfolders that hold them."""
    entries = []
    subfolders = set()
    for folder in folders:
        for path in (path for path in binaries if path.startswith(f"{folder}/")):
            entries.append(whiteout(path))
            while (path := posixpath.dirname(path)) != folder:
                subfolders.add(path)
    return [*entries, *(LayerEntry(path, "folder", mode=0o755) for path in sorted(subfolders))]
