"""A pod's own process, and the short commands with which dayzero talks to it. It runs in the image, on Python 3.10.

The job's command, its key and its log stay in the pod's own folder, where neither the pod's spec nor the cluster's logs
show them. The pod outlives the command, so that the outputs can be fetched, but not dayzero: each report renews a lease.
"""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from pathlib import Path

HOME = Path("/dayzero-job")
WORK = HOME / "work"
SCRIPT = HOME / "in_pod.py"
TUNNEL = HOME / "tunnel.py"
JOB = HOME / "job.json"
_LEASE = HOME / "lease"
_LOG = HOME / "log"
_STATUS = HOME / "status"
_KERNELS_KEPT_SECONDS = 7 * 24 * 3600


def _write(path: Path, data: bytes) -> None:
    unfinished = path.with_suffix(".unfinished")
    unfinished.write_bytes(data)
    unfinished.rename(path)


def _tidy_kernel_stores(own: Path) -> None:
    with suppress(OSError):  # the job says so itself if it cannot write there
        own.mkdir(parents=True, exist_ok=True)
        os.utime(own)
        for store in own.parent.iterdir():
            if time.time() - store.stat().st_mtime > _KERNELS_KEPT_SECONDS:
                shutil.rmtree(store)


def _start() -> "subprocess.Popen[bytes]":
    job = json.loads(JOB.read_bytes())
    if job["kernels"]:
        _tidy_kernel_stores(Path(job["kernels"]))
    command = ["sh", "-c", 'exec "$@"', "job", *job["command"]]  # so that one that cannot run has a status too
    env = {**os.environ, **job["env"]}
    with _LOG.open("ab") as log:
        return subprocess.Popen(command, cwd=WORK, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def hold(lease_seconds: float) -> None:
    # An evicted pod leaves no status behind, which could be taken for the command's own.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
    _LEASE.touch()
    job = None
    while time.time() - _LEASE.stat().st_mtime < lease_seconds:
        if job is None and JOB.exists():
            job = _start()
        with suppress(ChildProcessError):
            child, status = os.waitpid(-1, os.WNOHANG)  # any child: the job's orphans are ours to reap
            if job and child == job.pid:
                code = os.waitstatus_to_exitcode(status)
                _write(_STATUS, str(code if code >= 0 else 128 - code).encode())
        time.sleep(0.1)
    sys.exit(f"dayzero has not been heard from for {lease_seconds:g} s, so the pod gives up its GPUs")


def submit(request: bytes) -> dict[str, bytes]:
    if not JOB.exists():  # else only the answer was lost
        WORK.mkdir(exist_ok=True)
        with zipfile.ZipFile(io.BytesIO(request)) as sent:
            sent.extractall(HOME, [name for name in sent.namelist() if name != JOB.name])
            _write(JOB, sent.read(JOB.name))
    return {}


def report(request: bytes) -> dict[str, bytes]:
    """The status is read first, so that the log and the outputs that come with one are whole."""
    asked = json.loads(request)
    _LEASE.touch()
    answer = {"status": _STATUS.read_bytes() if _STATUS.exists() else b""}
    with _LOG.open("a+b") as log:
        log.seek(asked["log_from"])
        answer["log"] = log.read()
    for name in asked["outputs"]:
        with suppress(FileNotFoundError):
            answer[f"outputs/{name}"] = (WORK / name).read_bytes()
    return answer


def call(request: bytes) -> dict[str, bytes]:
    finished = subprocess.run(json.loads(request), capture_output=True, stdin=subprocess.DEVNULL)
    return {"status": str(finished.returncode).encode(), "stdout": finished.stdout, "stderr": finished.stderr}


def main(action: str, number: str) -> None:
    """An answer is a zip archive, since one that was cut short cannot be opened."""
    if action == "hold":
        hold(float(number))
        return
    request = sys.stdin.buffer.read(int(number))
    answer = {"submit": submit, "report": report, "call": call}[action](request)
    with zipfile.ZipFile(sys.stdout.buffer, "w") as archive:
        for name, data in answer.items():
            archive.writestr(name, data)


if __name__ == "__main__":
    main(*sys.argv[1:])
