"""A pod that runs: giving it its job, following it, and reaching its server."""

import io
import json
import re
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import Popen

from builder.runners.container_settings import SERVER_PORT
from builder.runners.interface import Job, JobLost
from builder.runners.kubernetes import in_pod, tunnel
from builder.runners.kubernetes.kubectl import COMMAND_SECONDS, Kubectl, NoAnswer
from builder.runners.kubernetes.pod_status import raise_if_lost
from builder.support import process
from builder.support.files import text_lines, write_atomic

PYTHON = ("python3", "-I", "-S")  # it starts at once, and nothing of the image's is imported
SILENCE_SECONDS = 90  # after which a pod counts as lost
_TRANSFER_SECONDS = 1800


def pause_after(seconds: float) -> float:
    """Until the next question about something that has taken so long. The API server is shared."""
    return min(0.3 + seconds / 20, 10)


class RunningPod:
    def __init__(self, kubectl: Kubectl, name: str, job: Job) -> None:
        self.name = name
        self._kubectl = kubectl
        self._job = job
        self._reporting = threading.Lock()
        self._writing = threading.Lock()
        self._is_over = threading.Event()
        self._log_size = 0
        self._code: int | None = None
        self._error: Exception | None = None
        self._tunnel: Popen[bytes] | None = None

    def _raise_if_lost(self) -> None:
        with suppress(NoAnswer):
            raise_if_lost(self.name, self._kubectl.get("pod", self.name))

    def _ask(self, action: str, request: bytes, seconds: float = COMMAND_SECONDS) -> dict[str, bytes]:
        """Each action bears being repeated."""
        command = self._kubectl.in_pod(self.name, [*PYTHON, str(in_pod.SCRIPT), action, str(len(request))])
        deadline = time.monotonic() + SILENCE_SECONDS
        while True:
            finished = process.run(command, stdin=request, timeout=seconds)
            with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(finished.output)) as answer:
                return {name: answer.read(name) for name in answer.namelist()}
            self._raise_if_lost()
            if time.monotonic() > deadline or self._is_over.wait(1):
                raise JobLost(f"the pod {self.name} was lost: it does not answer", details=finished.last_lines(1))

    def output_of(self, command: Sequence[str], seconds: float = _TRANSFER_SECONDS) -> bytes:
        answer = self._ask("call", json.dumps(command).encode(), seconds)
        if int(answer["status"]):
            complaint = answer["stderr"].decode(errors="replace").splitlines()[-1:]
            raise JobLost(f"a command of dayzero's failed in the pod {self.name}", details=complaint)
        return answer["stdout"]

    def shell(self, script: str) -> str:
        return self.output_of(["sh", "-c", script], COMMAND_SECONDS).decode(errors="replace")

    def submit(self, command: Sequence[str], kernels: str | None) -> None:
        """`kernels` is the folder in which it keeps what it compiles."""
        job = self._job
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", strict_timestamps=False) as archive:
            archive.writestr(
                in_pod.JOB.name, json.dumps({"command": command, "env": dict(job.env), "kernels": kernels})
            )
            archive.write(tunnel.__file__, in_pod.TUNNEL.name)
            for path in () if job.serves else job.folder.rglob("*"):
                archive.write(path, in_pod.WORK.name / path.relative_to(job.folder))
        self._ask("submit", packed.getvalue(), _TRANSFER_SECONDS)

    def _catch_up(self) -> None:
        job = self._job
        with self._reporting:
            answer = self._ask("report", json.dumps({"log_from": self._log_size, "outputs": job.outputs}).encode())
            with self._writing:
                if self._is_over.is_set():  # the job's folder may be gone
                    return
                with job.log.open("ab") as log:
                    self._log_size += log.write(answer["log"])
                for name in job.outputs:
                    if (content := answer.get(f"outputs/{name}")) is not None:
                        write_atomic(job.folder / name, content)
            if answer["status"]:
                self._code = int(answer["status"])

    def _follow(self) -> None:
        began = time.monotonic()
        try:
            while not self._is_over.wait(pause_after(time.monotonic() - began)):
                self._catch_up()
        except Exception as error:  # the job's own thread raises it
            self._error = error
            if self._tunnel:
                self._tunnel.kill()  # or each request to a lost node would wait out its time

    @contextmanager
    def followed(self) -> Iterator[None]:
        """Meanwhile its log and outputs are copied here, and its lease is renewed."""
        threading.Thread(target=self._follow, daemon=True).start()
        try:
            yield
        finally:
            with self._writing:
                self._is_over.set()

    def exit_code(self) -> int | None:
        if self._code is not None:
            return self._code
        if self._error:
            raise self._error
        if self._tunnel and self._tunnel.poll() is not None:
            self._raise_if_lost()
            raise JobLost(f"the connection to the pod {self.name} broke")
        return None

    def settle(self) -> None:
        if self.exit_code() is None:
            self._catch_up()
            self.exit_code()

    @contextmanager
    def tunnelled(self) -> Iterator[str]:
        """The server's address. The tunnel is a process of its own, so that it does not slow the client that is timed."""
        far_end = self._kubectl.in_pod(self.name, [*PYTHON, str(in_pod.TUNNEL), "in-the-pod", str(SERVER_PORT)])
        near_end = [sys.executable, "-I", tunnel.__file__, "here", *far_end]
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "log")
            with process.background(near_end, log, cwd=Path.cwd(), env={}) as running:
                deadline = time.monotonic() + COMMAND_SECONDS
                while not (port := re.search(rf"{tunnel.LISTENING}(\d+)\n", log.read_text(errors="replace"))):
                    if running.poll() is not None or time.monotonic() > deadline:
                        self._raise_if_lost()
                        raise JobLost(f"the pod {self.name} cannot be reached", details=list(text_lines(log))[-1:])
                    time.sleep(0.05)
                self._tunnel = running
                yield f"http://127.0.0.1:{port[1]}"
