"""GSM8K and other generative tasks, through lm-evaluation-harness."""

import glob
import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from builder.recipe.evaluation import LOCAL
from builder.recipe.sources.questions import reported_name
from builder.runners.server.client import Server
from builder.support import process
from builder.support.errors import Unavailable
from builder.support.files import readable_json
from builder.support.progress import Progress


def find_harness() -> str:
    program = shutil.which(
        "lm_eval", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    )
    if program is None:
        raise Unavailable("lm-evaluation-harness is not installed", hint="pip install 'lm-eval[api]'")
    return program


def _write_local_task(folder: Path, questions: bytes) -> None:
    (folder / "questions.jsonl").write_bytes(questions)
    last_number = [
        {"function": "regex", "group_select": -1, "regex_pattern": r"(-?[0-9][0-9,]*(?:\.[0-9]+)?)"},
        {"function": "take_first"},
    ]
    task = {
        "task": LOCAL,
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


def _answers(folder: Path, task: str, name: str) -> dict[str, float] | None:
    """Each question's score, where the measure is a share of right answers."""
    metric, _, chosen_filter = name.partition(",")
    files = folder.glob(f"samples_{glob.escape(task)}_????-??-??T*.jsonl")
    samples = (json.loads(line) for file in files for line in file.read_bytes().splitlines())
    answers = {f"{s['doc_id']}-{s['doc_hash'][:8]}": s.get(metric) for s in samples if s["filter"] == chosen_filter}
    are_shares = all(isinstance(score, int | float) and 0 <= score <= 1 for score in answers.values())
    return answers if answers and are_shares else None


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
    command += ["--log_samples", "--num_fewshot", str(shots), *(["--limit", str(limit)] if limit else [])]
    env = {"OPENAI_API_KEY": server.key or ""}  # never the user's key for another service
    if questions:
        _write_local_task(folder, questions)
        command += ["--include_path", str(folder)]
        env |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    finished = process.stream(
        [*command, "--tasks", LOCAL if questions else ",".join(tasks)], progress.say, cwd=folder, env=env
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
            "task": reported_name(task, questions),
            "metric": name,
            "score": score,
            "stderr": error if isinstance(error, float) else None,
            "questions": output.get("n-samples", {}).get(task, {}).get("effective"),
            "higher_is_better": output.get("higher_is_better", {}).get(task, {}).get(name.partition(",")[0])
            is not False,
            "method": {"limit": limit, "shots": shots},
            "answers": _answers(outputs[0].parent, task, name),
        }
        for task, metrics in output["results"].items()
        for name, score in metrics.items()
        if "," in name and (error := metrics.get(name.replace(",", "_stderr,", 1))) is not None
    ]
