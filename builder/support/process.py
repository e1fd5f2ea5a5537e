"""The one door for running other programs."""

import os
import re
import shutil
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from selectors import EVENT_READ, DefaultSelector
from typing import NamedTuple

from builder.support.errors import Unavailable
from builder.support.secrets import redact

Command = Sequence[str | Path]


class Finished(NamedTuple):
    returncode: int
    stdout: str
    stderr: str
    timed_out: bool = False
    output: bytes = b""  # `stdout` as it was written, from `run`

    def last_lines(self, count: int = 5) -> list[str]:
        lines = [line for line in redact(self.stderr or self.stdout).splitlines() if line.strip()]
        return lines[-count:]


def is_installed(program: str) -> bool:
    return shutil.which(program) is not None


@contextmanager
def _started(
    command: Command,
    cwd: Path | None,
    env: Mapping[str, str] | None,
    stdin: int,
    stderr: int,
    stdout: int = subprocess.PIPE,
) -> Iterator["subprocess.Popen[bytes]"]:
    try:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    except OSError as error:
        raise Unavailable(f"cannot run {command[0]}: {error.strerror}", hint="install it, or put it on PATH") from error
    with process:
        try:
            yield process
        finally:
            _kill_group(process)


def _kill_group(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def run(
    command: Command,
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: bytes = b"",
    timeout: float | None = None,
) -> Finished:
    """Run to the end or to the time limit. No child outlives the call; `env` adds to ours."""
    with _started(command, cwd, env, subprocess.PIPE, subprocess.PIPE) as process:
        timed_out = False
        try:
            stdout, stderr = process.communicate(stdin, timeout)
        except subprocess.TimeoutExpired as expired:
            stdout = expired.stdout or b""
            stderr = expired.stderr or b""
            timed_out = True
    texts = [each.decode(errors="replace") for each in (stdout, stderr)]
    return Finished(process.returncode, texts[0], texts[1], timed_out, stdout)


def run_while_heard(
    command: Command, env: Mapping[str, str], answer: "re.Pattern[bytes]", first_seconds: float, silent_seconds: float
) -> Finished:
    """Run for as long as it takes, if stderr matches `answer` in time and the output then never stays silent."""
    with _started(command, None, env, subprocess.DEVNULL, subprocess.PIPE) as process, DefaultSelector() as selector:
        assert process.stdout and process.stderr
        stdout = bytearray()
        stderr = bytearray()
        has_answered = False
        selector.register(process.stdout, EVENT_READ, stdout)
        selector.register(process.stderr, EVENT_READ, stderr)
        deadline = time.monotonic() + first_seconds
        while selector.get_map() and (ready := selector.select(deadline - time.monotonic())):
            for key, _ in ready:
                if data := os.read(key.fd, 1 << 16):
                    key.data.extend(data)
                else:
                    selector.unregister(key.fileobj)
            has_answered = has_answered or answer.search(stderr) is not None
            if has_answered:
                deadline = time.monotonic() + silent_seconds
        timed_out = bool(selector.get_map())
        if not timed_out:
            process.wait()
    return Finished(process.returncode, stdout.decode(errors="replace"), stderr.decode(errors="replace"), timed_out)


@contextmanager
def background(
    command: Command, log: Path, *, cwd: Path, env: Mapping[str, str]
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run beside the caller, with all output in `log`, until the block ends."""
    with (
        log.open("wb") as output,
        _started(command, cwd, env, subprocess.DEVNULL, subprocess.STDOUT, output.fileno()) as process,
    ):
        yield process


def stream(
    command: Command,
    on_line: Callable[[str], None],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> Finished:
    """Run to the end, handing over each line of output as it comes. The result keeps the last few."""
    tail: deque[str] = deque(maxlen=50)
    with _started(command, cwd, env, subprocess.DEVNULL, subprocess.STDOUT) as process:
        assert process.stdout is not None
        for raw in process.stdout:
            tail.append(redact(raw.decode(errors="replace").rstrip()))
            on_line(tail[-1])
        process.wait()
    return Finished(process.returncode, "\n".join(tail), "")
