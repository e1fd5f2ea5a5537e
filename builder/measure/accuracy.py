"""`dayzero eval`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from builder.image.requirements.accuracy import floors_of
from builder.image.started_server import StartedServer
from builder.measure import chat_tasks
from builder.measure.lm_harness import evaluate, find_harness
from builder.measure.measured_server import Measurement, new_report, ready_server, save_report
from builder.oci.model import Image
from builder.recipe.evaluation import CHAT_TASKS, LOCAL, TAU2_TASKS, Evaluation
from builder.recipe.manifest import Manifest, default_profile, profiles_named
from builder.recipe.sources.opened_recipe import Recipe
from builder.recipe.sources.questions import questions_for
from builder.recipe.sources.weights import Weights, identify_weights
from builder.release.accuracy import accuracy_status
from builder.release.attached import FailureDelivery
from builder.release.failures import attach_failures
from builder.runners.server.choice import ServerChoice
from builder.runners.server.profile import Profile
from builder.runners.server.timeouts import READY_SECONDS, REQUEST_SECONDS
from builder.runners.site import Target
from builder.runners.workers import HERE, Where, Worker
from builder.support.context import Context
from builder.support.errors import BadInput
from builder.support.reports import report_folder
from builder.support.verdicts import Verdict


def profile_for(asked: Evaluation, manifest: Manifest) -> Profile:
    return profiles_named(manifest, [asked.profile])[0] if asked.profile else default_profile(manifest)


def prepare_evaluation(asked: Evaluation, profile: Profile | None, context: Context) -> bytes | None:
    """Finds what would fail before minutes go into loading the model. Returns the local questions, if any."""
    asked.check("")
    questions = questions_for(asked)
    if questions and asked.runs == [LOCAL] and (count := questions.count(b"\n")) <= asked.shots:
        raise BadInput(
            f"{asked.data} has {count} questions, too few for {asked.shots} examples before each", hint="lower --shots"
        )
    if profile and set(TAU2_TASKS) & set(asked.runs) and not profile.value_of("--tool-call-parser"):
        raise BadInput(f"tau2 calls tools, and the profile {profile.name} parses none", hint="add --tool-call-parser")
    if set(asked.runs) - set(CHAT_TASKS):
        find_harness()
        if questions is None:
            context.require_network("the task's data set")
    if set(asked.runs) & set(CHAT_TASKS):
        chat_tasks.prepare(asked, questions, context)
    return questions


def _asked(manifest: Manifest, tasks: Sequence[str], data: str | Path | None, **options: Any) -> Evaluation:
    asked = replace(manifest.evaluation or Evaluation(), **{k: v for k, v in options.items() if v is not None})
    return replace(asked, tasks=tuple(tasks), data=Path(data) if data else None) if tasks or data else asked


def measure_accuracy(
    recipe: Recipe,
    *,
    tasks: Sequence[str] = (),
    data: str | Path | None = None,
    limit: int | None = None,
    shots: int | None = None,
    seeds: int | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
    max_turns: int | None = None,
    user_model: str | None = None,
    user_url: str | None = None,
    profile: str | None = None,
    image: str | None = None,
    url: str | None = None,
    model_path: str | None = None,
    timeout: float = READY_SECONDS,
    request_timeout: float = REQUEST_SECONDS,
    where: Where = HERE,
    out: str | Path | None = None,
    started: StartedServer | None = None,
) -> Measurement:
    """Score tasks, or local questions in the form of one. What is not given comes from the recipe's [eval].

    `started` is a server of that profile which the gate has running.
    """
    choice = ServerChoice(image, url, model_path, timeout, request_timeout, where)
    manifest = recipe.manifest
    context = recipe.context
    sampling = {"seeds": seeds, "temperature": temperature, "max_tokens": max_tokens}
    user = {"max_turns": max_turns, "user_model": user_model, "user_url": user_url}
    asked = _asked(manifest, tasks, data, limit=limit, shots=shots, profile=profile, **sampling, **user)
    served = profile_for(asked, manifest)
    floors = floors_of(manifest)
    questions = prepare_evaluation(asked, None if url else served, context)
    folder = report_folder(Path(out) if out else None, "eval")
    report = new_report("eval", recipe)
    report |= {"settings": {"limit": asked.limit, "shots": asked.shots}, "results": []}
    images: list[Image] = []

    def before_start(worker: Worker, target: Target) -> None:
        images.extend(filter(None, [target.image]))
        weights = Weights(None, why_not="its recipe asked for no accuracy, so the weights were not checked")
        if started and started.weights:
            weights = started.weights
        elif floors or not model_path:
            weights = identify_weights(model_path, manifest, [worker], lambda _: target.runner, context)
        if floors and weights.why_not:
            context.progress.say(f"warning: this run will not qualify for a release: {weights.why_not}")
        report["weights"] = msgspec.to_builtins(weights)

    starting = ready_server(recipe, choice, served, folder, report, started, before_start)
    with starting as server, context.cache.scratch() as scratch:
        report["model"] = server.info().get("model_path") if url else model_path or manifest.model
        if plain := [task for task in asked.runs if task not in CHAT_TASKS]:
            report["results"] += evaluate(server, plain, questions, asked.limit, asked.shots, scratch, context.progress)
        if len(plain) < len(asked.runs):
            logs = folder / "transcripts"
            report["results"] += chat_tasks.evaluate_chat(server, asked, questions, request_timeout, logs, context)
    status = accuracy_status(floors, manifest.model, [report])
    problems = [f"{check}: {why}" for check, why in status.failures.items()]
    problems += [f"for a release, {check}: {why}" for check, why in status.missing.items()]
    problems += [
        f"{r['task']}: {r['cut_short']} answers were cut short by a limit of tokens"
        for r in report["results"]
        if r.get("cut_short")
    ]
    path = save_report(report, folder, recipe)
    delivery = attach_failures(images[0], context) if images else FailureDelivery()
    verdict: Verdict = "fail" if status.failures else "pass"
    return Measurement(report, path, verdict, [*problems, *delivery.lines()], not_attached=delivery.not_attached)
