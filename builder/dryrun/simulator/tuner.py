"""Running a tuner's job. aiter's own code reads the shapes and lists the kernels; only their times are made up."""

import logging
import multiprocessing.process
import os
import runpy
import sys
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from .blame import Refused, report
from .events import CommandEnded, FileWritten
from .hooks import hooks
from .recorder import Unknown
from .reporting import emit
from .state import enter, state

_MICROSECONDS = 10.0


def _made_up_time(place: int, task: Any) -> float:
    """In microseconds. The library that wins varies with the shape, and its first kernel, the plainest, is fastest."""
    (shape, *_), _, _, function, *_ = task
    return _MICROSECONDS + zlib.crc32(f"{shape} {function.__name__}".encode()) % 10 + place / 1000


def _mp_tuner(original: Callable[..., Any]) -> Callable[..., Any]:
    takes_a_limit = "timeout" in original.__code__.co_varnames

    def mp_tuner(tasks: list[Any], *_: Any, timeout: float | None = None, **__: Any) -> list[Any]:
        if takes_a_limit and timeout is None:
            raise Refused("the tuner has no limit of time, so one kernel that hangs would hold the GPU for ever")
        return [(task[0], _made_up_time(place, task), 0.0) for place, task in enumerate(tasks)]

    return mp_tuner


def _refuse_writes_to_the_image(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not isinstance(arguments[0], str | Path) or not arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return
    path = Path(os.path.abspath(arguments[0]))
    top = Path(state.job["packages"]["aiter"]).parent
    if path.is_relative_to(top) and "__pycache__" not in path.parts:
        raise Refused(f"the tuner writes to {path.relative_to(top)} in the image, which Apptainer makes read-only")


def _report_a_logged_error(record: logging.LogRecord) -> bool:
    """A tuner catches what goes wrong in a batch, and only logs it."""
    if record.exc_info and record.exc_info[1]:
        report(record.exc_info[1])
    return True


def _status_of(work: Callable[[], object]) -> int:
    try:
        work()
    except SystemExit as ended:
        if isinstance(ended.code, str):
            sys.stderr.write(f"{ended.code}\n")
            return 1
        return ended.code or 0
    except Exception as error:
        traceback.print_exc()
        report(error)
        return 1
    return 0


def _run_in_this_process(process: Any) -> None:
    status = _status_of(process.run)
    type(process).exitcode = status


def _become(_: str, command: list[str]) -> NoReturn:
    """In place of `os.execv` of a Python script."""
    sys.argv = command[1:]
    sys.path[:0] = [os.path.dirname(command[1]), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    runpy.run_path(command[1], run_name="__main__")
    sys.exit(0)


def run() -> None:
    """The job's command is `python3 -c SCRIPT ARGUMENTS`."""
    enter("forward")
    _, _, script, *arguments = state.job["command"]
    for name, text in state.job["files"].items():
        Path(name).write_text(text)
    Path("command.py").write_text(script)
    processes: Any = multiprocessing.process.BaseProcess
    processes.start = _run_in_this_process
    processes.join = processes.is_alive = lambda *_, **__: None
    os.execv = _become  # type: ignore[assignment]
    sys.addaudithook(_refuse_writes_to_the_image)
    logging.getLogger("aiter").addFilter(_report_a_logged_error)
    emit(CommandEnded(_status_of(lambda: _become("python3", ["python3", "command.py", *arguments]))))
    for name in state.job["outputs"]:
        if Path(name).is_file():
            emit(FileWritten(name, Path(name).read_text()))


def install() -> None:
    hooks["mp_tuner"] = _mp_tuner
    hooks["_ensure_kids_compiled"] = lambda _: lambda *_, **__: False
    hooks["run_perftest"] = lambda _: lambda *_, **__: (Unknown(), _MICROSECONDS)
