"""What git ignores in a folder."""

import os
from pathlib import Path

from builder.recipe.sources.repos import git_failure, git_in
from builder.support.errors import BadInput

_SUBMODULE_MODE = b"160000 "


def _listed(folder: Path, *options: str) -> list[bytes]:
    with git_failure(BadInput, f"git cannot say which files of {folder} it ignores"):
        listing: bytes = git_in(folder).ls_files("-z", *options, stdout_as_string=False)
    return [entry for entry in listing.split(b"\0") if entry]


def ignored_in(folder: Path) -> frozenset[Path]:
    """Nothing where git tracks no file, as in a wheel that was unpacked inside some other checkout."""
    real = folder.resolve()
    if not any((above / ".git").exists() for above in (real, *real.parents)):
        return frozenset()
    tracked = _listed(folder, "--stage")
    if not tracked and not (folder / ".git").exists():
        return frozenset()
    names = _listed(folder, "--others", "--ignored", "--exclude-standard", "--directory")
    ignored = {folder / os.fsdecode(name) for name in names}
    for entry in tracked:
        if entry.startswith(_SUBMODULE_MODE):
            submodule = folder / os.fsdecode(entry.partition(b"\t")[2])
            if (submodule / ".git").exists():
                ignored |= ignored_in(submodule)
    return frozenset(ignored)
