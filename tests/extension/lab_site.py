"""A runner in one file: a lab's machine, which here runs the scripted server as a process."""

import contextlib
import sys
from dataclasses import replace

from builder.runners.local import LocalRunner
from builder.runners.site import CommandPlace, Site, Target
from tests.helpers.tools import PROJECT


class LabRunner:
    @contextlib.contextmanager
    def start(self, job):
        arguments = job.command[job.command.index("sglang.launch_server") + 1 :]
        command = [sys.executable, "-m", "tests.helpers.scripted_server", *arguments]
        with LocalRunner().start(replace(job, command=command, folder=PROJECT)) as running:
            yield running


class LabSite(Site):
    scheme = "lab"

    def open(self, wanted, context, needs_gpu):
        image, _ = wanted.open(False)
        return Target(LabRunner(), image.digest, [wanted.gpu], image=image)

    def for_command(self, wanted, context):
        return CommandPlace(LocalRunner(), {"LAB": self.worker.name})
