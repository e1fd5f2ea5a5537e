"""What commands hand back, and how it and their progress are shown."""

import errno
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple, TextIO

from builder.support.errors import CheckFailed, FailureNotAttached, Unavailable
from builder.support.files import human_size
from builder.support.progress import Progress
from builder.support.secrets import redact_tokens
from builder.support.shorten import human_time

EXIT_CODES = {"pass": 0, "fail": CheckFailed.exit_code, "not-run": Unavailable.exit_code}


class Outcome(NamedTuple):
    document: dict[str, Any]
    lines: Sequence[str]
    exit_code: int = 0


def exit_code_of(verdict: str, not_attached: Sequence[str]) -> int:
    """`not_attached` has a line for each registry that a failure of the image did not reach."""
    return FailureNotAttached.exit_code if not_attached else EXIT_CODES[verdict]


def printable(text: str) -> str:
    """Without credentials, terminal control codes, or characters that the terminal cannot take."""
    encoding = (sys.stdout and sys.stdout.encoding) or "utf-8"
    plain = re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]", "", redact_tokens(text))
    return plain.encode(encoding, errors="backslashreplace").decode(encoding)


def write_to(stream: TextIO | None, text: str) -> None:
    if stream is None:  # it was closed before we started
        if text:
            raise OSError(errno.EBADF, "it is closed")
        return
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        # What is left in the buffer would fail again, with a traceback, when Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def tell(message: str, start: str = "", end: str = "\n") -> None:
    """Write to stderr. If that is gone there is nowhere left to say so, and the work goes on."""
    with suppress(OSError):
        write_to(sys.stderr, start + printable(message) + end)


def columns(rows: Iterable[Sequence[str]]) -> list[str]:
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in table]


def _time_left(seconds: float) -> list[str]:
    return [f"about {human_time(seconds)} left"] if seconds >= 1 else []


def status_of(done: int, total: int | None, seconds: float, in_words: Callable[[int], str]) -> list[str]:
    """The time left is at the pace so far."""
    if not done:
        return [human_time(seconds)]
    if not total:
        return [in_words(done), human_time(seconds)]
    return [f"{in_words(done)} of {in_words(total)}", human_time(seconds), *_time_left(seconds * (total / done - 1))]


class TerminalProgress(Progress):
    """Writes to stderr. A step is shown once it has taken a moment, in place on a terminal."""

    QUIET_SECONDS = 0.5

    def __init__(self) -> None:
        self._is_terminal = bool(sys.stderr and sys.stderr.isatty())

    def _write(self, text: str, end: str) -> None:
        tell(text, "\r\x1b[K" if self._is_terminal else "", end)

    def say(self, message: str) -> None:
        self._write(message, "\n")

    @contextmanager
    def _shown(self, label: str, status: Callable[[float], list[str]]) -> Iterator[None]:
        """`status` gets the seconds so far."""
        started = time.monotonic()
        finished = threading.Event()

        def show() -> None:
            wait = self.QUIET_SECONDS
            while not finished.wait(wait):
                parts = ", ".join(status(time.monotonic() - started))
                self._write(f"{label} ... {parts}", "" if self._is_terminal else "\n")
                wait = 0.25 if self._is_terminal else 10
            if self._is_terminal:
                self._write("", "")

        ticker = threading.Thread(target=show, daemon=True)
        ticker.start()
        try:
            yield
        finally:
            finished.set()
            ticker.join()

    @contextmanager
    def _measured(
        self, label: str, total: int | None, in_words: Callable[[int], str]
    ) -> Iterator[Callable[[int], None]]:
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            done += count

        with self._shown(label, lambda seconds: status_of(done, total, seconds, in_words)):
            yield advance

    def task(self, label: str, total_bytes: int | None = None) -> AbstractContextManager[Callable[[int], None]]:
        return self._measured(label, total_bytes, human_size)

    def counting(self, label: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        return self._measured(label, total, str)

    def lasting(self, label: str, seconds: float) -> AbstractContextManager[None]:
        return self._shown(label, lambda so_far: [human_time(so_far), *_time_left(seconds - so_far)])
