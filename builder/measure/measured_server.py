"""The server that `bench` and `eval` measure, and the report that names it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from builder.image.latest_build import require_current_build
from builder.image.on_workers import open_target
from builder.image.started_server import StartedServer
from builder.measure.comparison import REPORT_FORMAT
from builder.recipe.sources.opened_recipe import Recipe
from builder.runners.server.benchmark_switches import faking_variables, refuse_switches
from builder.runners.server.choice import ServerChoice
from builder.runners.server.client import Server
from builder.runners.server.launch import launched, wait_until_ready
from builder.runners.server.profile import Profile
from builder.runners.site import Target
from builder.runners.targets import workers_for
from builder.runners.workers import Worker
from builder.support.errors import BadInput
from builder.support.files import readable_json, write_atomic
from builder.support.progress import Progress
from builder.support.reports import keep_report
from builder.support.secrets import redact_document
from builder.support.verdicts import Verdict


def new_report(kind: str, recipe: Recipe) -> dict[str, Any]:
    return {
        "format": REPORT_FORMAT,
        "kind": kind,
        "manifest": recipe.manifest.name,
        "image_digest": None,
        "hardware": {},
        "servers": {},
        "accepted": recipe.manifest.accept.to_json(),
    }


def _describe(server: Server, name: str, report: dict[str, Any], progress: Progress) -> None:
    report["servers"][name] = server.settings()
    if server.is_on_cpu():
        report["hardware"]["on_cpu"] = True
        progress.say("warning: the server runs on the CPU, so these figures say nothing about a GPU")


def _place_for(recipe: Recipe, choice: ServerChoice, profile: Profile) -> tuple[Worker, Target]:
    worker, *others = workers_for(choice.where)
    if others:
        raise BadInput("a measurement runs on one node", hint="name one --runner, and leave out --workers")
    if not choice.image and worker.uses_image:
        require_current_build(recipe, to_publish=False)
    return worker, open_target(recipe.manifest, choice.image, worker, recipe.context, needs_gpu=not profile.on_cpu)


@contextmanager
def ready_server(
    recipe: Recipe,
    choice: ServerChoice,
    profile: Profile,
    folder: Path,
    report: dict[str, Any],
    started: StartedServer | None = None,
    before_start: Callable[[Worker, Target], object] = lambda worker, target: None,
) -> Iterator[Server]:
    """It is described in the report."""
    progress = recipe.context.progress
    if choice.url:
        wait_until_ready(server := Server(choice.url, choice.request_timeout), choice.timeout, progress)
        _describe(server, "server", report, progress)
        yield server
        return
    worker, target = (started.worker, started.target) if started else _place_for(recipe, choice, profile)
    refuse_switches(faking_variables(target.image.environment if target.image else {}), "the image", "build it again")
    report["image_digest"] = target.digest
    report["hardware"]["gpus"] = target.gpus
    report["worker"] = worker.name
    before_start(worker, target)
    model = choice.model_path or recipe.manifest.model
    log = folder / f"{profile.name}.log"
    starting = launched(target.runner, profile, model, log, choice.timeout, choice.request_timeout, progress)
    with nullcontext(started.server) if started else starting as server:
        _describe(server, profile.name, report, progress)
        yield server


def save_report(report: dict[str, Any], folder: Path, recipe: Recipe) -> Path:
    path = folder / f"{report['kind']}.json"
    report.update(redact_document(report))
    write_atomic(path, readable_json(report))
    keep_report(report, report["kind"], recipe.context.cache)
    return path


@dataclass(frozen=True)
class Measurement:
    report: dict[str, Any]  # as in the file
    path: Path
    verdict: Verdict = "pass"
    problems: Sequence[str] = ()
    references: Sequence[str] = ()  # published figures for this model and workload
    not_attached: Sequence[str] = ()  # a line for each registry that a failure did not reach

    def to_json(self) -> dict[str, Any]:
        return {**self.report, "report": str(self.path)}
