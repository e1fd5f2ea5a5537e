"""`dayzero moe tune`: aiter's own tuner on the missing shapes, shared out among the workers."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from builder.errors import BadInput
from builder.runners.interface import Job, LogReader, Runner
from builder.runners.workers import Pool, Worker
from builder.sources.inputs import Inputs
from builder.support.files import write_atomic
from builder.tables.merge import Merged, merge_tables, untuned_csv
from builder.tables.plan import facts_for
from builder.tables.table import Key, read_table

_RAW = "tuned.csv"
# Finds the tuner beside the aiter that the image's Python imports.
_RUN_TUNER = """
import importlib.util, os, pathlib, sys
spec = importlib.util.find_spec("aiter") or sys.exit("aiter is not installed")
root = pathlib.Path(spec.origin).parent.parent
tuners = [p for top in (root, root / "aiter_meta") if (p := top / "csrc/ck_gemm_moe_2stages_codegen/gemm_moe_tune.py").is_file()]
os.execv(sys.executable, [sys.executable, str(tuners[0]), *sys.argv[1:]]) if tuners else sys.exit(f"{root} has no gemm_moe_tune.py")
"""


@dataclass(frozen=True)
class Tuned:
    merged: Merged
    missing: list[Key]
    failures: dict[Path, int]  # the log of each tuner that ended badly, with its status


def _harvest(inputs: Inputs, keys: Sequence[Key], output: Path, raws: Sequence[Path]) -> Tuned:
    """Merge what the tuners wrote into the output."""
    tables = [read_table(output)] if output.is_file() else []
    origin = f"moe tune, aiter {inputs.manifest.pins['aiter'].label}, {inputs.manifest.gpu}"
    for fresh in (read_table(raw) for raw in raws if raw.is_file() and raw.stat().st_size):
        tables.append(
            replace(fresh, rows=tuple(replace(row, cells={**row.cells, "origin": origin}) for row in fresh.rows))
        )
    merged = merge_tables(tables, facts_for(inputs, tables)[0], inputs.manifest.gpu, inputs.manifest.compute_units)
    if own := [str(problem) for problem in merged.rejected if problem.table == str(output)]:
        raise BadInput(
            f"{output} has rows that a merge would drop", details=own[:10], hint="correct them, or name another --out"
        )
    if merged.rows:
        write_atomic(output, merged.csv)
    done = {row.key for row in merged.rows if not row.tag}
    return Tuned(merged, [key for key in keys if key not in done], {})


def tune(
    inputs: Inputs, keys: Sequence[Key], output: Path, folder: Path, pool: Pool, runner_on: Callable[[Worker], Runner]
) -> Tuned:
    """Tune the keys that `output` lacks. What an interrupted run or a lost job finished is taken in first."""
    earlier = sorted(folder.glob(f"*/{_RAW}"))
    result = _harvest(inputs, keys, output, earlier)
    if not result.missing:
        return result
    for raw in earlier:
        raw.unlink()
    count, writing = min(pool.size, len(result.missing)), threading.Lock()
    places = [folder / f"shard-{index + 1}" for index in range(count)]

    def run_shard(place: Path, shard: Sequence[Key], worker: Worker) -> int:
        with writing:
            missing = _harvest(inputs, shard, output, [place / _RAW]).missing
        if not missing:
            return 0
        (place / _RAW).unlink(missing_ok=True)  # the tuner skips every shape that its output has, even one that failed
        write_atomic(place / "untuned.csv", untuned_csv(missing))
        # One shape a batch: the tuner saves only between batches.
        command = ["python3", "-c", _RUN_TUNER, "-i", "untuned.csv", "-o", _RAW, "--batch", "1"]
        job = Job(command, place, place.with_suffix(".log"), outputs=[_RAW], gpus=1)
        log = LogReader(job.log)

        def relay() -> None:
            for line in log.new_lines():
                inputs.context.progress.say(f"{place.name}: {line}" if count > 1 else line)

        with runner_on(worker).start(job) as running:
            return running.wait(tick=relay) or 0

    # Dealt out in turn, since neighbouring keys take about as long.
    codes = pool.run([partial(run_shard, place, result.missing[index::count]) for index, place in enumerate(places)])
    failures = {place.with_suffix(".log"): code for place, code in zip(places, codes, strict=True) if code}
    return replace(_harvest(inputs, keys, output, [place / _RAW for place in places]), failures=failures)
