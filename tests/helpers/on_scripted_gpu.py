"""As a program: `dayzero` in a process that can be killed, with the GPU that the tests' fixtures give.

It notes each GPU job that it starts in the file `jobs` of the current folder, and is killed as it says the words in KILLED_AT.
"""

import os
import signal
import sys
from pathlib import Path

import pytest

from builder.cli import output
from builder.cli.main import main
from builder.runners.container import ContainerRunner
from tests.helpers.gpus import use_idle_gpu
from tests.helpers.scripted_clock import use_scripted_clock

patches, start = pytest.MonkeyPatch(), ContainerRunner.start


def noting(runner, job):
    flag = "--speculative-num-steps"
    depth = job.command[job.command.index(flag) + 1] if flag in job.command else 0
    with open("jobs", "a") as jobs:
        if job.serves:
            jobs.write(f"{job.folder.name.rpartition('-')[0]} at {depth}\n")
        elif job.gpus:
            jobs.write("tuner\n" if job.tunes else "quick checks\n")
    return start(runner, job)


def telling(message, *more):
    tell(message, *more)
    if (words := os.environ.get("KILLED_AT")) and words in message:
        os.kill(os.getpid(), signal.SIGKILL)


tell = output.tell
patches.setattr(output, "tell", telling)
use_idle_gpu(Path.cwd(), patches)
use_scripted_clock(patches)
patches.setattr(ContainerRunner, "start", noting)
sys.exit(main(sys.argv[1:]))
