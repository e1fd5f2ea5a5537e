"""`dayzero tables tune`, and adding what it wrote to the manifest."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from builder.image.on_workers import open_target
from builder.recipe.manifest import TablePin
from builder.recipe.manifest_writer import with_tables
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.opened_recipe import Recipe
from builder.runners.interface import Runner
from builder.runners.targets import workers_for
from builder.runners.workers import HERE, Pool, Where, Worker
from builder.support.errors import BadInput
from builder.support.files import content_key
from builder.support.json_records import JsonRecord
from builder.support.verdicts import Verdict
from builder.tables.kinds import KINDS, TRITON
from builder.tables.loading import load_table, require_tables
from builder.tables.recipe_checkers import RecipeCheckers
from builder.tables.table import Problem
from builder.tune import triton_tuner
from builder.tune.aiter_tuner import tune
from builder.tune.budget import Budget
from builder.tune.check import Files
from builder.tune.gaps import Gap, accept_entries
from builder.tune.needs import needs_of

# Under a budget the kinds take turns, since each has a tuner of its own.
_KEYS_A_TURN = 8


@dataclass
class TablesTuning(JsonRecord):
    asked: int = 0
    out: Path | None = None
    rows: int = 0
    files: list[Path] = field(default_factory=list)
    missing: list[Gap] = field(default_factory=list)
    untunable: list[Gap] = field(default_factory=list)  # of those: the tuner went through them, and made no row
    rejected: list[Problem] = field(default_factory=list)
    failures: dict[Path, int] = field(default_factory=dict)  # the log of each tuner that ended badly, with its status
    out_of_time: bool = False
    seconds: float = 0.0  # without the time in a cluster's queue
    not_checked: list[str] = field(default_factory=list)

    json_omits = ("asked", "failures")

    @property
    def verdict(self) -> Verdict:
        return "fail" if self.missing else "pass"

    def advice_on_the_untunable(self) -> list[str]:
        if not (gaps := [gap for gap in self.untunable if not gap.accepted]):
            return []
        advice = (
            f"the tuner went through {len(gaps)} shapes and made no row, so another try will not help; to go without:"
        )
        return [advice, *accept_entries(gaps)]


@dataclass
class Tuning:
    inputs: Inputs
    result: TablesTuning
    out: Path
    work: Path  # for the tuners' own files, which the next run takes in
    model: str
    pool: Pool
    runner_on: Callable[[Worker], Runner]
    budget: Budget

    def of_aiter(self, gaps: Sequence[Gap]) -> list[Gap]:
        """Returns those that are still missing."""
        kind = gaps[0].kind
        folder = self.work / kind.name
        folder.mkdir(parents=True, exist_ok=True)
        keys = [gap.key for gap in gaps]
        output = self.out / f"{kind.name}.csv"
        done = tune(self.inputs, keys, output, folder, self.pool, self.runner_on, kind=kind, budget=self.budget)
        self.result.rejected += [problem for problem in done.merged.rejected if problem not in self.result.rejected]
        self.result.failures |= done.failures
        missing = [gap for gap in gaps if gap.key in done.missing]
        if not done.failures and not self.budget.is_spent:
            self.result.untunable += missing
        return missing

    def _one_config(self, gap: Gap, worker: Worker) -> None:
        config = gap.key[0]
        gpu = self.inputs.manifest.gpu
        place = self.work / f"{TRITON.name}-{content_key(config)[:12]}"
        list(triton_tuner.harvest(place, config, gpu, self.out))  # what an interrupted run finished
        for profile in {each.layout: each for each in gap.profiles}.values():
            if triton_tuner.tuned_config(config, self.out) or self.budget.is_spent:
                return
            job = triton_tuner.job_for(config, profile, self.model, place)
            if code := self.budget.run(job, self.runner_on(worker), self.inputs.context.progress.say):
                self.result.failures[job.log] = code
            self.result.rejected += triton_tuner.harvest(place, config, gpu, self.out)

    def of_triton(self, gaps: Sequence[Gap]) -> list[Gap]:
        self.pool.run([partial(self._one_config, gap) for gap in gaps])
        return [gap for gap in gaps if not triton_tuner.tuned_config(gap.key[0], self.out)]

    def run(self, gaps: Sequence[Gap]) -> None:
        waiting = list(gaps)
        missing = []
        while waiting:
            turn = [gap for gap in waiting if gap.kind.name == waiting[0].kind.name]
            if self.budget.seconds < math.inf and not self.budget.is_spent:
                turn = turn[: _KEYS_A_TURN * self.pool.size]
            waiting = [gap for gap in waiting if gap not in turn]
            missing += (self.of_triton if turn[0].kind == TRITON else self.of_aiter)(turn)
        self.result.missing = [gap for gap in gaps if gap in missing]
        self.result.out_of_time = bool(missing) and self.budget.is_spent
        self.result.files = tables_in(self.out)
        self.result.seconds = self.budget.spent()


def _own_folder(recipe: Recipe) -> Path:
    return recipe.manifest.path.parent / "tables" / recipe.manifest.name


def tables_in(folder: Path) -> list[Path]:
    tables = [folder / f"{name}.csv" for name in KINDS]
    return [*filter(Path.is_file, tables), *sorted(folder.glob("triton_*/*.json"))]


def _pin_of(file: Path) -> TablePin:
    return TablePin(file.name, file, kind=file.stem if file.stem in KINDS else None)


def tables_tune(
    recipe: Recipe,
    *,
    profiles: Sequence[str] = (),
    kinds: Sequence[str] = (),
    log: str | Path | None = None,
    budget: float | None = None,
    out: str | Path | None = None,
    model_path: str | None = None,
    python: str | Path | None = None,
    image: str | None = None,
    where: Where = HERE,
    also_log: Path | None = None,
) -> TablesTuning:
    """Run upstream's tuners on the keys that lack a row, those with the most work first, for at most `budget` seconds.

    The keys are those of `log`, or else of a dry run; `also_log` adds its own.
    """
    manifest = recipe.manifest
    context = recipe.context
    workers = workers_for(where)
    if budget is not None and not budget > 0:
        raise BadInput(f"the budget is {budget} seconds", hint="give a time above 0")
    if not out:
        recipe.workspace.require_writable()
    require_tables(recipe.inputs)
    needs = needs_of(
        recipe.inputs, profiles=profiles, kinds=kinds, log=log, model_path=model_path, python=python, also_log=also_log
    )
    folder = Path(os.path.abspath(out or _own_folder(recipe)))
    result = TablesTuning(len(needs.gaps), not_checked=needs.not_checked)

    def runner_on(worker: Worker) -> Runner:
        return open_target(manifest, image, worker, context).runner

    with context.cache.lock(f"tune-{recipe.work_folder.name}"):
        pool = Pool(workers, context.progress)
        work = recipe.work_folder / "tune"
        model = model_path or manifest.model
        Tuning(recipe.inputs, result, folder, work, model, pool, runner_on, Budget(budget or math.inf)).run(needs.gaps)
    result.out = folder if needs.gaps or result.files else None
    result.rows = sum(load_table(_pin_of(file), context).table.row_count for file in result.files)
    return result


def pins_for(inputs: Inputs, tables: Files) -> list[TablePin]:
    """The entries that the manifest lacks for these files, with `rebuild` where a row needs compiling."""
    listed = {pin.file: pin for pin in inputs.manifest.tables}
    pins = []
    for file in (Path(os.path.abspath(name)) for name in tables):
        table = load_table(listed.get(file) or _pin_of(file), inputs.context).table
        checker = RecipeCheckers(inputs, [table], needs_built=False).of(table.kind)
        rebuild = any(warning.kind == "not-built" for row in table.rows for warning in checker.warnings(row))
        if file not in listed or (rebuild and not listed[file].rebuild and "not-built" not in listed[file].drop_rows):
            pins.append(TablePin(file.name, file, kind=table.kind.name, rebuild=rebuild))
    return pins


def tables_add(recipe: Recipe, tables: Files) -> list[TablePin]:
    """List these files in the manifest, with `rebuild` where a row needs compiling. Returns the entries that changed."""
    if pins := pins_for(recipe.inputs, tables):
        recipe.workspace.require_writable()
        recipe.commit({recipe.manifest.path: with_tables(recipe.manifest, pins)})
    return pins
