"""Runs GPQA and tau2 in inspect_evals, in its own interpreter. It imports nothing of dayzero's."""

import importlib
import json
import re
import sys
from pathlib import Path
from typing import Any

import inspect_ai
from inspect_ai.dataset import MemoryDataset
from inspect_ai.model import GenerateConfig, get_model
from inspect_ai.scorer import choice, value_to_float
from inspect_ai.solver import multiple_choice

_CONNECTIONS = 32
_TOO_LONG = re.compile("context length|exceeds the maximum allowed length")  # in sglang's words


def _gpqa(records: list[dict[str, Any]] | None) -> Any:
    gpqa = importlib.import_module("inspect_evals.gpqa.gpqa")
    if records is None:
        return gpqa.gpqa_diamond()
    unknown = {"High-level domain": "", "Subdomain": ""}
    dataset = MemoryDataset(
        [gpqa.record_to_sample({**each, **unknown, "Record ID": n}) for n, each in enumerate(records)]
    )
    dataset.shuffle_choices(gpqa.DEFAULT_SHUFFLE_SEED)
    return inspect_ai.Task(dataset=dataset, solver=multiple_choice(cot=True), scorer=choice())


def _tau2(domain: str, turns: int, records: list[dict[str, Any]] | None) -> Any:
    task = getattr(importlib.import_module("inspect_evals.tau2"), f"tau2_{domain}")(shuffle=False, message_limit=turns)
    if records is None:
        return task
    # Its own option for this drops, silently, each task whose id is not one of the public set's.
    to_sample = importlib.import_module(f"inspect_evals.tau2.{domain}.dataset").get_record_to_sample
    return inspect_ai.task_with(task, dataset=list(map(to_sample(f"{domain.title()}Agent"), records)))


def _model(service: str, about: dict[str, str], job: dict[str, Any], **sampling: Any) -> Any:
    limits = {"max_tokens": job["max_tokens"], "max_retries": 2, "max_connections": _CONNECTIONS}
    name = f"openai-api/{service}/{about['model']}"
    options = {"client_timeout": job["patience"], "strict_tools": False}
    return get_model(name, base_url=about["url"], config=GenerateConfig(**limits, **sampling), **options)


def _run(task: Any, method: dict[str, Any], seed: int, job: dict[str, Any], found: dict[str, Any]) -> None:
    sampling = {"seed": seed, "temperature": method.get("temperature", 0)}  # tau2 is greedy
    if job["user"]:
        user = _model("user", job["user"], job, **sampling)
    else:
        user = _model("served", job["served"], job, **sampling)
    (log,) = inspect_ai.eval(
        task,
        model=_model("served", job["served"], job, **sampling),
        model_roles={"user": user},
        limit=method["limit"] or None,
        epochs=1,
        log_dir=job["logs"],
        display="plain",
    )
    if log.status != "success":
        sys.exit(f"it stopped: {log.error.message if log.error else log.status}")
    for sample in log.samples:
        _add_answer(sample, found)


def _add_answer(sample: Any, found: dict[str, Any]) -> None:
    calls = [event for event in sample.events if event.event == "model"]
    errors = [str(call.error or "no answer") for call in calls if call.error or call.pending]
    # tau2 passes over a failed request, and a talk that never took place passes each task that asks for no action.
    if failed := [error for error in errors if not _TOO_LONG.search(error)] if calls else ["none was made"]:
        sys.exit(f"a request for question {sample.id} failed: {' '.join(failed[0].split())[-300:]}")
    reasons = {one.stop_reason for call in calls for one in call.output.choices}
    (score,) = sample.scores.values()
    is_too_long = errors or "model_length" in reasons
    found["cut"] += bool(is_too_long or "max_tokens" in reasons)
    found["answers"].setdefault(str(sample.id), []).append(0.0 if is_too_long else value_to_float()(score.value))


def main(job: dict[str, Any]) -> None:
    records = job["questions"] and list(map(json.loads, job["questions"].split("\n")[:-1]))
    try:
        tasks = {
            name: _tau2(name.removeprefix("tau2-"), method["max_turns"], records)
            if name.startswith("tau2-")
            else _gpqa(records)
            for name, method in job["methods"].items()
        }
    except Exception as error:  # of a download, or of a record's form
        sys.exit(f"the questions cannot be loaded: {' '.join(str(error).split())[:400]}")
    results: dict[str, Any] = {name: {"answers": {}, "cut": 0} for name in tasks}
    for name, method in job["methods"].items() if job["served"] else ():
        for seed in range(method["seeds"]):
            _run(tasks[name], method, seed, job, results[name])
    Path(job["answer"]).write_text(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()))
