"""The one interface behind which jobs run."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from builder.support.errors import Unavailable
from builder.support.files import text_lines
from builder.support.secrets import redact

PORT = "{port}"  # in a command: the port that the job is to serve on
HOST = "{host}"
OWN_LINE = "dayzero job:"  # starts a line that a runner adds to a job's log
OWN_WARNING = f"{OWN_LINE} warning:"
# The kernels that a server finds: those that earlier servers of the image compiled, only the image's own, or only those
# of the image's that any user can read.
StartWith = Literal["kept", "image", "capture"]


class JobLost(Unavailable):
    """The job was pre-empted, or its node went away. That says nothing about what it ran."""


@contextmanager
def lost_if_unreachable() -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        raise JobLost(error.message, details=error.details, hint=error.hint) from error


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    folder: Path  # the job's working folder, which it may write to
    log: Path
    env: Mapping[str, str] = field(default_factory=dict)
    serves: bool = False
    tunes: bool = False  # it compiles many kernels, so it needs CPUs, and what its last run compiled
    reads: Sequence[Path] = ()  # other folders that it needs, at the same paths
    outputs: Sequence[str] = ()  # files of its folder that the caller reads afterwards
    gpus: int = 0
    loopback_only: bool = False  # it serves with no key, so no other machine may reach it
    start_with: StartWith = "kept"
    is_isolated: bool = False  # it gets no network, and nothing of this machine's but its folder


@dataclass(frozen=True)
class Running:
    exit_code: Callable[[], int | None]  # None while it runs; by the time it is known, the log is whole
    url: str | None = None
    settle: Callable[[], None] = lambda: None  # let the log catch up; like `exit_code`, it may raise JobLost
    # What a running server has compiled, as `kernel_folders.pack` writes it. The argument is its `names_only`.
    compiled: Callable[[bool], bytes] | None = None

    def wait(self, seconds: float | None = None, tick: Callable[[], None] = lambda: None) -> int | None:
        """The exit code, or None if the time ran out."""
        deadline = time.monotonic() + (seconds or float("inf"))
        while (code := self.exit_code()) is None and time.monotonic() < deadline:
            tick()
            time.sleep(0.1)
        tick()
        return code


class Runner(Protocol):
    def start(self, job: Job) -> AbstractContextManager[Running]:
        """Start the job. Leaving the block, for whatever reason, stops it and removes all trace of it."""


class LogReader:
    """The whole lines that a growing log has gained since the last call, less the runner's own."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0

    def new_lines(self) -> list[str]:
        with self._path.open("rb") as stream:
            stream.seek(self._position)
            data = stream.read()
        whole = data[: data.rfind(b"\n") + 1]
        self._position += len(whole)
        return [line for line in whole.decode(errors="replace").splitlines() if not line.startswith(OWN_LINE)]


def last_lines(log: Path, count: int) -> list[str]:
    """The last that the job itself wrote."""
    own = (line for line in text_lines(log) if line.strip() and OWN_LINE not in line)
    return [redact(line.strip())[:300] for line in deque(own, maxlen=count)]


def own_lines(log: Path) -> list[str]:
    return [line.strip() for line in text_lines(log) if line.startswith(OWN_LINE)]


def filled(command: Sequence[str], host: str, port: int) -> list[str]:
    return [{HOST: host, PORT: str(port)}.get(word, word) for word in command]
