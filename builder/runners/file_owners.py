"""Giving the user the files that a container's root wrote into the user's folders, such as downloaded weights."""

import shlex
import uuid
from collections.abc import Sequence

from docker.types import Mount

from builder.oci.engine.client import Engine
from builder.runners.nodes import shell_of
from builder.support.errors import Unavailable

# In a container, since only root can do it. A file with several names may have one outside the folder.
_CHOWN = """
import os, stat, sys
for top in sys.argv[2:]:
    owner = os.stat(top)
    for folder, folders, files in os.walk(top):
        for path in (os.path.join(folder, name) for name in [*folders, *files]):
            found = os.lstat(path)
            is_single = stat.S_ISDIR(found.st_mode) or found.st_nlink == 1
            if found.st_uid == 0 and found.st_ctime >= int(sys.argv[1]) and is_single:
                os.lchown(path, owner.st_uid, owner.st_gid)
"""


def node_time(engine: Engine) -> int:
    """A second early, since a file's time comes from a coarser clock."""
    return int(shell_of(engine.link)("date +%s")) - 1


def _with_roots_files(engine: Engine, folders: Sequence[str], since: int) -> list[str]:
    """None under a rootless engine, or one in a virtual machine."""
    script = "".join(
        f'[ "$(stat -c %u {folder})" = 0 ] || [ -z "$(find {folder}/ -user 0 -newerct @{since} -print -quit)" ] '
        f"|| echo {place}; "
        for place, folder in enumerate(map(shlex.quote, folders))
    )
    return [folders[int(place)] for place in shell_of(engine.link)(f"exec 2>/dev/null; {script}").split()]


def return_to_owners(engine: Engine, image: str, folders: Sequence[str], since: int) -> None:
    """What root has written in each folder since that time gets the folder's owner."""
    affected = _with_roots_files(engine, folders, since)
    if not affected:
        return
    mounts = [Mount(f"/owned-{place}", folder, "bind") for place, folder in enumerate(affected)]
    api = engine.api
    name = f"dayzero-{uuid.uuid4().hex[:12]}"
    with engine.failing_as(Unavailable, f"give {affected[0]} back to its owner"):
        api.create_container(
            image,
            ["-c", _CHOWN, str(since), *(mount["Target"] for mount in mounts)],
            name=name,
            entrypoint=["python3"],
            user="0",
            host_config=api.create_host_config(mounts=mounts, network_mode="none"),
            labels={"dayzero.job": "1"},
        )
        try:
            api.start(name)
            status = api.wait(name)["StatusCode"]
        finally:
            api.remove_container(name, v=True, force=True)
    if status:
        raise Unavailable(f"some files in {' or '.join(affected)} still belong to root")
