"""What the real run and its rehearsal share: how a step is taken, and the way from tuning to a gated image."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from builder.recipe.sources.opened_recipe import Recipe
from builder.ship import kernels, plan, steps
from builder.ship.plan import ShipOptions
from builder.ship.result import ShipResult
from builder.ship.state import ShipStep
from builder.support.errors import BadInput, DayzeroError, Unavailable
from builder.support.secrets import redact


class Stopped(Exception):
    pass


class StepSequence(ABC):
    may_not_run: Sequence[str] = ()  # the steps that stop nothing if this machine cannot have them
    title = "step"

    def __init__(self, recipe: Recipe, ship_options: ShipOptions, result: ShipResult) -> None:
        self.recipe = recipe
        self.ship_options = ship_options
        self.result = result

    @abstractmethod
    def tune(self, name: str, logs: Sequence[Path]) -> ShipStep:
        """The shapes of these logs, or with none those of the dry run."""

    @abstractmethod
    def add_tables(self, name: str, tuning: Mapping[str, Any]) -> ShipStep: ...

    @abstractmethod
    def rebuild(self, name: str) -> ShipStep: ...

    @abstractmethod
    def gate(self, profile: str, *, may_be_final: bool) -> ShipStep:
        """Of the latest build."""

    def capture(self, name: str, profile: str) -> ShipStep:
        """Only a run on a GPU has this step, and the next."""
        raise NotImplementedError

    def bake(self, name: str, captures: Sequence[ShipStep]) -> ShipStep:
        raise NotImplementedError

    def place(self, name: str, profile: str | None) -> int:
        return [(step.name, step.profile) for step in self.result.steps].index((name, profile))

    def do(self, name: str, work: Callable[[], ShipStep], profile: str | None = None) -> ShipStep:
        place = self.place(name, profile)
        started = time.monotonic()
        if (step := self.result.steps[place]).status == "skipped":
            return step
        self.recipe.context.progress.say(f"{self.title} {place + 1} of {len(self.result.steps)}: {step.title}")
        try:
            step = work()
        except DayzeroError as error:
            details = [*error.details, *([f"try: {error.hint}"] if error.hint else [])]
            step = ShipStep(
                name, "not-run" if isinstance(error, Unavailable) else "fail", error.message, details, profile
            )
            if isinstance(error, BadInput):
                self.result.steps[place] = step
                self.result.verdict = "fail"
                raise
        step = replace(step, summary=redact(step.summary), details=list(map(redact, step.details)))
        self.result.steps[place] = replace(step, seconds=step.seconds or round(time.monotonic() - started, 1))
        if step.status == "fail" or (step.status == "not-run" and name not in self.may_not_run):
            self.result.verdict = "fail" if step.status == "fail" else "not-run"
            raise Stopped
        return step

    def _tune_and_rebuild(self, tune: str, add: str, rebuild: str, logs: Sequence[Path] = ()) -> None:
        tuning = self.do(tune, lambda: self.tune(tune, logs))
        self.do(add, lambda: self.add_tables(add, tuning.data))
        self.do(rebuild, lambda: self.rebuild(rebuild))

    def _gate(self, profile: str, *, may_be_final: bool = True) -> None:
        self.do(plan.FULL_GATE, lambda: self.gate(profile, may_be_final=may_be_final), profile)

    def _capture_and_bake(self, capture: str, bake: str, earlier: Sequence[ShipStep] = ()) -> None:
        """If they are in the plan. `earlier` are gates that have shown kernels too."""
        captures = list(earlier)
        for step in list(self.result.steps):
            if step.name == capture:
                captures.append(self.do(capture, partial(self.capture, capture, str(step.profile)), step.profile))
            elif step.name == bake:
                self.do(bake, lambda: self.bake(bake, captures))

    def tune_and_gate(self) -> None:
        """Shapes that only the gate's servers show are tuned too, and kernels that only they compile are baked, once."""
        self._tune_and_rebuild(plan.TUNE, plan.ADD, plan.REBUILD)
        self._capture_and_bake(plan.CAPTURE, plan.BAKE)
        profiles = [str(step.profile) for step in self.result.steps if step.name == plan.FULL_GATE]
        failed: list[ShipStep] = []
        for profile in profiles:
            try:
                self._gate(profile, may_be_final=not failed)
            except Stopped:
                failed.append(self.result.steps[self.place(plan.FULL_GATE, profile)])
                if not self._can_be_mended(failed[-1]):
                    raise
        if not failed:
            return
        logs = [log for gate in failed for log in steps.logs_to_tune_from(gate)]
        self.result.verdict = "pass"
        self.result.steps[:] = plan.with_a_second_round(self.result.steps, tunes=bool(logs))
        if logs:
            self._tune_and_rebuild(plan.TUNE_AGAIN, plan.ADD_AGAIN, plan.REBUILD_AGAIN, logs)
        self._capture_and_bake(plan.CAPTURE_AGAIN, plan.BAKE_AGAIN, failed)
        for profile in profiles:
            self._gate(profile)

    def _can_be_mended(self, gate: ShipStep) -> bool:
        if steps.logs_to_tune_from(gate):
            return not self.ship_options.skips(plan.TUNE)
        return kernels.lacks_only_kernels(gate) and not self.ship_options.skips(plan.CAPTURE)
