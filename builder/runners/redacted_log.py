"""Keeping secrets out of a job's log, which ends up in reports. sglang prints its API key when it starts."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from builder.runners.interface import Job, Runner, Running
from builder.support.cache import Cache
from builder.support.secrets import redact

_COPY_SECONDS = 0.2


class _LogCopy:
    def __init__(self, source: Path, target: Path) -> None:
        self._source = source
        self._target = target
        self._position = 0
        self._lock = threading.Lock()
        source.write_bytes(b"")
        target.write_bytes(b"")

    def catch_up(self, *, to_the_end: bool) -> None:
        """An unfinished line waits, since it may hold half of a secret."""
        with self._lock:
            with self._source.open("rb") as stream:
                stream.seek(self._position)
                data = stream.read()
            if not to_the_end:
                data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
            if data:
                with self._target.open("ab") as stream:
                    stream.write(redact(data.decode(errors="replace")).encode())
                self._position += len(data)


class WithRedactedLog:
    """A runner whose jobs write to a private file, which is copied to `job.log` as it grows."""

    def __init__(self, runner: Runner, cache: Cache) -> None:
        self._runner = runner
        self._cache = cache

    @contextmanager
    def start(self, job: Job) -> Iterator[Running]:
        with self._cache.scratch() as folder:
            copy = _LogCopy(folder / "log", job.log)
            has_ended = threading.Event()

            def follow() -> None:
                while not has_ended.wait(_COPY_SECONDS):
                    with suppress(OSError):  # the last copy, in the caller's thread, raises it
                        copy.catch_up(to_the_end=False)

            follower = threading.Thread(target=follow, daemon=True)
            follower.start()
            try:
                with self._runner.start(replace(job, log=folder / "log")) as running:

                    def exit_code() -> int | None:
                        code = running.exit_code()
                        copy.catch_up(to_the_end=code is not None)
                        return code

                    def settle() -> None:
                        running.settle()
                        copy.catch_up(to_the_end=True)

                    copy.catch_up(to_the_end=False)
                    yield replace(running, exit_code=exit_code, settle=settle)
            finally:
                has_ended.set()
                follower.join()
                copy.catch_up(to_the_end=True)
