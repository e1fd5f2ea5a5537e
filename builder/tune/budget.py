"""The time that the tuners may take."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from builder.runners.interface import Job, LogReader, Runner


class Budget:
    """Its clock stands still while a job waits for a node and none runs."""

    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds
        self._spent = 0.0
        self._since = time.monotonic()
        self._jobs = {"waiting": 0, "running": 0}
        self._lock = threading.RLock()

    def spent(self) -> float:
        with self._lock:
            now = time.monotonic()
            if self._jobs["running"] or not self._jobs["waiting"]:
                self._spent += now - self._since
            self._since = now
            return self._spent

    @property
    def is_spent(self) -> bool:
        return self.spent() >= self.seconds

    def _count(self, state: str, change: int) -> None:
        with self._lock:
            self.spent()
            self._jobs[state] += change

    @contextmanager
    def _with_a_job(self, state: str) -> Iterator[None]:
        self._count(state, 1)
        try:
            yield
        finally:
            self._count(state, -1)

    def run(self, job: Job, runner: Runner, show: Callable[[str], None]) -> int:
        """The job's status, or 0 if it was stopped for the time. Its log is shown as it comes."""
        log = LogReader(job.log)

        def relay() -> None:
            for line in log.new_lines():
                show(line)

        with ExitStack() as stack:
            with self._with_a_job("waiting"):
                running = stack.enter_context(runner.start(job))
            with self._with_a_job("running"):
                return running.wait(max(self.seconds - self.spent(), 0.001), relay) or 0
