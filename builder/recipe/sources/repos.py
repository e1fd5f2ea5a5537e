"""GitPython with our settings and our errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from builder.support.errors import DayzeroError, Unavailable
from builder.support.secrets import redact
from builder.support.settings import stall_timeout

if TYPE_CHECKING:
    import git

# Set when we run inside a git hook; they would point git at the user's repository instead of ours.
REPOSITORY_VARIABLES = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_COMMON_DIR",
)


def git_environment(**settings: str) -> dict[str, str]:
    """Never prompt, and never let the user's line-ending settings or hooks change what we check out."""
    settings = {
        "core.autocrlf": "false",
        "core.eol": "lf",
        "core.hooksPath": os.devnull,
        "core.attributesFile": os.devnull,
        "gc.auto": "0",
        "maintenance.auto": "false",
        "http.lowSpeedLimit": "1",
        "http.lowSpeedTime": str(round(stall_timeout())),
        **settings,
    }
    first = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    env = {
        "GIT_TERMINAL_PROMPT": "0",
        "GIT_LFS_SKIP_SMUDGE": "1",
        "GIT_CONFIG_COUNT": str(first + len(settings)),
    }
    for index, (key, value) in enumerate(settings.items(), first):
        env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    return env


def git_in(folder: Path, **settings: str) -> "git.Git":
    try:
        import git
    except ImportError as error:
        raise Unavailable("git is not installed", hint="install git 2.34 or later") from error
    for variable in REPOSITORY_VARIABLES:
        os.environ.pop(variable, None)
    command = git.Git(folder)
    command.update_environment(**git_environment(**settings))
    return command


@contextmanager
def git_failure(kind: type[DayzeroError], message: str, hint: str | None = None) -> Iterator[None]:
    from git import GitCommandError

    try:
        yield
    except GitCommandError as error:
        lines = redact(str(error.stderr)).strip().removeprefix("stderr: ").strip("'").splitlines()
        raise kind(redact(message), details=[line for line in lines if line.strip()][-4:], hint=hint) from error
