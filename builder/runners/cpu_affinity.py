"""Runs inside the image, on Python 3.10, and then becomes the job's command."""

import os
import sys


def allow_for_fewer_cpus() -> None:
    """sglang pins each rank to a share of all the node's CPUs, and stops if it may not use one of them."""
    ours = len(os.sched_getaffinity(0))
    every = os.cpu_count() or 0
    if ours < every and os.environ.get("SGLANG_SET_CPU_AFFINITY", "").lower() in ("1", "true"):
        os.environ["SGLANG_SET_CPU_AFFINITY"] = "0"
        cause = f"the job has {ours} of the node's {every} CPUs"
        print(f"dayzero job: warning: {cause}, so SGLANG_SET_CPU_AFFINITY is off; speeds may differ", flush=True)


if __name__ == "__main__":
    allow_for_fewer_cpus()
    os.execvp(sys.argv[1], sys.argv[1:])
