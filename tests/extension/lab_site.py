"""A runner in one file: a lab's machine, which here runs the scripted server as a process."""

import contextlib
import sys
from dataclasses import replace

from builder.records.builds import runnable_image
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

    def open(self, recipe, ref, context, needs_gpu):
        image, _ = runnable_image(recipe, ref, context)
        return Target(LabRunner(), image.digest, [recipe.gpu], image=image)

    def for_command(self, recipe, ref, context):
        return CommandPlace(LocalRunner(), {"LAB": self.worker.name})
