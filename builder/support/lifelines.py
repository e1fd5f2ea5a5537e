"""Jobs must not outlive us: not after Ctrl-C while another thread waits for them, and not after `kill -9`."""

import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from builder.support.errors import DayzeroError

_stops: set[Callable[[], None]] = set()
_stopping = threading.Event()


@contextmanager
def tied(stop: Callable[[], None], if_we_die: Sequence[str]) -> Iterator[None]:
    """Call `stop`, which must bear being called twice, when the block ends; a watcher runs the command if we cannot."""
    watcher = subprocess.Popen(
        ["sh", "-c", 'read _ || "$@"', "dayzero-watcher", *if_we_die],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    _stops.add(stop)
    try:
        _raise_if_stopping()
        yield
    finally:
        _stops.discard(stop)
        _stop_or_hand_over(stop, watcher)
        _raise_if_stopping()  # how a job ended that we stopped is no result


def _stop_or_hand_over(stop: Callable[[], None], watcher: subprocess.Popen[bytes]) -> None:
    try:
        stop()
    except Exception:
        watcher.communicate(b"\n")
        raise
    except KeyboardInterrupt:  # the user will not wait, so the watcher takes over as if we had died
        assert watcher.stdin
        watcher.stdin.close()
        raise
    watcher.communicate(b"\n")


def _raise_if_stopping() -> None:
    if _stopping.is_set():
        raise KeyboardInterrupt


def stop_jobs_of(threads: Sequence[threading.Thread], patience: int = 20) -> None:
    """Stop every job, again and again, since a thread may be just starting one."""
    _stopping.set()
    for _ in range(patience):
        for stop in list(_stops):
            with suppress(DayzeroError):  # the job's own thread tries again
                stop()
        if not (alive := [thread for thread in threads if thread.is_alive()]):
            break
        alive[0].join(0.5)

    def allow_jobs_again() -> None:
        for thread in threads:
            thread.join()
        _stopping.clear()

    if any(thread.is_alive() for thread in threads):
        threading.Thread(target=allow_jobs_again, daemon=True).start()
    else:
        _stopping.clear()
