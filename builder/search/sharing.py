"""Which trials go to a node together, and keeping them out of each other's way."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import TypeVar

from builder.runners.cpu_affinity import SHARE_VARIABLE
from builder.runners.interface import JobLost
from builder.runners.server.profile import GPUS_IN_A_NODE, Profile
from builder.runners.workers import Pool, Worker
from builder.search.rounds import PAIR, ROUNDS, ServerTrial
from builder.support.progress import Progress

T = TypeVar("T")


def batches_of(
    trials: Sequence[ServerTrial], profiles: Mapping[str, Profile], *, may_share: bool
) -> list[list[ServerTrial]]:
    """The two of a pair run one after the other. Those of the first round run at once, as many as the GPUs hold."""
    batches: list[list[ServerTrial]] = []
    for trial in trials:
        for batch in batches:
            gpus = sum(profiles[each.candidate].gpus for each in (*batch, trial))
            fits = may_share and trial.stage == ROUNDS[0].name and gpus <= GPUS_IN_A_NODE
            if batch[0].stage == trial.stage and (fits or trial.stage.startswith(PAIR)):
                batch.append(trial)
                break
        else:
            batches.append([trial])
    return batches


def side_by_side(profiles: Sequence[Profile]) -> list[Profile]:
    """Each with GPUs of its own, and the same share of the CPUs."""
    if len(profiles) == 1:
        return list(profiles)
    placed = []
    for profile, end in zip(profiles, accumulate(profile.gpus for profile in profiles), strict=True):
        first = end - profile.gpus
        own = {
            "HIP_VISIBLE_DEVICES": ",".join(map(str, range(first, end))),
            SHARE_VARIABLE: f"{first} {end} {GPUS_IN_A_NODE}",
        }
        placed.append(replace(profile, env={**profile.env, **own}))
    return placed


class Turns:
    """A barrier for the servers that share a node, which goes on without those that have left."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._present = count
        self._waiting = 0
        self._passes = 0
        self._changed = threading.Condition()

    def _open_if_all_wait(self) -> None:
        if self._waiting and self._waiting >= self._present:
            self._waiting = 0
            self._passes += 1
            self._changed.notify_all()

    def wait_for_the_others(self) -> None:
        with self._changed:
            passes = self._passes
            self._waiting += 1
            self._open_if_all_wait()
            self._changed.wait_for(lambda: self._passes > passes)

    def leave(self) -> None:
        with self._changed:
            self._present -= 1
            self._open_if_all_wait()


def at_once(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """An error or an interrupt stops the others' jobs. A lost job is raised, so that the whole batch is run again."""
    if len(tasks) == 1:
        return [tasks[0]()]
    lost: list[JobLost] = []

    def run(task: Callable[[], T], worker: Worker) -> T | None:
        try:
            return task()
        except JobLost as error:  # the pool would try it again alone, beside servers that are being measured
            lost.append(error)
            return None

    results = Pool([Worker()] * len(tasks), Progress()).run([partial(run, task) for task in tasks])
    if lost:
        raise lost[0]
    return [result for result in results if result is not None]
