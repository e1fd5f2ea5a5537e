"""`dayzero eval`: accuracy through lm-evaluation-harness."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from builder.bench.measured_server import Measurement, new_report, ready_server, save_report
from builder.errors import BadInput, Unavailable
from builder.recipe.manifest import default_profile, profiles_named
from builder.records.reports import report_folder
from builder.runners.workers import HERE, Where
from builder.serving.choice import ServerChoice
from builder.serving.client import Server
from builder.sources.opened_recipe import Recipe
from builder.support import process
from builder.support.context import Context
from builder.support.files import MB, decode_verbatim, read_limited, readable_json, require_utf8, sha256
from builder.support.progress import Progress

_MAX_DATA_SIZE = 256 * MB
_LOCAL_TASK = "local"


def find_harness() -> str:
    program = shutil.which(
        "lm_eval", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    )
    if program is None:
        raise Unavailable("lm-evaluation-harness is not installed", hint="pip install 'lm-eval[api]'")
    return program


def read_questions(path: Path) -> bytes:
    """A JSON Lines file in GSM8K's form, checked and written plainly."""
    rows = []
    for number, line in enumerate(decode_verbatim(read_limited(path, _MAX_DATA_SIZE), path).split("\n"), 1):
        require_utf8(line, f"{path}:{number}")
        try:
            rows += [{key: str(json.loads(line)[key]) for key in ("question", "answer")}] if line.strip() else []
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise BadInput(
                f"{path}:{number}: not a JSON object with question and answer", hint="write one a line"
            ) from error
    if not rows:
        raise BadInput(f"{path} holds no question", hint="write one JSON object a line, with question and answer")
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _write_local_task(folder: Path, questions: bytes) -> None:
    (folder / "questions.jsonl").write_bytes(questions)
    last_number = [
        {"function": "regex", "group_select": -1, "regex_pattern": r"(-?[0-9][0-9,]*(?:\.[0-9]+)?)"},
        {"function": "take_first"},
    ]
    task = {
        "task": _LOCAL_TASK,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "fewshot_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {"until": ["Question:"], "do_sample": False, "temperature": 0.0},
        "filter_list": [{"name": "last-number", "filter": last_number}],
        "metric_list": [
            {
                "metric": "exact_match",
                "aggregation": "mean",
                "higher_is_better": True,
                "regexes_to_ignore": [",", "(?s).*#### "],
            }
        ],
    }
    (folder / "task.yaml").write_bytes(readable_json(task))


def evaluate(
    server: Server,
    tasks: Sequence[str],
    questions: bytes | None,
    limit: int,
    shots: int,
    folder: Path,
    progress: Progress,
) -> list[dict[str, Any]]:
    model = {
        "base_url": f"{server.url}/v1/completions",
        "model": server.info().get("served_model_name") or "default",
        "tokenizer_backend": None,
        "tokenized_requests": False,
        "num_concurrent": 32,
        "max_retries": 2,
        "max_length": 32768,
    }
    command = [
        find_harness(),
        "--model",
        "local-completions",
        "--model_args",
        json.dumps(model),
        "--output_path",
        str(folder / "out"),
    ]
    command += ["--num_fewshot", str(shots), *(["--limit", str(limit)] if limit else [])]
    env = {"OPENAI_API_KEY": os.environ.get("DAYZERO_API_KEY", "")}  # never the user's key for another service
    if questions:
        _write_local_task(folder, questions)
        command += ["--include_path", str(folder)]
        env |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    finished = process.stream(
        [*command, "--tasks", _LOCAL_TASK if questions else ",".join(tasks)], progress.say, cwd=folder, env=env
    )
    outputs = list((folder / "out").rglob("results*.json"))
    if finished.returncode != 0 or not outputs:
        raise Unavailable(
            "lm-evaluation-harness gave no result",
            details=finished.last_lines(3),
            hint="without the hub, give the questions with --data",
        )
    output = json.loads(outputs[0].read_text())
    return [
        {
            "task": f"{task}-{sha256(questions)[:8]}" if questions else task,
            "metric": name,
            "score": score,
            "stderr": error if isinstance(error, float) else None,
            "questions": output.get("n-samples", {}).get(task, {}).get("effective"),
            "higher_is_better": output.get("higher_is_better", {}).get(task, {}).get(name.partition(",")[0])
            is not False,
        }
        for task, metrics in output["results"].items()
        for name, score in metrics.items()
        if "," in name and (error := metrics.get(name.replace(",", "_stderr,", 1))) is not None
    ]


def prepare_evaluation(data: str | Path | None, shots: int, context: Context) -> bytes | None:
    """Finds what would fail before minutes go into loading the model. Returns the local questions, if any."""
    questions = read_questions(Path(data)) if data else None
    if questions and (count := questions.count(b"\n")) <= shots:
        raise BadInput(f"{data} has {count} questions, too few for {shots} examples before each", hint="lower --shots")
    find_harness()
    if questions is None:
        context.require_network("the task's data set")
    return questions


def measure_accuracy(
    recipe: Recipe,
    *,
    tasks: Sequence[str] = (),
    data: str | Path | None = None,
    limit: int = 200,
    shots: int = 5,
    profile: str | None = None,
    image: str | None = None,
    url: str | None = None,
    model_path: str | None = None,
    timeout: float = 3600,
    request_timeout: float = 300,
    where: Where = HERE,
    out: str | Path | None = None,
) -> Measurement:
    """Score tasks of the harness (by default GSM8K), or the questions of a JSON Lines file."""
    choice, context = ServerChoice(image, url, model_path, timeout, request_timeout, where), recipe.context
    questions = prepare_evaluation(data, shots, context)
    served = profiles_named(recipe.manifest, [profile])[0] if profile else default_profile(recipe.manifest)
    folder, report = report_folder(Path(out) if out else None, "eval"), new_report("eval", recipe)
    report["settings"] = {"limit": limit, "shots": shots}
    with ready_server(recipe, choice, served, folder, report) as server, context.cache.scratch() as scratch:
        report["results"] = evaluate(server, tasks or ["gsm8k"], questions, limit, shots, scratch, context.progress)
    return Measurement(report, save_report(report, folder, recipe))
