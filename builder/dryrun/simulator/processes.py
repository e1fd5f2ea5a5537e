"""sglang's processes, one after another.

The launcher starts a scheduler, perhaps by way of a controller. Each runs here until it starts the next, in a fork
that has not imported sglang yet: variables that one sets are read when the next imports its modules.
"""

import multiprocessing
import multiprocessing.process
import os
import pickle
import resource
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from .blame import report
from .events import LimitReached, ProcessEnded
from .hooks import report_the_missing
from .reporting import emit, leave
from .state import state

_HANDOVER = Path("next-process.pickle")
_only_one = threading.RLock()
_started: list[Any] = []
before_the_next: list[Callable[[], None]] = []
last_words: list[Callable[[], None]] = []


class _PipeEnd:
    """What is sent to the next process waits here, and goes along with it."""

    def __init__(self, inbox: list[bytes], outbox: list[bytes]) -> None:
        self._inbox = inbox
        self._outbox = outbox

    def send_bytes(self, data: bytes) -> None:
        self._outbox.append(bytes(data))

    def send(self, value: Any) -> None:
        self.send_bytes(pickle.dumps(value))

    def poll(self, *_: Any, **__: Any) -> bool:
        if not self._inbox and _started:
            _hand_over()
        return bool(self._inbox)

    def recv_bytes(self) -> bytes:
        self.poll()
        return self._inbox.pop(0)

    def recv(self) -> Any:
        return pickle.loads(self.recv_bytes())

    def close(self) -> None:
        pass


def _pipe(duplex: bool = True) -> tuple[_PipeEnd, _PipeEnd]:
    there: list[bytes] = []
    back: list[bytes] = []
    return _PipeEnd(there, back), _PipeEnd(back, there)


def _is(process: Any, kind: str) -> bool:
    return kind in getattr(process._target, "__name__", "")


def _start(process: Any) -> None:
    """Only the first rank is run, once its starter waits for it or turns to another kind of process."""
    if _is(process, "scheduler") or _is(process, "controller"):
        _started.append(SimpleNamespace(_target=process._target, _args=process._args, _kwargs=process._kwargs))
    elif _started:
        _hand_over()


def _hand_over() -> NoReturn:
    with _only_one:
        for step in before_the_next:
            step()
        # A controller comes first: a scheduler that was started early waits for its word.
        queue = sorted(_started, key=lambda process: not _is(process, "controller"))
        waiting = queue[1:2] if _is(queue[0], "controller") else []
        _HANDOVER.write_bytes(pickle.dumps((dict(os.environ), pickle.dumps((queue[0], waiting)))))
        leave()


def finish(error: BaseException | None = None) -> NoReturn:
    with _only_one:
        if error:
            report(error)
        for step in last_words:
            step()
        report_the_missing()
        emit(ProcessEnded(_peak_bytes()))
        leave()


def _signal(process: int, number: int) -> None:
    """sglang answers an error by signalling its parent, which here is not its own."""
    if number and (error := sys.exc_info()[1]):
        finish(error)


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _guard_memory() -> None:
    while _peak_bytes() < state.job["max_bytes"]:
        time.sleep(0.05)
    emit(LimitReached(f"it passed the limit of {state.job['max_bytes'] >> 20} MiB of memory"))
    leave()


def _resume() -> None:
    environment, data = pickle.loads(_HANDOVER.read_bytes())
    _HANDOVER.unlink()
    os.environ.update(environment)
    process, _started[:] = pickle.loads(data)
    process._target(*process._args, **process._kwargs)


def run_in_turn(launcher: Callable[[], None]) -> None:
    work = launcher
    while True:
        if not (child := os.fork()):
            threading.Thread(target=_guard_memory, daemon=True).start()
            multiprocessing.process.BaseProcess.start = _start  # type: ignore[method-assign, assignment]
            multiprocessing.Pipe = _pipe  # type: ignore[assignment]
            os.kill = os.killpg = _signal
            threading.excepthook = lambda failure: finish(failure.exc_value)
            try:
                work()
            except BaseException as error:
                finish(error)
            finish()
        os.waitpid(child, 0)
        if not _HANDOVER.exists():
            return
        work = _resume
