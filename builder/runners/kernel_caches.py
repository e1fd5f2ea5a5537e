"""Keeping the kernels that a server or a tuner has compiled, for the next one of the same image."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

from builder.runners.interface import Job, StartWith
from builder.support.cache import Cache
from builder.support.errors import Unavailable
from builder.support.files import content_key, hex_of

KERNELS_AT = "/dayzero-kernels"


class KernelCaches(NamedTuple):
    cache: Cache
    digest: str
    are_the_tuners: bool = False

    def of(self, job: Job) -> "KernelCaches | None":
        """A tuner rebuilds some of aiter's modules with other kernels, so no server may get its caches."""
        return self._replace(are_the_tuners=job.tunes) if job.serves or job.tunes else None

    @contextmanager
    def claim(self, place: str) -> Iterator[str]:
        """The name of a store that no other job is using there. aiter's builds are not safe to share between nodes."""
        for number in count():
            name = f"{hex_of(self.digest)[:16]}-{'tuner-' * self.are_the_tuners}{number}"
            with ExitStack() as held:
                try:
                    held.enter_context(self.cache.lock(f"kernels-{content_key(place, name)}", Unavailable("in use")))
                except Unavailable:
                    continue
                yield name
                return


def _in_the_image(script: str) -> list[str]:
    return ["python3", "-c", Path(__file__).with_name(script).read_text()]


def within_its_cpus(command: Sequence[str]) -> list[str]:
    """The command, run inside an image so that sglang asks for no CPU that its container lacks."""
    return [*_in_the_image("cpu_affinity.py"), *command]


def with_kernels_in(folder: str, command: Sequence[str], start_with: StartWith = "kept") -> list[str]:
    """The command, run inside an image with its kernel caches in that folder, or in a temporary one if it is empty."""
    sets_caches = [*_in_the_image("kernel_folders.py"), "run", folder, start_with]
    return [*sets_caches, *within_its_cpus(command)]


def packing(folder: str, names_only: bool) -> list[str]:
    """A command that prints what has been compiled into that folder, as a tar archive."""
    return [*_in_the_image("kernel_folders.py"), "pack", folder, "names" if names_only else "files"]
