"""What must be mounted for a model's folder to be whole inside a container."""

import posixpath
import shlex
from pathlib import PurePosixPath
from typing import NamedTuple

from builder.runners.nodes import Shell
from builder.support.errors import BadInput

MAX_MOUNTS = 1000
_LINKS_IN = r"""find -H "$1" -mindepth 1 -type l -exec sh -c '
for link; do [ ! -e "$link" ] || printf "%s\t%s\n" "${link%/*}" "$(readlink "$link")"; done' - {} +"""


class MountedPath(NamedTuple):
    path: str  # with its own symlinks resolved, so that relative links in it lead where they do on the node
    mounts: list[str]


def _whole_store(target: str) -> str:
    """A snapshot's files are links into the hub's `blobs` folders, each of which is one mount, not hundreds."""
    stores = [folder for folder in PurePosixPath(target).parents[:2] if folder.name == "blobs"]
    return str(stores[0]) if stores else target


def locate(path: str, shell: Shell) -> MountedPath | None:
    """The folder, and all that its symlinks lead to, on the shell's machine. None if it is not there."""
    real = shell(f"[ ! -e {shlex.quote(path)} ] || readlink -f {shlex.quote(path)}").rstrip("\n")
    if not real:
        return None
    mounts = [real]
    for mount in mounts:  # it grows: a link may lead to more links
        for line in shell(f"set -- {shlex.quote(mount)}; {_LINKS_IN}; true").splitlines():
            folder, _, link = line.partition("\t")
            target = _whole_store(posixpath.normpath(posixpath.join(folder, link)))
            if not any(PurePosixPath(target).is_relative_to(known) for known in mounts):
                mounts.append(target)
        if len(mounts) > MAX_MOUNTS:
            raise BadInput(f"{path} links to over {MAX_MOUNTS} other places", hint="name the model's own folder")
    return MountedPath(real, mounts)
