"""Searches over made-up servers, whose true speeds are known."""

import itertools
import math
import random
from typing import NamedTuple

from builder.search.rounds import CHECK, CHECK_STARTS, ROUNDS, Conclusion, Race, TrialResult, next_step

START_SECONDS = 300
MEASUREMENT_SECONDS = 60
NOISE = 0.05
# A grid starts each candidate once, and measures it as long as the search may measure a finalist.
GRID_MEASUREMENTS = sum(each.measurements for each in ROUNDS)


def layouts_depths_and_flags(chance):
    """4 x 3 x 2. A layout matters most, a depth less, a flag little, and each combination has a part of its own."""
    effects = [[chance.gauss(0, spread) for _ in range(count)] for count, spread in ((4, 0.15), (3, 0.08), (2, 0.03))]
    return [math.exp(sum(parts) + chance.gauss(0, 0.02)) for parts in itertools.product(*effects)]


def spread_evenly(chance, count=24):
    """All within 30% of each other, so that the best has close rivals."""
    return [chance.uniform(0.7, 1) for _ in range(count)]


def all_alike(chance):
    return [1.0] * 24


class Searched(NamedTuple):
    speeds: dict
    conclusion: Conclusion
    results: list

    @property
    def seconds(self):
        return sum(result.seconds for result in self.results)

    def share_of_a_grid(self, measurements=GRID_MEASUREMENTS):
        return self.seconds / (len(self.speeds) * (START_SECONDS + measurements * MEASUREMENT_SECONDS))

    def is_near_the_best(self, candidate):
        return self.speeds[candidate] >= 0.98 * max(self.speeds.values())

    @property
    def chosen(self):
        return self.conclusion.leader if self.conclusion.is_winner else "0"


def searched(speeds_of, seed, start_noise=0.0, wrong=(), **race):
    """Candidate "0" is the present profile."""
    chance = random.Random(seed)
    speeds = {str(place): speed for place, speed in enumerate(speeds_of(chance))}
    results = []
    while not isinstance(step := next_step(Race(list(speeds), "0", **race), results), Conclusion):
        for trial in step:
            if trial.stage == CHECK:
                seconds = CHECK_STARTS * (START_SECONDS + MEASUREMENT_SECONDS)
                results.append(
                    TrialResult(trial, seconds=seconds, failure="wrong" if trial.candidate in wrong else None)
                )
                continue
            level = speeds[trial.candidate] * chance.lognormvariate(0, start_noise)
            scores = tuple(level * chance.lognormvariate(0, NOISE) for _ in range(trial.measurements))
            results.append(TrialResult(trial, scores, START_SECONDS + len(scores) * MEASUREMENT_SECONDS, START_SECONDS))
    return Searched(speeds, step, results)
