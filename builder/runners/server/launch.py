"""Starting a server through a runner, or attaching to one, and waiting until it is ready."""

import re
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from builder.runners.interface import (
    OWN_LINE,
    OWN_WARNING,
    Job,
    Runner,
    Running,
    StartWith,
    last_lines,
    own_lines,
)
from builder.runners.server.client import Server
from builder.runners.server.command import server_command
from builder.runners.server.profile import Profile
from builder.support.errors import CheckFailed, DayzeroError, Unavailable
from builder.support.files import text_lines
from builder.support.progress import Progress
from builder.support.secrets import redact
from builder.support.settings import connect_timeout

_POLL_SECONDS = 0.1
EXCEPTION = re.compile(r"[\w.]*(Error|Exception): ")


class NeverReady(CheckFailed):
    pass


def wait_until_ready(server: Server, seconds: float, progress: Progress, running: Running | None = None) -> None:
    started = time.monotonic()
    has_answered = False
    with progress.task(f"waiting for the server at {redact(server.url)}"):
        while (status := server.health()) != 200:
            waited = time.monotonic() - started
            has_answered = has_answered or status is not None
            if running and (code := running.exit_code()) is not None:
                raise NeverReady(f"the server stopped with status {code} before it was ready")
            if not running and not has_answered and waited > min(seconds, connect_timeout()):
                raise Unavailable(f"nothing answers at {redact(server.url)}", hint="start the server, or check --url")
            if waited > seconds:
                raise NeverReady(
                    f"the server was not ready within {seconds:g} s", hint="a large model may need a longer --timeout"
                )
            time.sleep(min(_POLL_SECONDS + waited / 20, 2))


def _cause_in(log: Path) -> str:
    """When a rank fails, sglang's last lines are only about stopping the others."""
    raised = deque((line.strip() for line in text_lines(log) if EXCEPTION.match(line)), maxlen=1)
    if raised:
        return f"; the last exception in its log: {redact(raised[0])[:300]}"
    return "".join(f"; its log ends: {line}" for line in last_lines(log, 1))


@contextmanager
def launched(
    runner: Runner,
    profile: Profile,
    model: str,
    log: Path,
    ready_seconds: float,
    request_timeout: float,
    progress: Progress,
    before_stop: Callable[[Running], object] = lambda running: None,
    *,
    start_with: StartWith = "kept",
    when_started: Callable[[], object] = lambda: None,
    when_ready: Callable[[Running, float], object] = lambda running, seconds: None,
) -> Iterator[Server]:
    """`before_stop` sees the whole log, without what sglang says when it is stopped.

    `when_ready` gets the seconds since the job began, without its wait for a node.
    """
    serving = server_command(profile, model)
    command = ["python3", "-m", "sglang.launch_server", *serving.arguments]
    # A cluster's network, and the other containers of an engine, can reach the port.
    key = f"sk-{secrets.token_hex(24)}" if serving.takes_a_key else None
    if key:
        command += ["--api-key", key]
    job = Job(
        command,
        log.parent,
        log,
        serving.env,
        serves=True,
        reads=serving.folders,
        gpus=serving.gpus,
        loopback_only=key is None,
        start_with=start_with,
    )
    with runner.start(job) as running:
        began = time.monotonic()
        when_started()
        try:
            if running.url is None:
                raise NeverReady(f"the server stopped with status {running.exit_code()} before it was ready")
            server = Server(running.url, request_timeout, key)
            wait_until_ready(server, ready_seconds, progress, running)
        except NeverReady as error:
            running.settle()
            raise NeverReady(f"{error.message}{_cause_in(log)}", details=[f"see {log}"], hint=error.hint) from error
        finally:
            for line in own_lines(log):
                if line.startswith(OWN_WARNING):
                    progress.say(line.removeprefix(OWN_LINE).strip())
        try:
            when_ready(running, time.monotonic() - began)
            yield server
        except DayzeroError:
            running.settle()  # a request to a lost job is not the server's failure
            raise
        running.settle()
        before_stop(running)
