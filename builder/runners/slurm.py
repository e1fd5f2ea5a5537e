"""Jobs as Slurm batch jobs of one node. Their folders must be on a file system that the nodes share."""

import re
import shlex
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from builder.runners.gpu_memory import CANNOT_TELL, STILL_BUSY_ADVICE, UNKNOWN, busy_gpus_command
from builder.runners.hidden_key import KEY_VARIABLE, with_hidden_key
from builder.runners.interface import HOST, OWN_LINE, OWN_WARNING, PORT, Job, JobLost, Running, last_lines, own_lines
from builder.runners.kernel_caches import KernelCaches
from builder.runners.slurm_containers import Container
from builder.support import process
from builder.support.errors import BadInput, Unavailable
from builder.support.lifelines import tied
from builder.support.progress import Progress
from builder.support.settings import gpu_wait

_STARTED, _ENDED, _BUSY = (f"{OWN_LINE} {word}" for word in ("started", "ended", "the GPUs stayed busy"))
_LOST = {
    "BOOT_FAIL",
    "CANCELLED",
    "DEADLINE",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "REVOKED",
    "SUSPENDED",
    "TIMEOUT",
}
_CONTROLLER_PATIENCE = 600
_SHARED_FILE_PATIENCE = 60
_COMMAND_SECONDS = 120
_CONTAINER_PATIENCE = 7200  # Apptainer converts tens of gigabytes on first use
_FIRST_PORT = 20000
_PORTS = 10000
_CONTROLLER_AWAY = re.compile(r"Unable to contact|Socket timed out|temporarily unavailable", re.IGNORECASE)
_GPU_OPTIONS = ("--gres", "--gpus", "-G")
_SHARE_OPTIONS = ("--oversubscribe", "--cpus-per-", "--mincpus", "-c", "-s")
_MEMORY_OPTIONS = ("--mem=", "--mem-per-")


def whole_node(options: Sequence[str]) -> list[str]:
    """The options that ask for all of a node's CPUs and memory, unless the user has asked for a share of it."""
    if any(option.startswith(_SHARE_OPTIONS) for option in options):
        return []
    has_memory = any(option == "--mem" or option.startswith(_MEMORY_OPTIONS) for option in options)
    return ["--exclusive"] if has_memory else ["--exclusive", "--mem=0"]


