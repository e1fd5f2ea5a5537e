"""What sglang's container gets: in the gate, on an engine or in a pod, and in the files that `deploy` prints."""

from collections.abc import Sequence
from typing import Any

SERVER_PORT = 30000
DEVICES = ("/dev/kfd", "/dev/dri")
GPU_RESOURCE = "amd.com/gpu"  # for which AMD's device plugin gives a pod those devices
SHARED_MEMORY_GIB = 32  # the ranks exchange tensors through /dev/shm
# All others are dropped. ROCm needs none; these let the image's root use weights and folders that another user owns.
CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER")
MODEL_CACHE = "/dayzero-models"
HUB_CACHE = "/dayzero-hub"


def engine_settings(*, has_gpus: bool, device_groups: Sequence[str] = ()) -> dict[str, Any]:
    """Under the names that the docker SDK and Compose have in common."""
    settings: dict[str, Any] = {
        "init": True,
        "shm_size": f"{SHARED_MEMORY_GIB}g",
        "cap_drop": ["ALL"],
        "cap_add": list(CAPABILITIES),
        "security_opt": ["no-new-privileges"],
    }
    if has_gpus:
        settings["devices"] = [f"{device}:{device}:rwm" for device in DEVICES]
        settings["group_add"] = sorted({*device_groups, "video"})
        settings["security_opt"].append("seccomp=unconfined")  # Docker's filter blocks the calls that place memory
    return settings


def docker_run_options() -> list[str]:
    """The same, for a person to type."""
    settings = engine_settings(has_gpus=True)
    words = [f"--device {device}" for device in DEVICES]
    words.append(f"--shm-size {settings['shm_size']}")
    words += [f"--group-add {group}" for group in settings["group_add"]]
    words += [f"--security-opt {option}" for option in settings["security_opt"]]
    return words
