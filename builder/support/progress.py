"""How the library tells its caller what is going on."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext


class Progress:
    """Says nothing. The command line puts a talking subclass in its place."""

    def say(self, message: str) -> None:
        """Report one line."""

    def task(self, label: str, total_bytes: int | None = None) -> AbstractContextManager[Callable[[int], None]]:
        """Mark a step that may be long; call the yielded function with each count of bytes moved."""
        return nullcontext(lambda count: None)

    def counting(self, label: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        """A task of so many like parts; call the yielded function with each count of parts done."""
        return self.task(label)

    def lasting(self, label: str, seconds: float) -> AbstractContextManager[object]:
        """A task whose length is known."""
        return self.task(label)
