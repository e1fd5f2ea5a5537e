"""Runs in a container of the image, on Python 3.10, with no GPU: has the image's compilers make kernels.

`kernel_folders.py` and `request.json` lie beside it. Each result is an archive in that folder.
"""

import hashlib
import importlib
import importlib.util
import inspect
import json
import multiprocessing
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_HERE = Path(__file__).resolve().parent
_BYTES_FOR_A_WORKER = 2560 << 20  # as aiter's aot/flydsl/common.py reckons
kernel_folders = importlib.import_module("kernel_folders")


class RowJob(NamedTuple):
    """One call of aiter's `compile_one_config`."""

    key: str
    entry_point: Any
    arguments: dict[str, Any]


def _save(caches: str, name: str) -> None:
    kernel_folders.note_site(caches)
    unfinished = _HERE / f"{name}.unfinished"
    with unfinished.open("wb") as stream:
        kernel_folders.pack(caches, stream)
    unfinished.rename(_HERE / f"{name}.tar")


def _entry_point(name: str) -> Any:
    """None if this aiter has no such module. One that cannot be imported is an error."""
    package = importlib.util.find_spec("aiter")
    if package is None or not Path(package.origin or "").with_name("aot").joinpath("flydsl", f"{name}.py").is_file():
        return None
    return importlib.import_module(f"aiter.aot.flydsl.{name}")


def _row_jobs(request: dict[str, Any]) -> Iterator[RowJob]:
    for table, names in request["tables"].items():
        for entry_point in filter(None, map(_entry_point, names)):
            for arguments in entry_point.parse_csv(str(_HERE / table)):
                described = repr((entry_point.__name__, sorted(arguments.items())))
                yield RowJob(hashlib.sha256(described.encode()).hexdigest()[:32], entry_point, arguments)


def list_rows(request: dict[str, Any]) -> None:
    names = {job.key: str(job.arguments.get("kernel_name")) for job in _row_jobs(request)}
    (_HERE / "jobs.json").write_text(json.dumps(names))


def _compile_row(job: RowJob) -> None:
    """With an empty cache, so that its archive has all of its kernels and no others."""
    caches = tempfile.mkdtemp()
    os.environ["FLYDSL_RUNTIME_CACHE_DIR"] = f"{caches}/flydsl"
    if job.entry_point.compile_one_config(**job.arguments)["compile_time"] is not None:  # aiter prints the cause
        _save(caches, job.key)


def compile_rows(request: dict[str, Any]) -> None:
    """Each in a fork of its own: FlyDSL remembers what it has compiled, and LLVM may abort."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    at_once = max(min(len(os.sched_getaffinity(0)), memory // _BYTES_FOR_A_WORKER), 1)
    jobs = {job.key: job for job in _row_jobs(request)}
    waiting = [jobs[key] for key in request["keys"]]
    running: dict[Any, Any] = {}
    while waiting or running:
        while waiting and len(running) < at_once:
            worker = multiprocessing.get_context("fork").Process(target=_compile_row, args=(waiting.pop(),))
            worker.start()
            running[worker.sentinel] = worker
        for ended in multiprocessing.connection.wait(list(running)):
            running.pop(ended).join()


def compile_module(request: dict[str, Any]) -> None:
    """As aiter's `compile_ops` does when it finds no module."""
    caches = tempfile.mkdtemp()
    os.environ["AITER_JIT_DIR"] = f"{caches}/aiter"
    core = importlib.import_module("aiter.jit.core")
    settings = {**core.get_args_of_build(request["module"]), "md_name": request["module"]}
    if os.path.exists(settings.get("hip_clang_path") or ""):
        os.environ["HIP_CLANG_PATH"] = settings["hip_clang_path"]
    parameters = inspect.signature(core.build_module).parameters
    core.build_module(**{name: value for name, value in settings.items() if name in parameters})
    _save(caches, "kernels")


def dry_run(request: dict[str, Any]) -> None:
    caches = str(_HERE / "caches")
    kernel_folders.start_job(caches, "kept")
    subprocess.run([sys.executable, "-B", "-m", "simulator"], check=False)  # its events say how it ended
    _save(caches, "kernels")


if __name__ == "__main__":
    actions = {action.__name__: action for action in (list_rows, compile_rows, compile_module, dry_run)}
    actions[sys.argv[1]](json.loads((_HERE / "request.json").read_text()))
