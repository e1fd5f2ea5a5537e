"""GPQA-Diamond and tau2, through inspect_evals. Its requirements clash with ours, so it has an environment of its own."""

import json
import math
import os
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from builder.recipe.evaluation import CHAT_TASKS, GPQA, TAU2, TAU2_TASKS, Evaluation
from builder.recipe.sources.questions import reported_name
from builder.runners.server.client import Server
from builder.support import process
from builder.support.context import Context
from builder.support.environments import EnvironmentPurpose, pip_install
from builder.support.errors import BadInput, CheckFailed, Unavailable
from builder.support.files import content_key, readable_json

_KIND = "eval-environments"
_PACKAGES = ("inspect-evals==0.26.0", "inspect-ai==0.3.298", "openai==3.76.1")
_PURPOSE = EnvironmentPurpose(
    "the environment of inspect_evals", "it needs Python 3.11 or later, and the package index"
)


def _python(context: Context) -> Path:
    key = content_key(_PACKAGES, sys.version)
    if not context.cache.find_folder(_KIND, key):
        context.require_network(_PURPOSE.name)

    def fill(folder: Path) -> None:
        context.progress.say(f"making {_PURPOSE.name}, once: about 0.7 GB, in {folder.parent}")
        with context.progress.task("installing inspect_evals"):
            _PURPOSE.require(process.run([sys.executable, "-m", "venv", "--without-pip", folder]), "venv")
            _PURPOSE.require(pip_install(folder, *_PACKAGES), "pip")

    return context.cache.folder(_KIND, key, fill) / "bin" / "python"


def _drive(
    asked: Evaluation, questions: bytes | None, context: Context, key: str | None = None, **job: Any
) -> dict[str, Any]:
    job["methods"] = {task: asked.method_of(task) for task in asked.runs if task in CHAT_TASKS}
    job |= {"questions": questions and questions.decode(), "answer": "answer.json", "max_tokens": asked.max_tokens}
    job["user"] = asked.user_url and {
        "url": f"{asked.user_url.rstrip('/').removesuffix('/v1')}/v1",
        "model": asked.user_model,
    }
    env = {"SERVED_API_KEY": key or "none", "USER_API_KEY": os.environ.get("DAYZERO_USER_API_KEY") or "none"}
    env["INSPECT_EVALS_CACHE_DIR"] = str(context.cache.root / "eval-data")
    command: process.Command = [_python(context), "-I", Path(__file__).with_name("inspect_driver.py"), "job.json"]
    with context.cache.scratch() as folder:
        (folder / "job.json").write_bytes(readable_json(job))
        finished = process.stream(
            command, context.progress.say if job["served"] else lambda _: None, cwd=folder, env=env
        )
        if finished.returncode == 0:
            return dict(json.loads((folder / "answer.json").read_bytes()))
    cause = " ".join(finished.last_lines(1))
    if job["served"]:
        raise CheckFailed(f"inspect_evals gave no score: {cause}", hint="read the server's log; see --request-timeout")
    if questions:
        raise BadInput(f"{asked.data}: {cause}", hint=f"write them as those of {asked.runs[0]} are")
    raise Unavailable(cause, hint="without the network, give the questions with --data")


def prepare(asked: Evaluation, questions: bytes | None, context: Context) -> None:
    """Loads the questions, with no server."""
    if GPQA in asked.runs and not questions:
        context.require_network("GPQA's questions")
    _drive(asked, questions, context, served=None)


def _result(task: str, method: Mapping[str, Any], answers: Mapping[str, float], cut: int) -> dict[str, Any]:
    scores = list(answers.values())
    error = statistics.stdev(scores) / math.sqrt(len(scores)) if len(scores) > 1 else None
    about = {"task": task, "metric": "accuracy", "higher_is_better": True, "method": dict(method), "cut_short": cut}
    return about | {"score": statistics.fmean(scores), "stderr": error, "questions": len(scores), "answers": answers}


def _macro(parts: list[dict[str, Any]], method: Mapping[str, Any]) -> dict[str, Any]:
    errors = [part["stderr"] for part in parts]
    return {
        "task": TAU2,
        "metric": "macro",
        "higher_is_better": True,
        "method": dict(method),
        "score": statistics.fmean(part["score"] for part in parts),
        "stderr": None if None in errors else math.hypot(*errors) / len(parts),
        "questions": sum(part["questions"] for part in parts),
        "parts": [part["task"] for part in parts],
    }


def evaluate_chat(
    server: Server, asked: Evaluation, questions: bytes | None, request_timeout: float, logs: Path, context: Context
) -> list[dict[str, Any]]:
    """A question's score is its mean over the seeds."""
    if set(TAU2_TASKS) & set(asked.runs) and not server.info().get("tool_call_parser"):
        raise BadInput("tau2 calls tools, and this server parses no tool call", hint="start it with --tool-call-parser")
    # sglang serves its model under any name, and reads one with a colon as naming an adapter.
    served = {"url": f"{server.url}/v1", "model": "default"}
    results = []
    for task, found in _drive(
        asked, questions, context, key=server.key, served=served, request_timeout=request_timeout, logs=str(logs)
    ).items():
        answers = {question: statistics.fmean(scores) for question, scores in found["answers"].items()}
        results.append(_result(reported_name(task, questions), asked.method_of(task), answers, found["cut"]))
    domains = [result for result in results if result["task"] in TAU2_TASKS]
    return [*results, _macro(domains, asked.method_of(TAU2))] if len(domains) == len(TAU2_TASKS) else results
