"""What a container needs to know about the machine that its engine runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from builder.oci.engine.ssh import SshLink
from builder.runners import gpus
from builder.support import process
from builder.support.errors import Unavailable
from builder.support.settings import hub_cache, model_cache, stall_timeout

Shell = Callable[[str], str]  # runs a script for `sh` on a node, and gives its output


@dataclass(frozen=True)
class Node:
    gpus: list[str]
    device_groups: list[str]  # by number, since the image may name its groups otherwise
    model_cache: str
    hub_cache: str | None = None  # the weights, which are often on another disk


def run_here(script: str) -> str:
    finished = process.run(["sh", "-c", script], timeout=stall_timeout())
    if finished.returncode or finished.timed_out:
        raise Unavailable("this machine's shell could not describe it", details=finished.last_lines(2))
    return finished.stdout


def shell_of(link: SshLink | None) -> Shell:
    return link.run if link else run_here


def describe_node(link: SshLink | None) -> Node:
    if link is None:
        devices = [Path("/dev/kfd"), *Path("/dev/dri").glob("renderD*")]
        for folder in (model_cache(), hub_cache()):
            folder.mkdir(parents=True, exist_ok=True)
        groups = [str(device.stat().st_gid) for device in devices if device.exists()]
        return Node(gpus.amd_gpus(), groups, str(model_cache()), str(hub_cache()))
    said = link.run(
        'models="${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}"; '
        'hub="${HF_HUB_CACHE:-${HUGGINGFACE_HUB_CACHE:-$models/hub}}"; '
        'mkdir -p "$models" "$hub"; echo "models $models"; echo "hub $hub"; '
        "stat -c 'group %g' /dev/kfd /dev/dri/renderD* 2>/dev/null; "
        f"{gpus.list_architectures_command()}; true"
    )
    pairs = [line.partition(" ")[::2] for line in said.splitlines()]
    groups = [value for name, value in pairs if name == "group"]
    return Node(gpus.architectures_in(said), groups, dict(pairs)["models"], dict(pairs)["hub"])
