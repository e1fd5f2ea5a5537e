"""Fetching a model onto a node in a job with no GPU, so that none is held while the weights download."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from builder.recipe.sources import fetch_weights
from builder.recipe.sources.fetch_weights import FETCHED, TOTAL
from builder.runners.interface import Job, LogReader, Runner, last_lines
from builder.runners.server.command import is_folder_path
from builder.runners.server.profile import Profile
from builder.support.context import Context


class HubModel(NamedTuple):
    name: str
    revision: str | None


def hub_models_of(model: str, profiles: Sequence[Profile]) -> list[HubModel]:
    """The target and the drafts, but for those that are folders."""
    models = [HubModel(model, profile.value_of("--revision")) for profile in profiles]
    for profile in profiles:
        if draft := profile.value_of("--speculative-draft-model-path"):
            models.append(HubModel(draft, profile.value_of("--speculative-draft-model-revision")))
    return [each for each in dict.fromkeys(models) if not is_folder_path(each.name)]


def fetch_onto(runner: Runner, model: HubModel, context: Context) -> str | None:
    """Why it failed, if it did. Files that the node has are not fetched again, and one that was cut goes on."""
    command = ["python3", "-c", Path(fetch_weights.__file__).read_text(), *filter(None, model)]
    with context.cache.scratch() as scratch, ExitStack() as shown:
        job = Job(command, scratch, scratch / "log", {"HF_HUB_DISABLE_PROGRESS_BARS": "1"})
        log = LogReader(job.log)
        advance: list[Callable[[int], None]] = []

        def follow() -> None:
            for line in log.new_lines():
                if line.startswith(TOTAL):
                    task = context.progress.task(f"fetching {model.name}", int(line.removeprefix(TOTAL)))
                    advance.append(shown.enter_context(task))
                elif line.startswith(FETCHED):
                    advance[0](int(line.removeprefix(FETCHED)))

        with runner.start(job) as running:
            status = running.wait(tick=follow)
        return None if status == 0 else " ".join(last_lines(job.log, 1)) or f"its job ended with status {status}"
