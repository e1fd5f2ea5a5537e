"""aiter's own tuner for one kind of table, on the missing shapes, shared out among the workers."""

import json
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from builder.recipe.sources.inputs import Inputs
from builder.runners.interface import Job, Runner
from builder.runners.workers import Pool, Worker
from builder.support.errors import BadInput
from builder.support.files import text_lines, write_atomic
from builder.tables.kinds import MOE, TableKind
from builder.tables.merge import MergedTable, merge_tables, tuner_input
from builder.tables.recipe_checkers import RecipeCheckers
from builder.tables.table import Key, Row, Table, read_table
from builder.tune.budget import Budget

_RAW = "tuned.csv"
# Both are logged by aiter/utility/base_tuner.py.
_WENT_THROUGH = "Tuning Finished."
_ONE_IS_DONE = re.compile(r"processed \d+ batches of")


@dataclass(frozen=True)
class TunerResult:
    merged: MergedTable
    missing: list[Key]
    failures: dict[Path, int]  # the log of each tuner that ended badly, with its status


def _as_tuned(fresh: Table, origin: str) -> Table:
    """A tuner times every kernel that works, so a row without a time is one that it gave up on."""

    def is_timed(row: Row) -> bool:
        return row.cells.get("us") not in ("0.0", "inf")

    rows = tuple(replace(row, cells={**row.cells, "origin": origin}) for row in filter(is_timed, fresh.rows))
    untimed = (row.problem("failed", f"us is {row.cells['us']}") for row in fresh.rows if not is_timed(row))
    return replace(fresh, rows=rows, problems=(*fresh.problems, *untimed))


def _harvest(inputs: Inputs, kind: TableKind, keys: Sequence[Key], output: Path, raws: Sequence[Path]) -> TunerResult:
    """Merge what the tuners wrote into the output."""
    manifest = inputs.manifest
    tables = [read_table(output, kind=kind)] if output.is_file() else []
    origin = f"{'moe' if kind == MOE else 'tables'} tune, aiter {manifest.pins['aiter'].label}, {manifest.gpu}"
    tables += [_as_tuned(read_table(raw, kind=kind), origin) for raw in raws if raw.is_file() and raw.stat().st_size]
    if not tables:
        return TunerResult(MergedTable((), b"", ()), list(keys), {})
    merged = merge_tables(tables, RecipeCheckers(inputs, tables, needs_built=False).of(kind), manifest.gpu)
    if own := [str(problem) for problem in merged.rejected if problem.table == str(output)]:
        raise BadInput(
            f"{output} has rows that a merge would drop", details=own[:10], hint="correct them, or name another --out"
        )
    if merged.rows:
        write_atomic(output, merged.csv)
    done = {kind.key_of(row.cells) for row in merged.rows if not row.tag}
    return TunerResult(merged, [key for key in keys if key not in done], {})


def status_of_a_tuner(log: Path, code: int) -> int:
    """0 if the tuner went through all of its shapes.

    Its own does not tell: most end with 1 if one shape got no row, and the one for bf16 ends with 0 after any error.
    """
    lines = [line for line in text_lines(log) if _WENT_THROUGH in line or line.startswith("Traceback")]
    if any(_WENT_THROUGH in line for line in lines):
        return 0
    return code or int(bool(lines))


def tune(
    inputs: Inputs,
    keys: Sequence[Key],
    output: Path,
    folder: Path,
    pool: Pool,
    runner_on: Callable[[Worker], Runner],
    *,
    kind: TableKind = MOE,
    budget: Budget | None = None,
) -> TunerResult:
    """Tune the keys that `output` lacks, in their order, within the budget.

    What an interrupted run or a lost job finished is taken in first.
    """
    earlier = sorted(folder.glob(f"*/{_RAW}"))
    result = _harvest(inputs, kind, keys, output, earlier)
    if not result.missing:
        return result
    for raw in earlier:
        raw.unlink()
    budget = budget or Budget()
    count = min(pool.size, len(result.missing))
    progress = inputs.context.progress
    writing = threading.Lock()
    places = [folder / f"shard-{index + 1}" for index in range(count)]

    def run_shard(place: Path, shard: Sequence[Key], worker: Worker) -> int:
        with writing:
            missing = _harvest(inputs, kind, shard, output, [place / _RAW]).missing
        if not missing or budget.is_spent:
            return 0
        (place / _RAW).unlink(missing_ok=True)  # the tuner skips every shape that its output has, even one that failed
        write_atomic(place / "untuned.csv", tuner_input(kind, missing))
        # One shape a batch: the tuner saves only between batches.
        arguments = ["-i", "untuned.csv", "-o", _RAW, "--batch", "1"]
        command = ["python3", "-c", Path(__file__).with_name("run_tuner.py").read_text(), json.dumps(kind.tuners)]
        job = Job([*command, *arguments], place, place.with_suffix(".log"), outputs=[_RAW], gpus=1, tunes=True)

        def show(line: str) -> None:
            progress.say(f"{place.name}: {line}" if count > 1 else line)
            advance(bool(_ONE_IS_DONE.search(line)))

        return status_of_a_tuner(job.log, budget.run(job, runner_on(worker), show))

    # Dealt out in turn, since neighbouring keys take about as long.
    shards = [partial(run_shard, place, result.missing[index::count]) for index, place in enumerate(places)]
    with progress.counting(f"tuning {kind.name}", len(result.missing)) as advance:
        codes = pool.run(shards)
    failures = {place.with_suffix(".log"): code for place, code in zip(places, codes, strict=True) if code}
    return replace(_harvest(inputs, kind, keys, output, [place / _RAW for place in places]), failures=failures)
