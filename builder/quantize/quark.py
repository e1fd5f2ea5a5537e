"""Quark, in another interpreter: on this machine, or as a job of a runner."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from builder.dryrun.hosts import Interpreter
from builder.image.on_workers import open_target
from builder.quantize.environment import quark_environment
from builder.recipe.quantize_section import SCHEMES
from builder.recipe.sources.opened_recipe import Recipe
from builder.runners.interface import Job, Runner, last_lines
from builder.runners.local import LocalRunner
from builder.runners.targets import site_of, workers_for
from builder.runners.workers import Pool, Where, Worker
from builder.support.errors import BadInput, CheckFailed
from builder.support.files import code_hash, content_key, readable_json

_ENV = {"QUARK_LOG_LEVEL": "warning", "HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}


class QuarkTemplate(NamedTuple):
    exclude: Sequence[str]
    splits: Mapping[str, Sequence[str]]  # by the ending of a tensor of fused experts, the parts of each expert


@dataclass(frozen=True)
class Quark:
    version: str
    templates: Mapping[str, QuarkTemplate]
    schemes: Mapping[str, Mapping[str, Any]]  # the quantization_config that it writes


class QuarkJobs:
    def __init__(
        self, recipe: Recipe, version: str, python: str | Path | None, device: str, image: str | None, where: Where
    ) -> None:
        self.context = recipe.context
        self.device = device
        workers = workers_for(where, "local", may_share_machine=True)
        if not all(site_of(worker).shares_files for worker in workers):
            raise BadInput(
                "quantize needs the weights and its output on a disk that this machine sees, so it cannot use ssh or Kubernetes",
                hint="run it on that node, or use --runner slurm",
            )
        if device != "cpu" and not python:
            raise BadInput("dayzero's own Quark has a torch for the CPU", hint="name one for the GPU, with --python")
        if image and not workers[0].uses_image:
            raise BadInput("--image goes with a runner that enters one", hint="add --runner engine")
        self.pool = Pool(workers, recipe.context.progress)
        self._python = python
        self._version = version
        self._is_here = site_of(workers[0]).runs_processes_here

        @cache
        def runner_on(worker: Worker) -> Runner:
            if self._is_here:
                return LocalRunner()
            return open_target(recipe.manifest, image, worker, self.context, needs_gpu=device != "cpu").runner

        self._runner_on = runner_on

    def _interpreter(self) -> tuple[str, list[Path]]:
        """With the folders that a container needs for it."""
        if self._python:
            return str(Interpreter(self._python).path if self._is_here else self._python), []
        environment = Path(os.path.realpath(quark_environment(self._version, self.context)))
        return str(environment / "bin" / "python"), [environment]

    def run(
        self,
        worker: Worker,
        orders: Mapping[str, Any],
        folder: Path,
        source: Path | None = None,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        """`folder` has been given the worker's code."""
        (python, reads) = self._interpreter()
        name = f"job-{uuid.uuid4().hex[:8]}"
        is_local = self._is_here
        (folder / f"{name}.json").write_bytes(readable_json(orders))
        sources = [source] if source else []
        command = [python, "-s", "-m", "worker", f"{name}.json", *map(str, sources)]
        env = _ENV | ({"PATH": f"{os.path.dirname(python)}{os.pathsep}{os.environ['PATH']}"} if is_local else {})
        job = Job(command, folder, folder / f"{name}.log", env, reads=reads + sources, gpus=int(self.device != "cpu"))
        with self._runner_on(worker).start(job) as running:
            code = running.wait(tick=tick)
        if code != 0:
            raise CheckFailed(
                f"Quark ended with status {code}" + (", as when memory runs out" if code in (-9, 137) else ""),
                details=last_lines(job.log, 3),
                hint="fix the cause and run the command again; finished shards are kept",
            )

    def describe(self) -> Quark:
        """It takes many seconds to import, so the answer is remembered for an interpreter of this machine."""
        cache = self.context.cache
        is_known = self._is_here or not self._python
        key = is_known and content_key(Interpreter(self._interpreter()[0]).identity, code_hash("quantize/worker"))
        if not key or (found := cache.recall("quark", key)) is None:
            orders = {"task": "describe", "answer": "answer.json", "schemes": sorted(set(SCHEMES.values()))}
            with cache.scratch() as folder, self.context.progress.task("reading Quark's templates"):
                put_worker(folder)
                self.pool.run([lambda worker: self.run(worker, orders, folder)])
                found = json.loads((folder / "answer.json").read_bytes())
            if key:
                cache.remember("quark", key, found)
        templates = {name: QuarkTemplate(**entry) for name, entry in found["templates"].items()}
        return Quark(found["version"], templates, found["schemes"])


def put_worker(folder: Path) -> None:
    shutil.copytree(Path(__file__).with_name("worker"), folder / "worker", ignore=shutil.ignore_patterns("*.pyc"))
