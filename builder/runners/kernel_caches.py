"""Keeping the kernels that one server has compiled for the next server of the same image."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

from builder.support.cache import Cache
from builder.support.errors import Unavailable
from builder.support.files import content_key, hex_of

KERNELS_AT = "/dayzero-kernels"


class KernelCaches(NamedTuple):
    cache: Cache
    digest: str

    @contextmanager
    def claim(self, place: str) -> Iterator[str]:
        """The name of a store that no other job is using there. aiter's builds are not safe to share between nodes."""
        for number in count():
            name = f"{hex_of(self.digest)[:16]}-{number}"
            with ExitStack() as held:
                try:
                    held.enter_context(self.cache.lock(f"kernels-{content_key(place, name)}", Unavailable("in use")))
                except Unavailable:
                    continue
                yield name
                return


def with_kernels_in(folder: str, command: Sequence[str]) -> list[str]:
    """The command, run inside an image with its kernel caches in that folder, or in a temporary one if it is empty."""
    return ["python3", "-c", Path(__file__).with_name("in_container.py").read_text(), folder, *command]
