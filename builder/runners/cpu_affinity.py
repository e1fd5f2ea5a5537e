"""Runs inside the image, on Python 3.10, and then becomes the job's command."""

import os
import sys
from pathlib import Path

SHARE_VARIABLE = "DAYZERO_CPU_SHARE"  # for servers that share a node: "2 4 8" is from two eighths to four


def keep_to_its_share() -> None:
    if share := os.environ.get(SHARE_VARIABLE):
        first, end, whole = map(int, share.split())
        cpus = sorted(os.sched_getaffinity(0), key=_place_of)
        start = len(cpus) * first // whole
        os.sched_setaffinity(0, cpus[start : max(len(cpus) * end // whole, start + 1)])


def _place_of(cpu: int) -> list[int]:
    """So that the threads of one core, and the cores of one socket, stand together."""
    topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    files = (topology / "physical_package_id", topology / "core_id")
    return [*(int(file.read_text()) for file in files if file.is_file()), cpu]


def allow_for_fewer_cpus() -> None:
    """sglang pins each rank to a share of all the node's CPUs, and stops if it may not use one of them."""
    ours = len(os.sched_getaffinity(0))
    every = os.cpu_count() or 0
    if ours < every and os.environ.get("SGLANG_SET_CPU_AFFINITY", "").lower() in ("1", "true"):
        os.environ["SGLANG_SET_CPU_AFFINITY"] = "0"
        cause = f"the job has {ours} of the node's {every} CPUs"
        print(f"dayzero job: warning: {cause}, so SGLANG_SET_CPU_AFFINITY is off; speeds may differ", flush=True)


if __name__ == "__main__":
    keep_to_its_share()
    allow_for_fewer_cpus()
    os.execvp(sys.argv[1], sys.argv[1:])
