"""Local questions, in the form of a task: checked, and written plainly."""

import csv
import io
import json
import math
from pathlib import Path

from builder.recipe.evaluation import GPQA, LOCAL, Evaluation
from builder.support.errors import BadInput
from builder.support.files import MB, canonical_json, decode_verbatim, read_limited, read_utf8, require_utf8, sha256

_MAX_DATA_SIZE = 256 * MB
_MAX_TITLE_LINES = 50
GPQA_COLUMNS = ("Question", "Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3")


def _as_lines(rows: list[dict[str, object]] | list[dict[str, str]], path: Path, form: str) -> bytes:
    if not rows:
        raise BadInput(f"{path} holds no question", hint=form)
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _question_in(line: str) -> dict[str, str]:
    entry = json.loads(line)
    row = {}
    for key in ("question", "answer"):
        value = entry[key]
        is_number = type(value) in (int, float) and math.isfinite(value)
        if not (is_number or (isinstance(value, str) and value.strip())):
            raise ValueError(key)
        row[key] = str(value)
    return row


def read_questions(path: Path) -> bytes:
    """A JSON Lines file in GSM8K's form."""
    rows = []
    for number, line in enumerate(decode_verbatim(read_limited(path, _MAX_DATA_SIZE), path).split("\n"), 1):
        require_utf8(line, f"{path}:{number}")
        try:
            if line.strip():
                rows.append(_question_in(line))
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise BadInput(
                f"{path}:{number}: not a JSON object with question and answer",
                hint="write one a line, each part as text or a number",
            ) from error
    return _as_lines(rows, path, "write one JSON object a line, with question and answer")


def _gpqa_questions(path: Path) -> bytes:
    lines = read_utf8(path, _MAX_DATA_SIZE).splitlines(keepends=True)
    wanted = [name.lower() for name in GPQA_COLUMNS]
    form = f"give a CSV file with the columns {', '.join(GPQA_COLUMNS)}"
    start = next((n for n, line in enumerate(lines[:_MAX_TITLE_LINES]) if wanted[-1] in line.lower()), 0)
    separator = max(",;\t|", key="".join(lines[start : start + 1]).count)
    reader = csv.reader(io.StringIO("".join(lines[start:])), delimiter=separator, skipinitialspace=True)
    rows: list[dict[str, str]] = []
    try:
        header = [cell.strip().lower() for cell in next(reader, [])]
        if lacking := [name for name in GPQA_COLUMNS if header.count(name.lower()) != 1]:
            raise BadInput(f"{path} does not have one column {lacking[0]!r}", hint=form)
        for cells in (cells for cells in reader if "".join(cells).strip()):
            row = dict(zip(header, map(str.strip, cells), strict=False))
            if "".join(cells[len(header) :]).strip() or not all(row.get(name) for name in wanted):
                raise BadInput(f"{path}:{start + reader.line_num}: not a question with four answers", hint=form)
            rows.append({name: row[name.lower()] for name in GPQA_COLUMNS})
    except csv.Error as error:
        raise BadInput(f"{path}:{start + reader.line_num}: {error}", hint=form) from error
    return _as_lines(rows, path, form)


def _tau2_tasks(path: Path) -> bytes:
    form = "give a JSON list like tau2's tasks.json: each with its own id, a user_scenario and evaluation_criteria"
    try:
        tasks = json.loads(read_utf8(path, _MAX_DATA_SIZE))
        ids = {task["id"] for task in tasks if task["user_scenario"] and task["evaluation_criteria"]}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BadInput(f"{path} is not a list of tau2's tasks: {error}", hint=form) from error
    if len(ids) != len(tasks):
        raise BadInput(f"{path} has a task that is empty, or has another's id", hint=form)
    return _as_lines(json.loads(canonical_json(tasks)), path, form)


def questions_for(asked: Evaluation) -> bytes | None:
    """As JSON Lines."""
    if asked.data is None:
        return None
    return {LOCAL: read_questions, GPQA: _gpqa_questions}.get(asked.runs[0], _tau2_tasks)(asked.data)


def reported_name(task: str, questions: bytes | None) -> str:
    """A score on local questions is never taken for one on the public set."""
    return f"{task}-{sha256(questions)[:8]}" if questions else task
