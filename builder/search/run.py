"""Taking the search's steps on the workers, and keeping each result."""

import os
import statistics
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from builder.image.build.entry import build_recipe
from builder.image.build.results import BuildOptions, Push
from builder.runners.gpu_memory import VISIBLE_DEVICES
from builder.runners.server.profile import GPUS_IN_A_NODE
from builder.runners.targets import site_of
from builder.runners.workers import Pool, Worker
from builder.search.plan import with_profiles
from builder.search.rounds import CHECK, PAIR, TUNE, Conclusion, Race, ServerTrial, TrialResult, next_step
from builder.search.sharing import batches_of
from builder.search.state import SearchState
from builder.search.trials import Measured, TrialRunner
from builder.tune.tune import tables_add, tables_tune

_FIRST_RATE = 1.0
_SHARE_FOR_TUNING = 1 / 3  # of what is left of the budget


class SearchRun:
    def __init__(
        self, trials: TrialRunner, race: Race, workers: Sequence[Worker], state: SearchState, state_file: Path
    ) -> None:
        self.recipe = trials.recipe
        self.notes: list[str] = []
        self._trials = trials
        self._race = race
        self._workers = workers
        self._state = state
        self._state_file = state_file
        self._saving = threading.Lock()

    @property
    def _seconds_left(self) -> float:
        return self._race.budget - sum(result.seconds for result in self._state.results)

    def _may_share(self) -> bool:
        """A loaded server needs its whole node. A cluster's scheduler chooses GPUs and CPUs by itself."""
        profiles = self._trials.profiles.values()
        site = site_of(self._workers[0])
        are_chosen = any(
            name in env for name in VISIBLE_DEVICES for env in (os.environ, *(each.env for each in profiles))
        )
        is_an_engine = site.uses_image and not site.queues_jobs
        has_gpus = not any(profile.on_cpu for profile in profiles)
        return self._trials.work.aim == "single-stream" and is_an_engine and has_gpus and not are_chosen

    def _rate_for(self, candidate: str) -> float:
        """Where its knee was, or else where the others' are."""
        rates = {name: figures.rate for name, figures in dict(self._state.figures).items() if figures.rate}
        return rates.get(candidate) or statistics.median(rates.values() or [_FIRST_RATE])

    def _keep(self, measured: Sequence[Measured]) -> None:
        with self._saving:
            for result, figures in measured:
                self._state.results.append(result)
                if figures:
                    self._state.figures[result.trial.candidate] = figures
            self._state.save(self._state_file)
        for result, _ in measured:
            found = f"{statistics.geometric_mean(result.scores):.1f} tok/s" if result.scores else "done"
            self.recipe.context.progress.say(
                f"{result.trial.stage}: {result.trial.candidate}: {result.failure or found}"
            )

    def _run_batch(self, batch: Sequence[ServerTrial], worker: Worker) -> None:
        """After a lost job it comes here again, and goes on with what is left."""
        is_a_pair = batch[0].stage.startswith(PAIR)
        for together in [[trial] for trial in batch] if is_a_pair else [batch]:
            if self._seconds_left <= 0 or together[0] in [result.trial for result in self._state.results]:
                continue
            if together[0].stage == CHECK:
                self._keep([self._trials.check(together[0], worker)])
            elif len(together) > 1 and len(self._trials.gpus_of(together[0], worker)) < GPUS_IN_A_NODE:
                for trial in together:
                    self._run_batch([trial], worker)
            else:
                self._keep(self._trials.measure(together, worker, self._rate_for(together[0].candidate)))

    def _tune(self, trials: Sequence[ServerTrial], python: str | Path | None, push: Push | None) -> None:
        recipe = self.recipe
        choice = self._trials.choice
        self._state.is_tuning = True
        self._state.save(self._state_file)
        seconds = self._seconds_left * _SHARE_FOR_TUNING / len(self._workers)
        tuned = tables_tune(
            with_profiles(recipe, [self._trials.profiles[trial.candidate] for trial in trials]),
            budget=None if seconds == float("inf") else seconds,
            image=choice.image,
            where=choice.where,
            model_path=choice.model_path,
            python=python,
        )
        seconds = tuned.seconds * len(self._workers)
        if tuned.missing:
            self.notes.append(f"{len(tuned.missing)} of the finalists' {tuned.asked} shapes are still untuned")
        tables_add(recipe, tuned.files)
        self.recipe = recipe.reopened()
        built = build_recipe(self.recipe, BuildOptions(dry_run=False, push=push))[0]
        self._state.image = f"{built.pushed}@{built.digest}" if built.pushed else f"oci:{built.layout}:{built.tag}"
        self._state.digests.append(str(built.digest))
        self._state.is_tuning = False
        self._trials = replace(self._trials, recipe=self.recipe, choice=replace(choice, image=self._state.image))
        self._keep([(TrialResult(trial, seconds=seconds / len(trials)), None) for trial in trials])

    def to_the_end(self, python: str | Path | None, push: Push | None) -> Conclusion:
        pool = Pool(self._workers, self.recipe.context.progress)
        while not isinstance(step := next_step(self._race, self._state.results), Conclusion):
            if step[0].stage == TUNE:
                self._tune(step, python, push)
            else:
                batches = batches_of(step, self._trials.profiles, may_share=self._may_share())
                pool.run([partial(self._run_batch, batch) for batch in batches])
        return step
