"""The search itself, a pure function: from the trials so far to the next ones, or to a conclusion.

It is successive halving. All candidates get a short trial, and those that could still be the best get longer ones. The
leader's answers are then checked, and it is measured afresh against the present profile, since it led partly by luck.
"""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from builder.support.statistics import Interval, ratio_interval

TUNE = "tune"
CHECK = "check"
PAIR = "pair"


class Round(NamedTuple):
    name: str
    measurements: int
    at_most: int  # candidates


ROUNDS = (Round("round 1", 3, 1000), Round("round 2", 9, 10), Round("round 3", 24, 4), Round("round 4", 36, 2))
PAIR_MEASUREMENTS = 4
LONG_PAIR_MEASUREMENTS = 16  # for a small lead
_SMALL_LEAD = 1.10
# After so many pairs of starts, an interval of this confidence is taken. Their errors add up to 5%, or 2.5% on each side.
LOOKS = ((3, 0.98), (5, 0.97))
CHECK_STARTS = 2
_NEGLIGIBLE = 0.015  # a rival that can lead by no more is not worth a start
_STANDARD_ERRORS = 2.0
_NOISE_BETWEEN_STARTS = 0.005  # assumed at least, since one start cannot show it
_GAIN_OF_TUNING = math.log(1.35)  # from 1944 to 2626 tok/s in the case that the first recipe reproduces


class ServerTrial(NamedTuple):
    candidate: str
    stage: str  # a round's name, TUNE, CHECK, or PAIR with its number and the leader
    measurements: int = 0


@dataclass(frozen=True)
class TrialResult:
    trial: ServerTrial
    scores: tuple[float, ...] = ()  # tokens a second, for each measurement
    seconds: float = 0  # of a node's time, its start included
    start_seconds: float = 0
    failure: str | None = None  # then the candidate cannot win


@dataclass(frozen=True)
class Race:
    candidates: Sequence[str]  # those to try first come first
    present: str
    budget: float = math.inf  # in seconds of a node
    workers: int = 1
    to_tune: Collection[str] = ()  # those with untuned shapes, if the finalists are to be tuned


@dataclass(frozen=True)
class Conclusion:
    leader: str | None
    is_winner: bool = False
    gain: Interval | None = None  # the leader's score over the present profile's
    ran_out: bool = False  # the budget ended the search before it could tell


class _Budget:
    def __init__(self, race: Race, results: Sequence[TrialResult]) -> None:
        self._race = race
        self._left = race.budget - sum(result.seconds for result in results)
        measured = [result for result in results if result.scores]
        self._is_known = bool(measured)
        self._start = statistics.median([result.start_seconds for result in measured] or [0])
        self._measurement = statistics.median(
            [max(result.seconds - result.start_seconds, 0) / len(result.scores) for result in measured] or [0]
        )

    def _cost(self, trial: ServerTrial) -> float:
        if trial.stage == CHECK:
            return CHECK_STARTS * (self._start + self._measurement)
        return self._start + trial.measurements * self._measurement

    def covers(self, trials: Sequence[ServerTrial]) -> bool:
        return self._left > 0 and sum(map(self._cost, trials)) <= self._left

    def share_of(self, trials: Sequence[ServerTrial]) -> list[ServerTrial]:
        """As many as leave enough to confirm a winner."""
        if not self._is_known and self._race.budget < math.inf:
            return list(trials[: self._race.workers]) if self._left > 0 else []
        confirmation = [ServerTrial("", CHECK), *[ServerTrial("", PAIR, PAIR_MEASUREMENTS)] * 2 * LOOKS[0][0]]
        count = len(trials)
        while count and not self.covers([*trials[:count], *confirmation]):
            count -= 1
        return list(trials[:count])


def _could_be_best(results: Sequence[TrialResult], candidates: Sequence[str], behind: Collection[str]) -> list[str]:
    """The best first. Those in `behind` are given what tuning may gain."""
    logs = [[math.log(score) for score in result.scores] for result in results]
    freedom = sum(len(each) - 1 for each in logs)
    variance = sum(statistics.pvariance(each) * len(each) for each in logs) / freedom if freedom else math.inf
    means = {}
    errors = {}
    for candidate in candidates:
        starts = [each for result, each in zip(results, logs, strict=True) if result.trial.candidate == candidate]
        values = [value for each in starts for value in each]
        means[candidate] = statistics.fmean(values)
        errors[candidate] = variance / len(values) + _NOISE_BETWEEN_STARTS**2 / len(starts)
    leader, *rivals = sorted(candidates, key=lambda candidate: -means[candidate])

    def most_ahead(rival: str) -> float:
        margin = _STANDARD_ERRORS * math.sqrt(errors[rival] + errors[leader])
        return means[rival] - means[leader] + margin + (_GAIN_OF_TUNING if rival in behind else 0)

    return [
        leader,
        *sorted((rival for rival in rivals if most_ahead(rival) > _NEGLIGIBLE), key=lambda r: -most_ahead(r)),
    ]