def cpus_for_each_gpu(nodes: str) -> int | None:
    """From sinfo's CPUs and resources of each node: the largest share that all the nodes with GPUs can give."""
    shares = []
    for cpus, resources in re.findall(r"^(\d+)\S* (.*)", nodes, re.MULTILINE):
        if gpus := sum(map(int, re.findall(r"\bgpu:(?:[^:,(]+:)?(\d+)(?=[,(]|\s*$)", resources))):
            shares.append(max(int(cpus) // gpus, 1))
    return min(shares, default=None)


def _until_gpus_are_free(job: Job) -> str:
    return f"""deadline=$(($(date +%s) + {gpu_wait():.0f}))
while busy=$({busy_gpus_command(job.gpus, job.env)}); [ -n "$busy" ]; do
  if [ "$busy" = {UNKNOWN} ]; then echo {shlex.quote(f"{OWN_WARNING} {CANNOT_TELL}")}; break; fi
  if [ "$(date +%s)" -ge "$deadline" ]; then printf '%s\\n' "$busy" '{_BUSY}' '{_ENDED}'; exit 1; fi
  sleep 2
done"""


def batch_script(job: Job, container: Container) -> str:
    """The first own line is printed inside the container, so one that cannot start is told from a failed command."""
    env = {"PYTHONUNBUFFERED": "1", **container.env, **job.env}
    key = env.pop(KEY_VARIABLE, None)  # the others stand on srun's command line
    settings = [f"{name}={value}" for name, value in env.items()]
    announced = ["sh", "-c", f'echo "{_STARTED}"; exec "$@"', "job", "env", *settings, *container.command(job)]
    words = [{HOST: '"$host"', PORT: '"$port"'}.get(word) or shlex.quote(word) for word in announced]
    lines = ["#!/bin/sh", f"cd {shlex.quote(str(job.folder))} || exit"]
    if key:
        lines.append(f"export {container.passed_in(KEY_VARIABLE)}={shlex.quote(key)}")
    if job.serves:
        lines += [
            r"""host=$(scontrol -o show node "$SLURMD_NODENAME" | sed -n 's/.* NodeAddr=\([^ ]*\).*/\1/p')""",
            f"port=$(({_FIRST_PORT} + SLURM_JOB_ID % {_PORTS}))",
        ]
    if job.serves and job.gpus:
        lines.append(_until_gpus_are_free(job))
    lines += [
        f"{container.prefix(job)} {' '.join(words)}",
        "status=$?",
        f"printf '\\n%s\\n' '{_ENDED}'",
        'exit "$status"',
    ]
    return "\n".join(lines) + "\n"


def _fields(text: str) -> dict[str, str]:
    return dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", text)))  # a later one may be part of a path or a comment


class _Submitted:
    def __init__(self, number: str, job: Job) -> None:
        self._number = number
        self._job = job
        self._began = self._heard = time.monotonic()
        self._ask_at = 0.0
        self._code: int | None = None
        self.node: str | None = None

    def _lost(self, cause: str, hint: str | None = None) -> JobLost:
        return JobLost(f"Slurm job {self._number} {cause}", details=last_lines(self._job.log, 3), hint=hint)

    def _describe(self) -> dict[str, str] | None:
        shown = process.run(["scontrol", "-o", "show", "job", self._number], timeout=_COMMAND_SECONDS)
        if shown.returncode == 0 and not shown.timed_out:
            self._heard = time.monotonic()
            return _fields(shown.stdout)
        if "Invalid job id" in shown.stderr:
            raise self._lost("is no longer known to Slurm")
        if time.monotonic() - self._heard > _CONTROLLER_PATIENCE:
            raise self._lost(f"is out of sight: {' '.join(shown.last_lines(1))}")
        return None

    def exit_code(self) -> int | None:
        now = time.monotonic()
        if self._code is not None or now < self._ask_at:
            return self._code
        self._ask_at = now + min(0.2 + (now - self._began) / 20, 15)  # the controller is shared
        fields = self._describe() or {}
        state = fields.get("JobState")
        # In a grace period the job is signalled, and may end by itself as if it had failed.
        if state in _LOST or fields.get("PreemptTime", "None") != "None":
            advice = {"TIMEOUT": "--slurm-option=--time=...", "OUT_OF_MEMORY": "--slurm-option=--mem=..."}
            raise self._lost(f"was lost: {state if state in _LOST else 'PREEMPTED'}", advice.get(str(state)))
        if state == "RUNNING":
            self.node = fields["BatchHost"]
        elif state in ("COMPLETED", "FAILED"):
            self._code = self._finished(fields["ExitCode"])
        return self._code

    def _finished(self, exit_code: str) -> int:
        status, signal = map(int, exit_code.split(":"))
        deadline = time.monotonic() + (0 if signal else _SHARED_FILE_PATIENCE)
        while _ENDED not in (own := own_lines(self._job.log)) and time.monotonic() < deadline:
            time.sleep(0.1)
        if _ENDED not in own:
            raise self._lost("left no whole log", "keep the cache and the report folder where the nodes can write")
        if _BUSY in own:
            raise self._lost("found its GPUs in use, and they stayed so", STILL_BUSY_ADVICE)
        if _STARTED not in own:
            raise self._lost("could not start its container", "check that the nodes can pull the image")
        return status

    def wait_for_start(self, seconds: float) -> None:
        """What comes before the job's own command must not use up the time that its server has to become ready."""
        deadline = time.monotonic() + seconds
        while self.exit_code() is None and _STARTED not in own_lines(self._job.log):
            if time.monotonic() > deadline:
                raise self._lost(f"did not start its container within {seconds:.0f} s")
            time.sleep(0.2)

    def url(self) -> str:
        shown = process.run(["scontrol", "-o", "show", "node", str(self.node)], timeout=_COMMAND_SECONDS)
        if not (address := _fields(shown.stdout).get("NodeAddr")):
            raise self._lost(f"runs on {self.node}, whose address Slurm does not give")
        return f"http://{address}:{_FIRST_PORT + int(self._number) % _PORTS}"

    def settle(self) -> None:
        """Slurm takes minutes to notice a dead node, so ask the node itself before its silence counts as a fault."""
        probe = ["srun", f"--jobid={self._number}", "--overlap", "--ntasks=1", "--quiet", "true"]
        answered = process.run(probe, timeout=_COMMAND_SECONDS)
        for _ in range(10):
            self._ask_at = 0
            if self.exit_code() is not None or (answered.returncode == 0 and not answered.timed_out):
                return
            time.sleep(1)
        raise self._lost(f"does not answer on {self.node}")


class SlurmRunner:
    def __init__(
        self, options: Sequence[str], container: Container, progress: Progress, kernels: KernelCaches | None = None
    ) -> None:
        self._options = options
        self._container = container
        self._progress = progress
        self._kernels = kernels

    @contextmanager
    def _container_for(self, job: Job) -> Iterator[Container]:
        if not (caches := self._kernels and self._kernels.of(job)):
            yield self._container
            return
        with caches.claim("slurm") as store:
            yield replace(self._container, kernels=caches.cache.folder("kernels", store, lambda folder: None))

    def _share_of_a_node(self, job: Job) -> list[str]:
        if job.serves:
            return whole_node(self._options)
        if not job.tunes or any(option.startswith((*_SHARE_OPTIONS, "--exclusive")) for option in self._options):
            return []
        nodes = process.run(["sinfo", "--noheader", "--Node", "--format=%c %G"], timeout=_COMMAND_SECONDS)
        if (cpus := cpus_for_each_gpu(nodes.stdout)) is None:
            self._progress.say(
                "warning: sinfo lists no GPUs, so the tuner gets Slurm's default CPUs; name them with --slurm-option"
            )
            return []
        return [f"--cpus-per-task={cpus * job.gpus}"] if cpus > 1 else []

    def _submit(self, job: Job, name: str, container: Container) -> str:
        has_gpus = any(option.startswith(_GPU_OPTIONS) for option in self._options)
        gpus = [f"--gres=gpu:{job.gpus}"] if job.gpus and not has_gpus else []
        output = str(job.log) if "\\" in str(job.log) else str(job.log).replace("%", "%%")
        ours = ["--parsable", "--no-requeue", "--nodes=1", f"--job-name={name}", f"--output={output}", "--export=ALL"]
        job.log.write_bytes(b"")
        submitted = process.run(
            ["sbatch", *gpus, *self._share_of_a_node(job), *self._options, *ours],
            cwd=job.folder,
            stdin=batch_script(job, container).encode(errors="surrogateescape"),
            timeout=_COMMAND_SECONDS,
        )
        if number := re.search(r"^\d+", submitted.stdout, re.MULTILINE):
            return number[0]
        if submitted.timed_out or _CONTROLLER_AWAY.search(submitted.stderr):
            raise JobLost("Slurm's controller does not answer", details=submitted.last_lines(2))
        raise BadInput(
            "Slurm refused the job",
            details=submitted.last_lines(3),
            hint="give the partition, account and GPUs with --slurm-option=--partition=NAME and the like",
        )

    @contextmanager
    def start(self, job: Job) -> Iterator[Running]:
        job = with_hidden_key(job)
        name = f"dayzero-{uuid.uuid4().hex[:12]}"
        cancel = ["scancel", "--quiet", f"--name={name}"]  # by name, so that an interrupted sbatch is covered too

        def stop() -> None:
            if process.run(cancel, timeout=_COMMAND_SECONDS).returncode:
                self._progress.say(f"warning: the job may still be queued; run: {shlex.join(cancel)}")

        if job.loopback_only:
            raise BadInput(
                "with several tokenizer workers sglang takes no API key, so this server would be open to the cluster",
                hint="leave --tokenizer-worker-num out of the profile, or use --runner ssh://NODE",
            )
        if not process.is_installed("sbatch"):
            raise Unavailable("sbatch is not installed", hint="run dayzero on the cluster's login node")
        with self._container_for(job) as container, tied(stop, cancel):
            number = self._submit(job, name, container)
            submitted = _Submitted(number, job)
            with self._progress.task(f"Slurm job {number} waits for a node"):  # no time limit of ours runs meanwhile
                while submitted.exit_code() is None and submitted.node is None:
                    time.sleep(0.1)
            with self._progress.task(f"Slurm job {number} waits for free GPUs and its container"):
                if job.serves:
                    submitted.wait_for_start(gpu_wait() + _CONTAINER_PATIENCE)
            url = submitted.url() if job.serves and submitted.node else None
            yield Running(submitted.exit_code, url, submitted.settle, container.compiled if container.kernels else None)
