"""Tuning on the simulated GPU. Its rows have made-up times, so they are for the caller's scratch folder alone."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from builder.dryrun.runner import DryRunner
from builder.dryrun.simulated_jobs import SimulatedJobs
from builder.dryrun.simulator.events import RECORDED_TRITON, Error
from builder.recipe.sources.inputs import Inputs
from builder.runners.interface import last_lines
from builder.runners.workers import Pool, Worker
from builder.support.files import write_atomic
from builder.support.progress import Progress
from builder.tables.kinds import TRITON, TableKind
from builder.tune.budget import Budget
from builder.tune.gaps import Gap
from builder.tune.tune import TablesTuning, Tuning, tables_in

_ANY_TILES = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}


@dataclass
class RehearsedTuning:
    result: TablesTuning
    faults: list[str] = field(default_factory=list)  # that would stop a tuner on the node too
    not_rehearsed: dict[str, str] = field(default_factory=dict)  # by kind of table, why its tuner did not run


def _why_no_tuner(kind: TableKind, runner: DryRunner) -> str | None:
    aiter = runner.libraries.aiter
    if aiter is None:
        return runner.libraries.why_no_aiter
    scripts = [f"{folder}{script}" for script, *_ in kind.tuners for folder in ("", "aiter_meta/")]
    if aiter.tree.package_only and not any(map(aiter.read, scripts)):
        return f"aiter {aiter.tree.label} is at hand only in part, without this tuner"
    return None


def _make_up_a_config(gap: Gap, out: Path) -> None:
    """So that a server can show what it logs once it has one."""
    folder = f"triton_{RECORDED_TRITON.replace('.', '_')}"
    write_atomic(out / folder / gap.key[0], json.dumps({"1": {**_ANY_TILES, "num_warps": 4, "num_stages": 2}}).encode())


def rehearse_tuning(inputs: Inputs, gaps: Sequence[Gap], runner: DryRunner, scratch: Path) -> RehearsedTuning:
    """`runner` is the recipe's. The tables are written to `scratch`/tables."""
    done = RehearsedTuning(TablesTuning(len(gaps)))
    out = scratch / "tables"
    progress = inputs.context.progress
    # A tuner's log has the made-up times, so it is not shown.
    quiet = Inputs(inputs.manifest, inputs.lock, replace(inputs.context, progress=Progress()), inputs.way)
    for kind in {gap.kind.name: gap.kind for gap in gaps}.values():
        own = [gap for gap in gaps if gap.kind.name == kind.name]
        if kind == TRITON:
            done.not_rehearsed[kind.name] = "sglang's tuner is not in its package"
            for gap in own:
                _make_up_a_config(gap, out)
        elif why := _why_no_tuner(kind, runner):
            done.not_rehearsed[kind.name] = why
        else:
            with progress.task(f"rehearsing the tuner of {kind.name}"):
                _rehearse(quiet, own, SimulatedJobs(runner), scratch, done)
    done.result.files = tables_in(out)
    return done


def _rehearse(inputs: Inputs, gaps: Sequence[Gap], jobs: SimulatedJobs, scratch: Path, done: RehearsedTuning) -> None:
    name = gaps[0].kind.name
    result = TablesTuning()
    pool = Pool([Worker()], inputs.context.progress)
    Tuning(inputs, result, scratch / "tables", scratch / "work", "", pool, lambda _: jobs, Budget()).run(gaps)
    real = [error for error in jobs.errors if isinstance(error, Error) and error.kind != "ours"]
    if jobs.errors and not real:
        done.not_rehearsed[name] = f"the simulator could not run it: {jobs.errors[0].message}"
        return
    causes = [error.message for error in real[:1]] or [line for log in result.failures for line in last_lines(log, 1)]
    done.faults += [f"the tuner of {name} stops: {cause}" for cause in causes]
    done.result.missing += result.missing
    done.result.untunable += result.untunable
    done.result.rejected += [replace(problem, table=name) for problem in result.rejected]
