"""The AMD GPUs of this machine, as the kernel driver lists them."""

import re
import shlex
from contextlib import suppress
from pathlib import Path

KFD_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
DRM_DEVICES = Path("/sys/class/drm")


def architectures_in(properties: str) -> list[str]:
    numbers = map(int, re.findall(r"^gfx_target_version (\d+)$", properties, re.MULTILINE))
    return [f"gfx{n // 10000}{n // 100 % 100:x}{n % 100:x}" for n in numbers if n]  # zero for a CPU


def list_architectures_command() -> str:
    """Shell text for another machine, whose output `architectures_in` reads."""
    return f"grep -hs '^gfx_target_version' {shlex.quote(str(KFD_TOPOLOGY))}/*/properties"


def amd_gpus(topology: Path | None = None) -> list[str]:
    """Each GPU's architecture, such as gfx950."""
    found = []
    for node in sorted((topology or KFD_TOPOLOGY).glob("*/properties")):
        with suppress(OSError):  # a GPU that this container may not use
            found += architectures_in(node.read_text())
    return found
