"""A runner whose jobs, those of aiter's tuners, run on the simulated GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

from builder.dryrun.runner import DryRunner
from builder.dryrun.simulator.events import CommandEnded, Error, Event, FileWritten, LimitReached, LogKept
from builder.runners.interface import Job, Running
from builder.support.files import write_atomic


class SimulatedJobs:
    def __init__(self, runner: DryRunner) -> None:
        self._runner = runner
        self.errors: list[Error | LimitReached] = []  # of all jobs so far

    def _events_of(self, job: Job) -> list[Event]:
        asked = {
            "command": list(job.command),
            "files": {file.name: file.read_text() for file in sorted(job.folder.iterdir()) if file.is_file()},
            "outputs": list(job.outputs),
            "env": {**self._runner.manifest.env, **job.env},
            "gpus": job.gpus,
            "keeps_log": True,
        }
        return self._runner.events_of(asked, self._runner.source, None)

    @contextmanager
    def start(self, job: Job) -> Iterator[Running]:
        status = 1
        for event in self._events_of(job):
            if isinstance(event, Error | LimitReached):
                self.errors.append(event)
            elif isinstance(event, FileWritten):
                write_atomic(job.folder / event.name, event.text.encode())
            elif isinstance(event, LogKept):
                write_atomic(job.log, event.text.encode())
            elif isinstance(event, CommandEnded):
                status = event.status
        yield Running(lambda: status)
