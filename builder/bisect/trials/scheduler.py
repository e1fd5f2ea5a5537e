"""Running rounds of trials on the workers. A trial that the state already has is replayed, not run."""

import re
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from builder.bisect.candidates.candidate import Candidate
from builder.bisect.candidates.workspaces import CandidateBuilder, PreparedCandidate, Unbuildable
from builder.bisect.search.noise import Metric, Noise
from builder.bisect.trials.judges import Judge
from builder.bisect.trials.state import BisectState, Trial
from builder.runners.workers import Pool, Worker
from builder.support.progress import Progress


class OutOfTrials(Exception):
    pass


class Trials:
    def __init__(
        self, state: BisectState, builder_: CandidateBuilder, judge: Judge, pool: Pool, most: int, progress: Progress
    ) -> None:
        self._state = state
        self._builder = builder_
        self._judge = judge
        self._pool = pool
        self._most = most
        self._progress = progress
        self.workers = pool.size
        self._seen: dict[str, list[Trial]] = defaultdict(list)
        self._stored: dict[str, deque[Trial]] = defaultdict(deque)
        for trial in state.trials:
            self._stored[trial.candidate].append(trial)

    @property
    def all(self) -> list[Trial]:
        return self._state.trials

    def forget(self, candidate: Candidate) -> None:
        """Its skips, so that it is tried again in the next run."""
        self.all[:] = [trial for trial in self.all if trial.candidate != candidate.key or trial.value is not None]
        self._state.save()

    def of(self, candidate: Candidate) -> list[Trial]:
        return self._seen[candidate.key]

    def values(self, candidate: Candidate) -> list[float]:
        return [trial.value for trial in self.of(candidate) if trial.value is not None]

    def method_of(self, candidate: Candidate) -> str:
        method = next((trial.method for trial in self.of(candidate) if trial.log), "none")
        return "layer" if method == "base" else method

    def count_as(self, candidate: Candidate, same: Candidate) -> None:
        """Two ways to name one image share their trials."""
        self._seen[candidate.key] = self._seen[same.key]

    def run(self, candidates: Sequence[Candidate], labels: Sequence[str], status: str) -> list[float | None]:
        results = {index: trial for index, each in enumerate(candidates) if (trial := self._recall(each))}
        if fresh := [index for index in range(len(candidates)) if index not in results]:
            if sum(trial.log is not None for trial in self._state.trials) >= self._most:
                raise OutOfTrials
            self._progress.say(status)
        tasks: dict[int, partial[Trial]] = {}
        for index in fresh:
            candidate = candidates[index]
            label = labels[index]
            try:
                built = next((trial.image for trial in self._state.trials if trial.candidate == candidate.key), None)
                prepared = self._builder.prepare(candidate, built)
            except Unbuildable as error:
                results[index] = self._record(Trial(candidate.key, label, None, f"it cannot be built: {error}"))
            else:
                number = len(self._state.trials) + len(tasks) + 1
                tasks[index] = partial(self._try, candidate, label, prepared, number)
        results.update(zip(tasks, self._pool.run(list(tasks.values())), strict=True))
        for index, candidate in enumerate(candidates):
            if not any(trial is results[index] for trial in self.of(candidate)):
                self.of(candidate).append(results[index])
        return [results[index].value for index in range(len(candidates))]

    def _recall(self, candidate: Candidate) -> Trial | None:
        seen = self.of(candidate)
        stored = self._stored[candidate.key]
        if seen and (self._judge.noise.is_exact or seen[0].log is None):
            return seen[0]
        return stored.popleft() if stored else None

    def _try(self, candidate: Candidate, label: str, prepared: PreparedCandidate, number: int, worker: Worker) -> Trial:
        place = self._state.report_folder / "trials"
        name = f"{number:03}-" + re.sub(r"[^A-Za-z0-9.]+", "-", label)[:60].strip("-")
        place.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=place))  # a lost job may still write to its own
        folder.chmod(0o755)
        started = time.monotonic()
        value, detail = self._judge.judge(prepared, worker, folder)
        seconds = round(time.monotonic() - started, 2)
        built = (prepared.method, prepared.image, prepared.notes)
        return self._record(Trial(candidate.key, label, value, detail, *built, str(folder), worker.name, seconds))

    def _record(self, trial: Trial) -> Trial:
        self._state.add(trial)
        self._progress.say(f"  {trial.label}: {result_word(trial, self._judge.noise)} ({trial.detail})")
        return trial


def result_word(trial: Trial, noise: Noise) -> str:
    if trial.value is None:
        return "skip"
    if isinstance(noise, Metric):
        return f"{trial.value:.6g}"
    if trial.value:
        return "fail"
    return "pass"
