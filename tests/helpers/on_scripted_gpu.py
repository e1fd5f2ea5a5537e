"""As a program: `dayzero` in a process that can be killed, with the GPU that the tests' fixtures give.

It notes each GPU job that it starts in the file `jobs` of the current folder.
"""

import sys
from pathlib import Path

import pytest

from builder.cli.main import main
from builder.runners.container import ContainerRunner
from tests.helpers.gpus import use_idle_gpu
from tests.helpers.scripted_clock import use_scripted_clock

patches, start = pytest.MonkeyPatch(), ContainerRunner.start


def noting(runner, job):
    with open("jobs", "a") as jobs:
        jobs.write(f"{job.log}\n" if job.gpus else "")
    return start(runner, job)


use_idle_gpu(Path.cwd(), patches)
use_scripted_clock(patches)
patches.setattr(ContainerRunner, "start", noting)
sys.exit(main(sys.argv[1:]))
