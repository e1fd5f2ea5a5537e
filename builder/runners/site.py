"""What a kind of runner must do. Only its own module knows which kind a worker is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from builder.oci.model import Image
from builder.runners.interface import Runner
from builder.runners.local import LocalRunner
from builder.runners.workers import Where, Worker
from builder.support.context import Context
from builder.support.errors import Unavailable


@dataclass(frozen=True)
class Target:
    runner: Runner
    digest: str | None  # None where the job does not run in an image that we can name
    gpus: list[str] | None  # None until a cluster has chosen a node
    no_gpu: Unavailable | None = None  # why the job cannot have the recipe's GPU
    image: Image | None = None


class ImageToRun(NamedTuple):
    """What a worker is to run. The image is opened only if the worker needs it."""

    name: str  # of its recipe
    gpu: str
    ref: str | None  # as the user named it
    open: Callable[[bool], tuple[Image, str]]  # gives it with its reference; with True, a pushed copy is preferred


class CommandPlace(NamedTuple):
    """Where a user's own command runs, outside any image."""

    runner: Runner
    env: Mapping[str, str]
    confirm: Callable[[], None] = lambda: None  # afterwards: raises JobLost if the result cannot be believed


class Site(ABC):
    """A worker, as its kind of runner drives it."""

    scheme: ClassVar[str | None] = None  # `--runner SCHEME://HOST` names a worker of this kind too
    queues_jobs: ClassVar[bool] = False  # so one of it may be given any number of jobs at once
    runs_processes_here: ClassVar[bool] = False
    takes_slurm_options: ClassVar[bool] = False
    takes_kubernetes_options: ClassVar[bool] = False

    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    @classmethod
    def worker_for(cls, kind: str, address: str | None, where: Where) -> Worker:
        return Worker(kind, address)

    @property
    def uses_image(self) -> bool:
        """Or else it runs what the machine has installed."""
        return True

    @property
    def is_this_machine(self) -> bool:
        return not (self.worker.host or self.queues_jobs)

    @property
    def shares_files(self) -> bool:
        """Whether its jobs see this machine's folders, at the same paths."""
        return self.is_this_machine

    @property
    def keeps_weights(self) -> bool:
        """Whether a job finds the models that an earlier one fetched."""
        return True

    @abstractmethod
    def open(self, wanted: ImageToRun, context: Context, needs_gpu: bool) -> Target:
        """Bring the image there."""

    def holds(self, wanted: ImageToRun, context: Context) -> bool:
        """Whether it could run the image on this machine, with nothing to fetch."""
        return False

    def for_command(self, wanted: ImageToRun, context: Context) -> CommandPlace:
        """For `bisect --run`, whose command finds the image in DAYZERO_IMAGE."""
        return CommandPlace(LocalRunner(), {})


def why_no_gpu(gpus: list[str], wanted_gpu: str, where: str) -> Unavailable | None:
    if not gpus:
        return Unavailable(f"{where} has no AMD GPU", hint="run it on the GPU node, or name one with --runner")
    if wanted_gpu not in gpus:
        return Unavailable(f"{where} has no {wanted_gpu} GPU, only {gpus[0]}", hint="use the manifest for this GPU")
    return None
