"""Where a dry run's process runs: with an interpreter of this machine, or in a built image."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from builder.support import process
from builder.support.context import Context
from builder.support.environments import pip_environment
from builder.support.errors import BadInput
from builder.support.files import content_key

if TYPE_CHECKING:
    from builder.runners.interface import Runner
    from builder.runners.site import ImageToRun

EVENTS = "events.jsonl"


class DryRunHost(Protocol):
    @property
    def identity(self) -> str: ...

    @property
    def holds_the_sources(self) -> bool: ...

    def run(self, folder: Path, seconds: float) -> process.Finished:
        """Run the package `simulator` of this folder, in the folder."""


class Interpreter:
    holds_the_sources = False

    def __init__(self, python: str | Path) -> None:
        found = shutil.which(os.path.expanduser(python))
        if found is None:
            raise BadInput(
                f"there is no interpreter at {python}", hint="give --python a program, such as venv/bin/python"
            )
        self.path = Path(os.path.abspath(found))

    @property
    def identity(self) -> str:
        installed = self.path.parent.parent.glob("lib/python3*/site-packages/*.dist-info")
        return content_key(str(self.path), sorted(folder.name for folder in installed))

    def install(self, wheels: Sequence[str], target: Path) -> process.Finished:
        """Into a folder of their own, with nothing that they require."""
        options = ["--no-deps", "--no-compile", "--no-input", "--only-binary=:all:", "--ignore-requires-python"]
        command = [sys.executable, "-m", "pip", "--python", str(self.path), "install", "--target", str(target)]
        return process.run([*command, *options, *wheels], env=pip_environment())

    def run(self, folder: Path, seconds: float) -> process.Finished:
        command: process.Command = [self.path, "-s", "-E", "-m", "simulator"]
        return process.run(command, cwd=folder, env={"TMPDIR": str(folder)}, timeout=seconds)


def runner_without_gpu(wanted: "ImageToRun", context: Context) -> "Runner":
    """For containers of a built image, in this machine's engine."""
    from builder.oci.engine.client import Engine
    from builder.runners.container import ContainerRunner
    from builder.runners.engine_site import into_engine
    from builder.runners.nodes import describe_node

    engine = Engine()
    image, ref = wanted.open(False)
    node = replace(describe_node(engine.link), gpus=[])
    return ContainerRunner(engine, node, into_engine(engine, image, ref, wanted.name, context))


class InImage:
    """A container with no GPU, of a built image."""

    holds_the_sources = True

    def __init__(self, wanted: "ImageToRun", context: Context) -> None:
        self._runner = runner_without_gpu(wanted, context)
        self.identity = wanted.open(False)[0].digest

    def run(self, folder: Path, seconds: float) -> process.Finished:
        from builder.runners.interface import Job

        job = Job(["python3", "-B", "-m", "simulator"], folder, folder / "log", outputs=[EVENTS])
        with self._runner.start(job) as running:
            code = running.wait(seconds)
        return process.Finished(code or 0, "", job.log.read_text(errors="replace"), timed_out=code is None)
