"""The server that is to be deployed, in terms that Compose and Kubernetes share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from builder.runners.container_settings import SERVER_PORT
from builder.runners.interface import filled
from builder.runners.kernel_caches import within_its_cpus
from builder.runners.server.command import ServerCommand
from builder.support.files import content_key

KEY_NAME = "api-key"
KEY_FOLDER = "/run/secrets"
KEY_FILE = f"{KEY_FOLDER}/{KEY_NAME}"
NEW_KEY = "openssl rand -hex 24"
# The official image starts in the folder that holds the sglang checkout, which Python would import as an empty package.
WORKING_FOLDER = "/dayzero"
HEALTH_PATH = "/health"  # it needs no key
PROBE_SECONDS = 10
MAX_NAME = 54  # a DNS label has 63 characters, and the longest suffix is `-weights`
NAME = re.compile(rf"[a-z]([-a-z0-9]{{0,{MAX_NAME - 2}}}[a-z0-9])?")


@dataclass(frozen=True)
class Service:
    name: str
    image: str  # pinned by its digest
    command: Sequence[str]
    env: Mapping[str, str]
    gpus: int
    folders: Sequence[Path]  # its models that are not hub ids
    has_key: bool


def name_from(text: str) -> str:
    """One that a Service, a label and a Compose project can all have."""
    name = re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")
    if not name[:1].isalpha():
        name = f"sglang-{name}".rstrip("-")
    if len(name) > MAX_NAME:
        name = f"{name[: MAX_NAME - 9].rstrip('-')}-{content_key(text)[:8]}"
    return name


def service_of(name: str, image: str, serving: ServerCommand, *, has_key: bool) -> Service:
    if has_key:
        launcher = ["python3", "-c", Path(__file__).with_name("with_key.py").read_text(), KEY_FILE]
    else:
        launcher = ["python3", "-m", "sglang.launch_server"]
    command = within_its_cpus([*launcher, *filled(serving.arguments, "0.0.0.0", SERVER_PORT)])
    # Offline, it cannot fetch later weights than those that were gated.
    env = {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", **serving.env}
    return Service(name, image, command, env, serving.gpus, serving.folders, has_key)
