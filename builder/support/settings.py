"""What users can change through the environment."""

import os
from pathlib import Path

from builder.support.errors import BadInput


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable) or str(default)
    try:
        if 0 < float(text) < 1e6:
            return float(text)
    except ValueError:
        pass
    raise BadInput(f"{variable} is {text!r}", hint="set it to a number of seconds, such as 30")


def engine_host() -> str | None:
    return os.environ.get("DOCKER_HOST") or os.environ.get("CONTAINER_HOST")


def _folder(*variables: str) -> Path | None:
    named = next(filter(None, map(os.environ.get, variables)), None)
    return Path(os.path.abspath(os.path.expanduser(named))) if named else None


def model_cache() -> Path:
    """Hugging Face's home, found as its own tools find it."""
    return _folder("HF_HOME") or (_folder("XDG_CACHE_HOME") or Path.home() / ".cache") / "huggingface"


def hub_cache() -> Path:
    """Where Hugging Face's tools keep weights."""
    return _folder("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") or model_cache() / "hub"


def gpu_wait() -> float:
    """How long a server waits for its GPUs' memory to be free."""
    return _seconds("DAYZERO_GPU_WAIT", 900)


def connect_timeout() -> float:
    """How long a host gets to give its first answer."""
    return _seconds("DAYZERO_CONNECT_TIMEOUT", 6)


def stall_timeout() -> float:
    """How long a host that has answered may then stay silent."""
    return _seconds("DAYZERO_STALL_TIMEOUT", 60)
