"""`ship --rehearse`: the steps up to the full gate, on the simulated GPU."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from builder.dryrun.model_files import ModelFiles, model_files
from builder.dryrun.recipe_runner import runner_for
from builder.dryrun.runner import DryRunner, choose_interpreter
from builder.patches.series_inputs import patched_aiter, patched_source
from builder.recipe.accept import Shape
from builder.recipe.sources.checkpoint import load_checkpoint
from builder.recipe.sources.opened_recipe import Recipe
from builder.ship import plan, steps
from builder.ship.plan import ShipOptions
from builder.ship.rehearsed_gate import RehearsedGate
from builder.ship.result import Outlook, ShipResult
from builder.ship.sequence import StepSequence, Stopped
from builder.ship.state import ShipStep
from builder.support.errors import CheckFailed
from builder.support.shorten import counted, first_lines
from builder.tables.bake import refuse_unusable_set
from builder.tables.kinds import MOE, TRITON
from builder.tables.loading import set_query_for
from builder.tables.recipe_aiter import set_facts
from builder.tables.recipe_tables import recipe_tables
from builder.tune.needs import needs_of
from builder.tune.rehearsal import rehearse_tuning
from builder.tune.shapes import model_here
from builder.tune.tune import pins_for

_NEEDS_A_GPU = (
    "all that needs a GPU: the quick gate, answers, speed, memory, the soak, the eval, captured kernels, and which kernel wins",
    "chat requests, which need the tokenizer",
)
_SHOWN = 10


def _kind_of(shape: Shape) -> str:
    return str(shape.get("table") or (TRITON.name if "config" in shape else MOE.name))


class _Rehearsal(StepSequence):
    may_not_run = (plan.BUILD,)
    title = "rehearsal step"

    def __init__(self, recipe: Recipe, ship_options: ShipOptions, folder: Path, scratch: Path) -> None:
        self.outlook = Outlook(list(_NEEDS_A_GPU))
        result = ShipResult(recipe.manifest.name, plan.plan_of_a_rehearsal(ship_options), outlook=self.outlook)
        super().__init__(recipe, ship_options, result)
        self._folder = folder
        self._scratch = scratch
        self._inputs = recipe.inputs  # it gains the made-up tables, which the recipe never does
        self._without_a_tuner: set[str] = set()
        self._ran_aiter = False

    @cached_property
    def _model(self) -> ModelFiles:
        context = self.recipe.context
        return model_files(load_checkpoint(model_here(self._inputs, self.ship_options.model_path), context), context)

    def _runner(self) -> DryRunner:
        sglang = patched_source(self._inputs, "sglang")
        place = choose_interpreter(sglang, self.recipe.context, self.ship_options.python)
        runner = runner_for(self._inputs, sglang, place, self.outlook.not_rehearsed)
        self._ran_aiter = runner.runs_aiter
        return runner

    def _servers(self, name: str, profile: str, *, is_tuned: bool) -> ShipStep:
        def excuses(shape: Shape) -> bool:
            return not is_tuned or _kind_of(shape) in self._without_a_tuner

        gate = RehearsedGate(self._inputs, self.ship_options, self._model, self._runner())
        folder = self._folder / f"{self.place(name, profile) + 1}-{name.replace(' ', '-')}"
        step = gate.run(name, self.recipe.manifest.profiles[profile], folder, excuses, is_tuned=is_tuned)
        self.outlook.not_rehearsed += step.data["not_rehearsed"]
        self.outlook.weight_bytes = self.outlook.weight_bytes or step.data["weight_bytes"]
        return step

    def gate(self, profile: str, *, may_be_final: bool) -> ShipStep:
        return self._servers(plan.FULL_GATE, profile, is_tuned=True)

    def _tune(self, log: Path | None = None) -> ShipStep:
        options = self.ship_options
        names = [profile.name for profile in options.gpu_profiles]
        needs = needs_of(self._inputs, profiles=names, log=log, model_path=options.model_path, python=options.python)
        counts = Counter(gap.kind.name for gap in needs.gaps)
        self.outlook.shapes_to_tune = dict(counts + Counter(self.outlook.shapes_to_tune))
        self.outlook.not_rehearsed += needs.not_checked
        done = rehearse_tuning(self._inputs, needs.gaps, self._runner(), self._scratch)
        self._without_a_tuner |= done.not_rehearsed.keys() - {TRITON.name}
        self.outlook.not_rehearsed += [f"the tuner of {kind}: {why}" for kind, why in done.not_rehearsed.items()]
        if done.faults:
            raise CheckFailed(done.faults[0], details=done.faults[1:])
        step = steps.tuning_step(done.result)
        if left_out := sum(counts[kind] for kind in done.not_rehearsed):
            summary = f"the tuners of {left_out} of {len(needs.gaps)} shapes did not run"
            return step if step.status == "fail" else replace(step, status="warning", summary=summary)
        return replace(step, summary=step.summary.replace("shapes tuned", "shapes can be tuned"))

    def tune(self, name: str, logs: Sequence[Path]) -> ShipStep:
        return steps.tune_from(logs, self._folder, self._tune) if logs else self._tune()

    def add_tables(self, name: str, tuning: Mapping[str, Any]) -> ShipStep:
        manifest = self._inputs.manifest
        changed = {pin.file: pin for pin in pins_for(self._inputs, tuning["files"])}
        tables = [*(pin for pin in manifest.tables if pin.file not in changed), *changed.values()]
        self._inputs = self._inputs.with_manifest(replace(manifest, tables=tuple(tables)))
        return ShipStep(name, "ok", f"{counted(len(tuning['files']), 'table')}, in this rehearsal alone")

    def rebuild(self, name: str) -> ShipStep:
        """No layer is made, so that no image ever holds a made-up row."""
        inputs = self._inputs
        tables = recipe_tables(inputs)
        rows = sum(len(tables.baked(kind).rows) for kind in tables.kinds)
        if tables.has_every_moe_row:
            tables.require_moe_coverage()
        query = set_query_for(inputs.manifest, tables.tables, patched_source(inputs, "sglang"))
        facts, unchecked = set_facts(inputs, query, patched_aiter(inputs))
        refuse_unusable_set(facts)
        self.outlook.not_rehearsed += unchecked
        return ShipStep(name, "ok", f"{rows} rows would be baked")

    def _build(self) -> ShipStep:
        return steps.build(self.recipe, self.ship_options, plan.BUILD, for_nodes=False)[0]

    def all_steps(self, done: Sequence[ShipStep]) -> None:
        """`done` are the dry run and the build, if a real run has taken them."""
        options = self.ship_options
        outlook = self.outlook
        self.do(plan.DRY_RUN, lambda: done[0] if done else steps.dry_run(self.recipe, options))
        build = self.do(plan.BUILD, lambda: done[1] if done else self._build())
        if build.status == "not-run":
            outlook.not_rehearsed.append(f"the build: {build.summary}")
        else:
            outlook.image_bytes = build.data["bytes"]
        if not options.target:
            outlook.not_rehearsed.append("the registry's login and tag: no REF was given")
        for profile in options.gpu_profiles:
            self.do(
                plan.UNTUNED_LOG, partial(self._servers, plan.UNTUNED_LOG, profile.name, is_tuned=False), profile.name
            )
        self.tune_and_gate()
        adds_rows = bool(outlook.shapes_to_tune)
        outlook.server_starts = plan.server_starts(self.recipe.manifest, options, adds_rows=adds_rows)
        if options.skips(plan.TUNE):
            outlook.shapes_to_tune = {}
        if self._without_a_tuner or not self._ran_aiter:
            self.result.verdict = "not-run"


def rehearse(recipe: Recipe, ship_options: ShipOptions, folder: Path, done: Sequence[ShipStep] = ()) -> ShipResult:
    """The servers' logs are kept in the folder. It passes only if aiter's own code and its tuners ran."""
    with recipe.context.cache.scratch() as scratch:
        rehearsal = _Rehearsal(recipe, ship_options, folder, scratch)
        with suppress(Stopped):
            rehearsal.all_steps(done)
    rehearsal.outlook.not_rehearsed = list(dict.fromkeys(rehearsal.outlook.not_rehearsed))
    return rehearsal.result


def rehearsal_step(recipe: Recipe, ship_options: ShipOptions, done: Sequence[ShipStep], folder: Path) -> ShipStep:
    """A whole rehearsal as one step of the real run."""
    result = rehearse(recipe, ship_options, folder, done)
    assert result.outlook
    if last := result.stopped_at:
        return ShipStep(plan.REHEARSAL, last.status, f"{last.title}: {last.summary}", last.details)
    details = result.outlook.work_ahead()
    details += first_lines([f"not rehearsed: {line}" for line in result.outlook.not_rehearsed], _SHOWN)
    step = ShipStep(plan.REHEARSAL, "ok", "nothing would stop the run", details)
    if any(each.name == plan.TUNE_AGAIN for each in result.steps):  # so that the node needs no second round for them
        step = replace(step, data={"log": str(folder / steps.JOINED_LOG)})
    if result.verdict == "not-run":
        return replace(step, status="warning", summary="only in part, which shows no fault")
    return step
