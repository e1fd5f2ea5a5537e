"""The two loops of a bisection, over any way of running trials."""

from collections.abc import Callable, Sequence

from builder.bisect.search.bayesian import ChangeLocation, Search
from builder.bisect.search.noise import Ends, Noise, tally

Measure = Callable[[Sequence[int]], Sequence[float | None]]  # one round: a value for each step, or None for a skip
GOOD_END = 0
BAD_END = 1
_MOST_END_TRIALS_A_ROUND = 8


class EndSkipped(Exception):
    def __init__(self, end: int) -> None:
        self.end = end


def compare_ends(noise: Noise, error: float, workers: int, measure: Measure) -> Ends:
    values: tuple[list[float], list[float]] = ([], [])
    skips = [0, 0]
    while True:
        ends = [GOOD_END, BAD_END] * (1 if noise.is_exact else max(min(workers, _MOST_END_TRIALS_A_ROUND) // 2, 1))
        for end, value in zip(ends, measure(ends), strict=True):
            if value is None:
                skips[end] += 1
            else:
                values[end].append(value)
        for end in (GOOD_END, BAD_END):
            if skips[end] > len(values[end]):
                raise EndSkipped(end)
        if verdict := noise.compare_ends(tally(noise, values[GOOD_END]), tally(noise, values[BAD_END]), error):
            return verdict


def locate(search: Search, workers: int, measure: Measure) -> ChangeLocation:
    while steps := search.next_steps(workers):
        for step, value in zip(steps, measure(steps), strict=True):
            search.record(step, value)
    return search.result()
