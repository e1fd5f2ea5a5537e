"""The arguments and variables with which a profile is served, by a runner or by a deployment."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from builder.runners.interface import HOST, PORT
from builder.runners.server.benchmark_switches import refuse_switches, switches_in
from builder.runners.server.profile import Profile


@dataclass(frozen=True)
class ServerCommand:
    arguments: list[str]  # of sglang.launch_server, with HOST and PORT to be filled in, and with no key
    env: Mapping[str, str]
    folders: list[Path]  # those of its models that are not hub ids
    gpus: int
    takes_a_key: bool  # sglang stops if it is given one with several tokenizer workers


def is_folder_path(model: str) -> bool:
    """Or else it is a hub id. The folder may be on another machine."""
    return os.path.exists(model) or model.startswith(("/", ".", "~"))


def _with_absolute_models(arguments: list[str]) -> tuple[list[str], list[Path]]:
    """The arguments, and the folders among their models. A job has another working folder than ours."""
    words = list(arguments)
    folders = []
    for place, (flag, model) in enumerate(pairwise(arguments), 1):
        is_path = is_folder_path(model)
        # A draft's path that is not here may be the image's own.
        if (flag == "--model-path" and is_path) or (flag == "--speculative-draft-model-path" and os.path.exists(model)):
            words[place] = os.path.abspath(os.path.expanduser(model))
            folders.append(Path(words[place]))
    return words, folders


def server_command(profile: Profile, model: str) -> ServerCommand:
    profile.require_one_server()
    refuse_switches(switches_in(profile), f"the profile {profile.name}")
    arguments, folders = _with_absolute_models(profile.server_args(model))
    return ServerCommand(
        [*arguments, "--host", HOST, "--port", PORT],
        # Without SGLANG_HOST_IP, sglang probes an outside address to learn its own.
        {"SGLANG_HOST_IP": "127.0.0.1", **profile.env},
        folders,
        gpus=0 if profile.on_cpu else profile.gpus,
        takes_a_key=profile.value_of("--tokenizer-worker-num") in (None, "1"),
    )
