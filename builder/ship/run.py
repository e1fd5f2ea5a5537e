"""The real run: each step on the GPU is done once, and kept."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from builder.image.kernels.layer import KernelsRecord
from builder.image.started_server import StartedServer
from builder.measure.accuracy import profile_for
from builder.measure.compare import compare_reports
from builder.recipe.sources.opened_recipe import Recipe
from builder.runners.server.profile import Profile
from builder.runners.targets import site_of, workers_for
from builder.search.writing import write_winner
from builder.ship import kernels, plan, steps
from builder.ship.plan import ShipOptions
from builder.ship.rehearsal import rehearsal_step
from builder.ship.result import ShipResult
from builder.ship.sequence import StepSequence
from builder.ship.state import BuiltImage, ShipState, ShipStep
from builder.support.errors import BadInput, CheckFailed, DayzeroError
from builder.support.files import content_key, readable_json, sha256_file, write_atomic


class _KeptWork(NamedTuple):
    """A step that is not done again, once it has passed on this image with these settings."""

    name: str
    image: BuiltImage
    work: Callable[..., ShipStep]  # it gets a folder for its reports
    profile: str | None = None
    settings: object = None


class ShipRun(StepSequence):
    may_not_run = (plan.DRY_RUN, plan.REHEARSAL)

    def __init__(
        self, recipe: Recipe, ship_options: ShipOptions, result: ShipResult, state_file: Path, state: ShipState
    ) -> None:
        super().__init__(recipe, ship_options, result)
        self._state_file = state_file
        self._state = state
        self._images: list[BuiltImage] = []  # of each build so far
        self._first: BuiltImage | None = None  # the untuned one
        self._kernels: KernelsRecord | None = None  # of the latest
        self._measured_in_the_gate: dict[str, ShipStep | DayzeroError] = {}

    def _key(self, name: str, image: BuiltImage, profile: str | None = None, settings: object = None) -> str:
        return content_key(name, image.digest, profile, self.ship_options.model_path, settings)

    def _key_of(self, kept: _KeptWork) -> str:
        return self._key(kept.name, kept.image, kept.profile, kept.settings)

    def _timed(self, kept: _KeptWork, **options: Any) -> ShipStep:
        started = time.monotonic()
        words = re.sub(r"\W+", "-", f"{kept.name} {kept.profile or ''} {self._key_of(kept)[:8]}")
        step = kept.work(Path(str(self._state.out)) / words, **options)
        return replace(step, seconds=round(time.monotonic() - started, 1))

    def _keep(self, kept: _KeptWork, step: ShipStep) -> None:
        if step.status in ("ok", "warning"):
            self._state.done[self._key_of(kept)] = step
            self._state.save(self._state_file)

    def _once(self, kept: _KeptWork) -> ShipStep:
        key = self._key_of(kept)
        if measured := self._measured_in_the_gate.get(key):
            if isinstance(measured, DayzeroError):
                raise measured
            return measured
        if step := self._state.done.get(key):
            if step.report and not Path(step.report).is_file():
                write_atomic(Path(step.report), readable_json(step.data))
            return replace(step, resumed=True)
        step = self._timed(kept)
        self._keep(kept, step)
        return step

    def _do_once(self, kept: _KeptWork) -> ShipStep:
        return self.do(kept.name, lambda: self._once(kept), kept.profile)

    def rebuild(self, name: str) -> ShipStep:
        self.recipe = self.recipe.reopened()  # its manifest may have gained tables or kernels
        for_nodes = site_of(workers_for(self.ship_options.where)[0]).queues_jobs
        step, built = steps.build(self.recipe, self.ship_options, name, for_nodes=for_nodes)
        self._images.append(built)
        self.result.digest = built.digest
        self._kernels = kernels.record_of(step)
        if self._kernels and self._kernels.left_out and self.ship_options.skips(plan.CAPTURE):
            hint = "leave out --skip capture, or remove `captured` from [kernels]"
            raise CheckFailed(f"no gate could release it: {self._kernels.left_out}", hint=hint)
        return step

    def _untuned(self) -> BuiltImage:
        """The image that this run began with, if only tables have changed since."""
        first = self._state.untuned
        built = self._images[0]
        is_same = first and first.apart_from_tables == built.apart_from_tables
        if first and is_same and self._key(plan.QUICK_GATE, first) in self._state.done:
            return first
        self._state.untuned = built
        self._state.save(self._state_file)
        return built

    def _of_some_profiles(self) -> list[object]:
        """For a step's settings. It is empty for all of them, as in the keys that earlier releases saved."""
        names = [profile.name for profile in self.ship_options.gpu_profiles]
        every = [name for name, profile in self.recipe.manifest.profiles.items() if not profile.on_cpu]
        return [] if names == every else [names]

    def tune(self, name: str, logs: Sequence[Path]) -> ShipStep:
        image = self._images[-1]
        tune = partial(steps.tune, self.recipe, self.ship_options, image.reference)
        if logs:
            return self._once(_KeptWork(name, image, lambda out: steps.tune_from(logs, out, tune)))
        settings = [self.ship_options.budget, self.recipe.manifest.accept.to_json(), *self._of_some_profiles()]
        rehearsed = self.result.steps[self.place(plan.REHEARSAL, None)].data.get("log")
        also_log = Path(rehearsed) if rehearsed and Path(rehearsed).is_file() else None
        assert self._first
        return self._once(_KeptWork(name, self._first, lambda _: tune(also_log=also_log), None, settings))

    def add_tables(self, name: str, tuning: Mapping[str, Any]) -> ShipStep:
        return steps.add_tables(self.recipe, tuning, name)

    def capture(self, name: str, profile: str) -> ShipStep:
        manifest = self.recipe.manifest
        served = manifest.profiles[profile]
        if kernels.is_captured(served, manifest, self._kernels):
            return ShipStep(name, "ok", "the image holds its kernels already", profile=profile)
        image = self._images[-1]
        work = partial(kernels.capture, self.recipe, self.ship_options, image.reference, name=name, profile=served)
        kept = _KeptWork(name, image, work, profile)
        done = self._state.done.get(self._key_of(kept))
        if done and not all(pin.file.is_file() for pin in kernels.captures_in(done)):
            del self._state.done[self._key_of(kept)]
        return self._once(kept)

    def bake(self, name: str, captures: Sequence[ShipStep]) -> ShipStep:
        if not (pins := [pin for step in captures for pin in kernels.captures_in(step)]):
            return ShipStep(name, "ok", "there is nothing new")
        lines = kernels.add_captures(self.recipe, pins)
        step = self.rebuild(name)
        return replace(step, details=[*lines, *step.details])

    def gate(self, profile: str, *, may_be_final: bool) -> ShipStep:
        image = self._images[-1]
        measurements = self._measurements_of(profile) if may_be_final else []
        share = partial(self._measure, measurements) if measurements else None
        work = partial(steps.gate, self.recipe, self.ship_options, image.reference, profile=profile, share=share)
        return self._once(_KeptWork(plan.FULL_GATE, image, work, profile))

    def _measurements_of(self, profile: str) -> list[_KeptWork]:
        manifest = self.recipe.manifest
        wanted = [] if self.ship_options.skips(plan.BENCH) else [self._bench(profile)]
        if manifest.evaluation and profile_for(manifest.evaluation, manifest).name == profile:
            wanted += self._evaluation()
        return [kept for kept in wanted if self._key_of(kept) not in self._state.done]

    def _measure(self, measurements: Sequence[_KeptWork], started: StartedServer) -> None:
        """On the gate's server. Each outcome waits for its own step, so the gate's verdict is its alone."""
        for kept in measurements:
            self.recipe.context.progress.say(f"{kept.name}, on the gate's server")
            outcome: ShipStep | DayzeroError
            try:
                outcome = self._timed(kept, started=started)
            except DayzeroError as error:
                outcome = error
            started.confirm()
            self._measured_in_the_gate[self._key_of(kept)] = outcome
            if isinstance(outcome, DayzeroError) or outcome.status not in ("ok", "warning"):
                return
            self._keep(kept, outcome)

    def _on_one_node(self, worker: str | None = None) -> ShipOptions:
        """That one, if it is still among the runners."""
        where = self.ship_options.where
        runners = [name for name in where.runners if name == worker] or where.runners
        return replace(self.ship_options, where=where._replace(runners=runners[:1], workers=None))

    def _bench(self, profile: str) -> _KeptWork:
        image = self._images[-1]
        work = partial(steps.bench, self.recipe, self._on_one_node(), image.reference, profile=profile)
        return _KeptWork(plan.BENCH, image, work, profile, dict(self.ship_options.bench))

    def _evaluation(self) -> list[_KeptWork]:
        if not (asked := self.recipe.manifest.evaluation):
            return []
        image = self._images[-1]
        questions = [repr(asked), asked.data and asked.data.is_file() and sha256_file(asked.data)]
        work = partial(steps.evaluate, self.recipe, self._on_one_node(), image.reference)
        return [_KeptWork(plan.EVAL, image, work, None, questions)]

    def _compare(self, profile: str, first: BuiltImage, tuned: ShipStep) -> None:
        last = self._images[-1]
        if first.digest == last.digest or first.top_layer == last.top_layer:
            self.do(
                plan.BASELINE, lambda: ShipStep(plan.BASELINE, "skipped", "no row was added", profile=profile), profile
            )
            return
        same_node = self._on_one_node(tuned.data.get("worker"))
        work = partial(steps.baseline, self.recipe, same_node, first.reference, profile=profile)
        untuned = self._do_once(_KeptWork(plan.BASELINE, first, work, profile, dict(self.ship_options.bench)))
        if untuned.report and tuned.report:
            try:
                folder = Path(tuned.report).parent
                self.result.comparisons[profile] = compare_reports(untuned.report, tuned.report, out=folder)
            except BadInput as error:  # the untuned server may have stopped before any measure
                not_compared = replace(untuned, status="warning", summary=f"not compared: {error.message}")
                self.result.steps[self.place(plan.BASELINE, profile)] = not_compared

    def _search(self, profile: Profile, build: ShipStep) -> ShipStep:
        """It is kept under the profile that it leaves, so that no later run searches from its winner again."""
        options = self.ship_options

        def key_of(served: Profile) -> str:
            settings = [repr(served), steps.lasting_labels(build.data["labels"]), dict(options.bench)]
            return content_key(plan.SEARCH, options.model_path, settings)

        if step := self._state.done.get(key_of(profile)):
            return replace(step, resumed=True)
        folder = Path(str(self._state.out)) / f"search-{profile.name}"
        step, winner = steps.search(self.recipe, options, self._images[-1].reference, folder, profile)
        if step.status == "ok":
            self._state.done[key_of(winner or profile)] = step
            self._state.save(self._state_file)
        if winner:
            step = replace(step, details=[*step.details, *write_winner(self.recipe, winner)])
            self.recipe = self.recipe.reopened()
        return step

    def _to_the_quick_gate(self) -> ShipStep:
        """Returns the build."""
        ship_options = self.ship_options
        dry_run = self.do(plan.DRY_RUN, lambda: steps.dry_run(self.recipe, ship_options))
        build = self.do(plan.BUILD, lambda: self.rebuild(plan.BUILD))
        first = self._first = self._untuned()
        rehearse = partial(rehearsal_step, self.recipe, ship_options, [dry_run, build])
        settings = [self.recipe.manifest.accept.to_json(), ship_options.skips(plan.TUNE), *self._of_some_profiles()]
        self._do_once(_KeptWork(plan.REHEARSAL, first, rehearse, None, settings))
        self.do(plan.WEIGHTS, lambda: steps.weights(self.recipe, ship_options, self._images[0].reference))
        quick_gate = partial(steps.gate, self.recipe, ship_options, first.reference, profile=None)
        self._do_once(_KeptWork(plan.QUICK_GATE, first, quick_gate))
        return build

    def all_steps(self) -> None:
        build = self._to_the_quick_gate()
        before = self.ship_options.profiles
        for profile in before if self.ship_options.search else ():
            self.do(plan.SEARCH, partial(self._search, profile, build), profile.name)
        after = [self.recipe.manifest.profiles[profile.name] for profile in before]
        if after != list(before):  # the winners get what the profiles had: a dry run, a build and a rehearsal
            self.ship_options = replace(self.ship_options, profiles=after)
            self._images.clear()
            self._to_the_quick_gate()
        ship_options = self.ship_options
        first = self._first
        assert first
        self.tune_and_gate()
        tuned = {profile.name: self._do_once(self._bench(profile.name)) for profile in ship_options.profiles}
        for name, step in tuned.items():
            self._compare(name, first, step)
        for evaluation in self._evaluation():
            self._do_once(evaluation)
        final = self._images[-1]
        reports = [s.report for s in self.result.steps if s.report and s.data.get("image_digest") == final.digest]
        published = self.do(plan.PUBLISH, lambda: steps.publish(self.recipe, ship_options, final.reference, reports))
        self.result.ref = published.summary
