"""Jobs as processes of this machine."""

import os
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from builder.runners.hidden_key import with_hidden_key
from builder.runners.interface import Job, Running, filled
from builder.support import process
from builder.support.lifelines import tied

_SECONDS_TO_CLEAN_UP = 5


class LocalRunner:
    @contextmanager
    def start(self, job: Job) -> Iterator[Running]:
        job = with_hidden_key(job)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with process.background(filled(job.command, "127.0.0.1", port), job.log, cwd=job.folder, env=job.env) as child:

            def stop() -> None:
                """Gently first: a user's command may have containers of its own to remove."""
                for how in (signal.SIGTERM, signal.SIGKILL):
                    if child.poll() is None:
                        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                            os.killpg(child.pid, how)
                            child.wait(_SECONDS_TO_CLEAN_UP)

            with tied(stop, ["kill", "-s", "TERM", "--", f"-{child.pid}"]):
                yield Running(child.poll, f"http://127.0.0.1:{port}" if job.serves else None)