def _pairs(leader: str, present: str, count: int, measurements: int) -> list[list[ServerTrial]]:
    stages = [f"{PAIR} {number} of {leader}" for number in range(1, count + 1)]
    return [[ServerTrial(candidate, stage, measurements) for candidate in (leader, present)] for stage in stages]


def _length_of_pairs(race: Race, leader: str, done: Mapping[ServerTrial, TrialResult], budget: _Budget) -> int:
    if begun := [trial for trial in done if trial.stage.startswith(PAIR) and trial.stage.endswith(f" of {leader}")]:
        return begun[0].measurements
    new, old = (
        [s for trial, result in done.items() if trial.candidate == each for s in result.scores]
        for each in (leader, race.present)
    )
    is_small = bool(old) and statistics.geometric_mean(new) < _SMALL_LEAD * statistics.geometric_mean(old)
    long_ones = [trial for pair in _pairs(leader, race.present, LOOKS[0][0], LONG_PAIR_MEASUREMENTS) for trial in pair]
    return LONG_PAIR_MEASUREMENTS if is_small and budget.covers(long_ones) else PAIR_MEASUREMENTS


def _confirm(
    race: Race, leader: str, done: Mapping[ServerTrial, TrialResult], budget: _Budget
) -> list[ServerTrial] | Conclusion:
    """Each start gives one value, since a server's measurements share its luck."""
    check = ServerTrial(leader, CHECK)
    if check not in done:
        return [check] if budget.covers([check]) else Conclusion(leader, ran_out=True)
    has_failed = any(result.failure for trial, result in done.items() if trial.candidate == race.present)
    if has_failed or race.present not in race.candidates:
        return Conclusion(leader, is_winner=True)
    gain = None
    for count, confidence in LOOKS:
        pairs = _pairs(leader, race.present, count, _length_of_pairs(race, leader, done, budget))
        # They take turns in going first, so that a node's drift favours neither.
        in_order = [trial for place, pair in enumerate(pairs) for trial in (pair[::-1] if place % 2 else pair)]
        if missing := [trial for trial in in_order if trial not in done]:
            return missing if budget.covers(missing) else Conclusion(leader, gain=gain, ran_out=gain is None)
        new, old = ([statistics.geometric_mean(done[pair[side]].scores) for pair in pairs] for side in (0, 1))
        gain = ratio_interval(new, old, confidence, paired=True)
        if gain.low > 1 or gain.value <= 1:
            break
    return Conclusion(leader, is_winner=bool(gain and gain.low > 1), gain=gain)


def next_step(race: Race, results: Sequence[TrialResult]) -> list[ServerTrial] | Conclusion:
    """The trials may run side by side, but those of one pair on one node."""
    done = {result.trial: result for result in results}
    failed = {result.trial.candidate for result in results if result.failure}
    budget = _Budget(race, results)
    alive = [candidate for candidate in race.candidates if candidate not in failed]
    counted: list[TrialResult] = []
    is_cut_short = False
    for each in ROUNDS:
        is_first = each == ROUNDS[0]
        trials = [ServerTrial(candidate, each.name, each.measurements) for candidate in alive[: each.at_most]]
        if len(trials) < 2 and not is_first:
            break
        missing = [trial for trial in trials if trial not in done]
        if affordable := budget.share_of(missing):
            return affordable
        measured = [done[trial] for trial in trials if trial in done]
        is_cut_short = is_cut_short or (is_first and len(measured) < 2 and bool(missing))
        if not measured:
            break
        counted += measured
        tunes = is_first and bool(race.to_tune)
        alive = _could_be_best(counted, [result.trial.candidate for result in measured], race.to_tune if tunes else ())
        if tunes:
            finalists = dict.fromkeys([*alive[: ROUNDS[1].at_most], race.present])
            tunings = [ServerTrial(candidate, TUNE) for candidate in finalists if candidate in race.to_tune]
            if missing := [trial for trial in tunings if trial not in done and trial.candidate not in failed]:
                return missing if budget.covers([]) else Conclusion(alive[0], ran_out=True)
            counted = []  # they were of another image
    leader = alive[0] if alive and ServerTrial(alive[0], ROUNDS[0].name, ROUNDS[0].measurements) in done else None
    if is_cut_short or leader is None or leader == race.present:
        return Conclusion(leader, ran_out=is_cut_short)
    return _confirm(race, leader, done, budget)
