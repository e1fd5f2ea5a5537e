"""The places where jobs run, and spreading tasks over them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from builder.runners.interface import JobLost
from builder.support.lifelines import stop_jobs_of
from builder.support.plugins import runner_class
from builder.support.progress import Progress

T = TypeVar("T")
MAX_WORKERS = 256
LOSSES_IN_A_ROW = 3


SlurmContainer = Literal["auto", "pyxis", "apptainer", "none"]


class Where(NamedTuple):
    """Where jobs run, in the words of the command line."""

    runners: Sequence[str] = ()
    workers: int | None = None  # jobs at a time; by default one for each runner
    slurm_options: Sequence[str] = ()
    slurm_container: SlurmContainer = "auto"
    kube_context: str | None = None
    kube_namespace: str | None = None
    kube_claim: str | None = None  # the PersistentVolumeClaim for the weights
    kube_secrets: Sequence[str] = ()  # their entries become variables
    kube_pull_secrets: Sequence[str] = ()
    kube_pod_template: str | Path | None = None

    @property
    def has_kubernetes_options(self) -> bool:
        return any(value for name, value in self._asdict().items() if name.startswith("kube_"))


HERE = Where()


class KubernetesOptions(NamedTuple):
    context: str | None = None
    namespace: str | None = None
    claim: str | None = None
    secrets: tuple[str, ...] = ()
    pull_secrets: tuple[str, ...] = ()
    pod_template: str = "{}"  # as JSON, since a worker is a key


@dataclass(frozen=True)
class Worker:
    """It takes one job at a time."""

    kind: str = "engine"  # a name in builder.support.plugins.RUNNERS
    host: str | None = None  # its address, such as ssh://...
    container: SlurmContainer = "auto"
    slurm_options: tuple[str, ...] = ()
    kubernetes: KubernetesOptions = field(default_factory=KubernetesOptions)

    @property
    def name(self) -> str:
        return self.host or self.kind

    @property
    def uses_image(self) -> bool:
        return bool(runner_class(self.kind)(self).uses_image)


class Pool:
    """A task whose job is lost goes back into the queue. A worker that keeps losing jobs is given up."""

    def __init__(self, workers: Sequence[Worker], progress: Progress) -> None:
        self._workers = list(workers)
        self._progress = progress
        self._losses = [0] * len(workers)

    def _usable(self) -> list[int]:
        return [index for index, losses in enumerate(self._losses) if losses < LOSSES_IN_A_ROW]

    @property
    def size(self) -> int:
        return len(self._usable())

    def run(self, tasks: Sequence[Callable[[Worker], T]]) -> list[T]:
        """The results in the tasks' order. An error or an interrupt cancels the other jobs."""
        waiting = deque(enumerate(tasks))
        results: dict[int, T] = {}
        errors: list[BaseException] = []

        def is_over() -> bool:
            return len(results) == len(tasks) or bool(errors)

        def work(index: int) -> None:
            while not is_over() and index in self._usable():
                try:
                    place, task = waiting.popleft()
                except IndexError:  # another worker may yet lose its job
                    time.sleep(0.01)
                    continue
                try:
                    results[place] = task(self._workers[index])
                    self._losses[index] = 0
                except JobLost as error:
                    waiting.append((place, task))
                    self._note_loss(index, error)

        def work_apart(index: int) -> None:
            try:
                work(index)
            except BaseException as error:
                errors.append(error)

        if len(usable := self._usable()) == 1:
            work(usable[0])
        else:
            threads = [threading.Thread(target=work_apart, args=(index,), daemon=True) for index in usable]
            try:
                for thread in threads:
                    thread.start()
                while not is_over():
                    time.sleep(0.01)
                if errors:
                    raise errors[0]
            except BaseException as error:
                errors.append(error)
                stop_jobs_of(threads)
                raise
        return [results[place] for place in range(len(tasks))]

    def _note_loss(self, index: int, error: JobLost) -> None:
        self._losses[index] += 1
        if not self._usable():
            raise JobLost(
                f"every worker lost {LOSSES_IN_A_ROW} jobs in a row; the last: {error.message}",
                details=error.details,
                hint=error.hint or "fix the cause and run the command again",
            ) from error
        if index in self._usable():
            then = "trying again"
        else:
            then = f"going on without this {self._workers[index].name} worker"
        self._progress.say(f"{error.message}; {then}")
        time.sleep(0.5 * self._losses[index])  # an idle worker gets the task first
