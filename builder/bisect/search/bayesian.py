"""Bayesian bisection: keep each step's chance of being the change, and try where the outcome is least certain."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from builder.bisect.search.graph import Graph, members
from builder.bisect.search.noise import Noise, Tally, entropy
from builder.bisect.search.skips import chance_to_run

OLDER_END = -1
_NEGLIGIBLE = 1e-9
_MOST_LOPSIDED = 4
_WORTH_A_TRY = 0.5  # a first parent that is likelier to be skipped than to run does not hold the search back
_SETTLED_MAINLINE = 0.05  # under noise, how little doubt may remain on the first parents before a branch is entered


@dataclass(frozen=True)
class ChangeLocation:
    steps: tuple[int, ...]  # one; those that the trials cannot tell apart; or none, if the ends proved alike after all
    confidence: float
    is_settled: bool


class Search:
    """With `fixes`, the older end has the fault, and the step that removes it is sought."""

    def __init__(self, graph: Graph, noise: Noise, good: Tally, bad: Tally, error: float, fixes: bool = False) -> None:
        self._graph = graph
        self._noise = noise
        self._error = error
        self._fixes = fixes
        self._ends = [good, bad]
        self._tallies: dict[int, Tally] = {}
        self._skips: Counter[int] = Counter()
        self._cells = [graph.contains[graph.last]]  # steps that the trials so far cannot tell apart
        self._chances = [1.0]

    def record(self, step: int, value: float | None) -> None:
        """None is a trial that was skipped."""
        if value is None:
            self._skips[step] += 1
            return
        own = Tally.of([self._noise.score(value)])
        if step in (OLDER_END, self._graph.last):
            has_fault = (step != OLDER_END) != self._fixes
            self._ends[has_fault] = self._ends[has_fault].plus(own)
        else:
            self._tallies[step] = self._tallies.get(step, Tally()).plus(own)
            inside = self._graph.contains[step]
            self._cells = [part for cell in self._cells for part in (cell & inside, cell & ~inside) if part]
        logs = [self._noise.log_likelihood(*self.sides(cell)) + math.log(cell.bit_count()) for cell in self._cells]
        best = max(logs)
        weights = [math.exp(log - best) for log in logs]
        total = sum(weights)
        self._chances = [weight / total for weight in weights]

    def sides(self, cell: int) -> tuple[Tally, Tally]:
        """The trials without the fault and with it, if the change is in this cell."""
        sides = list(self._ends)
        for step, own in self._tallies.items():
            has_fault = bool(self._graph.contains[step] & cell) != self._fixes
            sides[has_fault] = sides[has_fault].plus(own)
        return sides[0], sides[1]

    def _is_blocked(self, step: int) -> bool:
        return step in self._skips and self._skips[step] > self._tallies.get(step, Tally()).size

    def _likeliest(self) -> list[tuple[float, int]]:
        return sorted(zip(self._chances, self._cells, strict=True), reverse=True)

    def _neglected_end(self) -> list[int]:
        """When the change is near an end, nearly all trials fall on one side, and the other's level stays vague."""
        good, bad = (side.size for side in self.sides(self._likeliest()[0][1]))
        if self._noise.is_exact or max(good, bad) <= _MOST_LOPSIDED * min(good, bad):
            return []
        end = OLDER_END if (good < bad) != self._fixes else self._graph.last
        return [] if self._skips[end] > min(good, bad) else [end]

    def result(self) -> ChangeLocation:
        if not self._noise.is_exact and self._noise.compare_ends(self._ends[0], self._ends[1], self._error) in (
            "same",
            "reversed",
        ):
            return ChangeLocation((), 0.0, True)
        chance = 0.0
        steps = 0
        cells = 0
        for own, cell in self._likeliest():
            chance = chance + own
            steps = steps | cell
            cells = cells + 1
            if chance >= 1 - self._error:
                break
        contains = self._graph.contains
        is_settled = cells == 1 and all(
            contains[step] & steps == steps or self._is_blocked(step) for step in members(steps)
        )
        return ChangeLocation(tuple(members(steps)), chance, is_settled)

    def has_contradictions(self) -> bool:
        """For an exact test: whether some trial is on the wrong side of the likeliest change."""
        good, bad = self.sides(self._likeliest()[0][1])
        return good.total > 0 or bad.total < bad.size

    def trials_left(self) -> int:
        """An estimate."""
        pairs = self._likeliest()
        bits = entropy(*self._chances) + sum(chance * math.log2(cell.bit_count()) for chance, cell in pairs)
        if not self._noise.is_exact:
            chance, cell = pairs[0]
            bits += max(math.log2(max(1 - chance / cell.bit_count(), _NEGLIGIBLE) / self._error), 0)
        return max(math.ceil(bits / max(self._noise.bits_a_trial(*self.sides(pairs[0][1])), 0.02) - 1e-9), 1)

    def next_steps(self, count: int) -> list[int]:
        """Up to `count` steps that cut the remaining doubt into equal parts; none once the search is over."""
        if self.result().is_settled:
            return []
        live = [(chance / cell.bit_count(), cell) for chance, cell in self._likeliest() if chance > _NEGLIGIBLE]
        shares = {}
        suspects = sum(cell for _, cell in live)
        for step in members(suspects) if self._noise.is_exact else range(self._graph.last):
            inside = self._graph.contains[step]
            share = sum([each * (inside & cell).bit_count() for each, cell in live])
            if 1e-6 < share < 1 - 1e-6 and not self._is_blocked(step):
                shares[step] = share
        skipped = self._skips.keys() - {OLDER_END, self._graph.last}
        runs = chance_to_run(self._graph, self._tallies, list(filter(self._is_blocked, skipped)))
        chances = {step: runs(step) for step in shares}
        least = 0 if self._noise.is_exact else _SETTLED_MAINLINE
        mainline = {step: share for step, share in shares.items() if step in self._graph.mainline}
        if any(least < share < 1 - least and chances[step] > _WORTH_A_TRY for step, share in mainline.items()):
            shares = mainline
        ends = self._neglected_end() if shares else []
        return [*ends, *_spread(shares, chances, count - len(ends), may_repeat=not self._noise.is_exact)]


def _spread(shares: dict[int, float], chances: Mapping[int, float], count: int, *, may_repeat: bool) -> list[int]:
    chosen: list[int] = []
    while shares and len(chosen) < count:
        aim = (len(chosen) + 1) / (count + 1)
        worth = {step: _closeness(share, aim) * chances[step] for step, share in shares.items()}
        chosen.append(max(worth, key=worth.__getitem__))
        if not may_repeat:
            del shares[chosen[-1]]
    return chosen


def _closeness(share: float, aim: float) -> float:
    """One at the aim, falling to zero at either end as a trial's information does."""
    half = min(share / aim, (1 - share) / (1 - aim)) / 2
    return entropy(half, 1 - half)
