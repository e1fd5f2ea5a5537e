"""Waiting for a node's GPUs to be free.

The driver takes minutes to reclaim the memory of a large server that has stopped, and RCCL fails in one that starts
meanwhile. That says nothing about the image, so it must never become a verdict.
"""

import os
import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from builder.runners import gpus
from builder.runners.interface import Job, JobLost, Runner, Running, lost_if_unreachable
from builder.runners.nodes import Shell
from builder.support.progress import Progress
from builder.support.settings import gpu_wait

VISIBLE_DEVICES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")  # in the order in which ROCm applies them
UNKNOWN = "unknown"
CANNOT_TELL = "the GPUs' memory use cannot be read, so the server starts without waiting for it"
STILL_BUSY_ADVICE = "stop what uses them, choose others with HIP_VISIBLE_DEVICES, or raise DAYZERO_GPU_WAIT"
# An idle MI355X shows up to 4% and a draining one over 50%, by the measurements in InferenceX's scripts.
_IDLE_PERCENT = 10

# For `sh`, since it runs on the node: here, over ssh, in a Slurm job or in a pod.
_SCRIPT = r"""
count=$1 topology=$2 drm=$3 idle=$4
minors=$(ls "$topology" 2>/dev/null | sort -n | while read -r node; do
  awk '$1 == "gfx_target_version" {gpu = $2} $1 == "drm_render_minor" {minor = $2} END {if (gpu) print minor}' \
    "$topology/$node/properties" 2>/dev/null
done)
for visible in "$ROCR_VISIBLE_DEVICES" "$HIP_VISIBLE_DEVICES"; do
  [ -n "$visible" ] || continue
  minors=$(for index in $(echo "$visible" | tr , ' '); do echo "$minors" | awk -v i="$index" 'NR - 1 == i'; done)
done
busy='' unread=''
[ -n "$minors" ] || unread=yes
for minor in $(echo "$minors" | head -n "$count"); do
  memory="$drm/renderD$minor/device/mem_info_vram"
  used=$(cat "${memory}_used" 2>/dev/null) && total=$(cat "${memory}_total" 2>/dev/null) || { unread=yes; continue; }
  percent=$((used * 100 / total))
  [ "$percent" -le "$idle" ] || busy="${busy:+$busy, }renderD$minor is $percent% full"
done
echo "${busy:-${unread:+unknown}}"
"""


def busy_gpus_command(count: int, visible: Mapping[str, str]) -> str:
    """Shell text that prints which of a job's GPUs are in use: nothing if none is, UNKNOWN if it cannot tell."""
    settings = [f"{name}={visible[name]}" for name in VISIBLE_DEVICES if name in visible]
    arguments = map(str, (count, gpus.KFD_TOPOLOGY, gpus.DRM_DEVICES, _IDLE_PERCENT))
    return shlex.join(["env", *settings, "sh", "-c", _SCRIPT, "busy-gpus", *arguments])


def wait_for_free_gpus(job: Job, visible: Mapping[str, str], shell: Shell, progress: Progress) -> None:
    """`visible` has the variables that choose among the GPUs that the shell sees."""
    command = busy_gpus_command(job.gpus, visible)
    started = time.monotonic()
    patience = gpu_wait()
    busy = shell(command).strip()
    if busy not in ("", UNKNOWN):
        progress.say(f"{busy}; waiting up to {patience:g} s for the GPUs to be free")
    while busy not in ("", UNKNOWN):
        waited = time.monotonic() - started
        if waited > patience:
            raise JobLost(f"the GPUs were not free within {patience:g} s: {busy}", hint=STILL_BUSY_ADVICE)
        time.sleep(min(0.1 + waited / 10, 5))
        busy = shell(command).strip()
    if busy == UNKNOWN:
        progress.say(f"warning: {CANNOT_TELL}")


class WhenGpusAreFree:
    """A runner whose servers wait for their GPUs."""

    def __init__(self, runner: Runner, shell: Shell, progress: Progress) -> None:
        self._runner = runner
        self._shell = shell
        self._progress = progress

    @contextmanager
    def start(self, job: Job) -> Iterator[Running]:
        if job.serves and job.gpus:
            with lost_if_unreachable():
                visible = {**dict.fromkeys(VISIBLE_DEVICES, ""), **os.environ, **job.env}
                wait_for_free_gpus(job, visible, self._shell, self._progress)
        with self._runner.start(job) as running:
            yield running
