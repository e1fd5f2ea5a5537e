"""What a set of trials says, for an exact test, a flaky one and a metric.

A trial's value is 0 for a pass and 1 for a failure, or the metric as it was measured.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal, NamedTuple, Protocol

from builder.support.statistics import Interval, t_quantile

Ends = Literal["differ", "same", "reversed"]
MAX_TRIALS_AN_END = 40
_NORMAL = NormalDist()


class Tally(NamedTuple):
    size: int = 0
    total: float = 0.0
    squares: float = 0.0

    @classmethod
    def of(cls, scores: Iterable[float]) -> "Tally":
        values = list(scores)
        return cls(len(values), sum(values), sum(value * value for value in values))

    def plus(self, other: "Tally") -> "Tally":
        return Tally(self.size + other.size, self.total + other.total, self.squares + other.squares)

    @property
    def mean(self) -> float:
        return self.total / self.size

    @property
    def scatter(self) -> float:
        return max(self.squares - self.total * self.mean, 0.0)


class Noise(Protocol):
    @property
    def is_exact(self) -> bool: ...

    def score(self, value: float) -> float:
        """The value on a scale where more is worse."""

    def compare_ends(self, good: Tally, bad: Tally, error: float) -> Ends | None:
        """None while more trials are needed. It stays valid when asked after every trial."""

    def log_likelihood(self, good: Tally, bad: Tally) -> float:
        """Of this division of all trials into those without the fault and those with it, up to a constant."""

    def bits_a_trial(self, good: Tally, bad: Tally) -> float:
        """About how much one more trial tells."""


def tally(noise: Noise, values: Sequence[float]) -> Tally:
    return Tally.of(map(noise.score, values))


def entropy(*shares: float) -> float:
    return -sum(share * math.log2(share) for share in shares if share > 0)


def _log_chance_below(z: float) -> float:
    return math.log(max(_NORMAL.cdf(z), 1e-300))


class Exact:
    is_exact = True

    def score(self, value: float) -> float:
        return value

    def compare_ends(self, good: Tally, bad: Tally, error: float) -> Ends | None:
        if good.mean == bad.mean:
            return "same"
        if bad.mean:
            return "differ"
        return "reversed"

    def log_likelihood(self, good: Tally, bad: Tally) -> float:
        # Parallel trials can contradict each other. The weights then settle on one true pass-to-fail step.
        return -1e7 * good.total - 1e3 * (bad.size - bad.total)

    def bits_a_trial(self, good: Tally, bad: Tally) -> float:
        return 1.0


@dataclass(frozen=True)
class Flaky:
    """Each side fails at its own unknown rate, under Jeffreys' prior."""

    least_change: float = 0.2  # of the failure rate
    is_exact = False

    def score(self, value: float) -> float:
        return value

    @staticmethod
    def _log_marginal(side: Tally) -> float:
        passes = side.size - side.total
        return (
            math.lgamma(side.total + 0.5) + math.lgamma(passes + 0.5) - math.lgamma(side.size + 1) - math.log(math.pi)
        )

    @staticmethod
    def _rate(side: Tally) -> float:
        return (side.total + 0.5) / (side.size + 1)

    def _gap(self, good: Tally, bad: Tally) -> tuple[float, float]:
        spread = sum(self._rate(side) * (1 - self._rate(side)) / (side.size + 2) for side in (good, bad))
        return self._rate(bad) - self._rate(good), math.sqrt(spread)

    def compare_ends(self, good: Tally, bad: Tally, error: float) -> Ends | None:
        gap, spread = self._gap(good, bad)
        if self._log_marginal(good) + self._log_marginal(bad) - self._log_marginal(good.plus(bad)) >= -math.log(error):
            return "differ" if gap > 0 else "reversed"
        is_small = abs(gap) + _NORMAL.inv_cdf(1 - error / 10) * spread < self.least_change
        return "same" if is_small or min(good.size, bad.size) >= MAX_TRIALS_AN_END else None

    def log_likelihood(self, good: Tally, bad: Tally) -> float:
        gap, spread = self._gap(good, bad)
        return self._log_marginal(good) + self._log_marginal(bad) + _log_chance_below(gap / spread)

    def bits_a_trial(self, good: Tally, bad: Tally) -> float:
        low = self._rate(good)
        high = self._rate(bad)
        middle = (low + high) / 2
        return entropy(middle, 1 - middle) - (entropy(low, 1 - low) + entropy(high, 1 - high)) / 2


@dataclass(frozen=True)
class Metric:
    """Two unknown levels under one unknown relative noise: normal, on the logarithm."""

    lower_is_better: bool = False
    least_change: float = 0.05
    is_exact = False

    _EFFECT_VARIANCES = (1.0, 4.0, 25.0, 2500.0)  # the prior on the change, in units of the noise
    _LEAST_SCATTER = 1e-10  # a metric may repeat exactly

    def score(self, value: float) -> float:
        return math.log(value) if self.lower_is_better else -math.log(value)

    def _gap(self, good: Tally, bad: Tally) -> tuple[float, float]:
        variance = (good.scatter + bad.scatter + self._LEAST_SCATTER) / max(good.size + bad.size - 2, 1)
        return bad.mean - good.mean, math.sqrt(variance * (1 / good.size + 1 / bad.size))

    def ratio(self, good: Tally, bad: Tally, confidence: float) -> Interval:
        """The bad side's level over the good side's."""
        gap, spread = self._gap(good, bad)
        margin = min(t_quantile(confidence, max(good.size + bad.size - 2, 1)) * spread, 50)
        middle = gap if self.lower_is_better else -gap
        return Interval(math.exp(middle), math.exp(middle - margin), math.exp(middle + margin))

    def compare_ends(self, good: Tally, bad: Tally, error: float) -> Ends | None:
        size = good.size + bad.size
        if min(good.size, bad.size) < 2:
            return None
        gap, spread = self._gap(good, bad)
        weight = good.size * bad.size / size
        within = good.scatter + bad.scatter + self._LEAST_SCATTER
        between = weight * gap * gap
        # The Bayes factor of a t test. Without a change, the chance that it ever reaches 1/error is at most error.
        factor = sum(
            ((within + between) / (within + between / (1 + weight * prior))) ** ((size - 1) / 2)
            / math.sqrt(1 + weight * prior)
            for prior in self._EFFECT_VARIANCES
        ) / len(self._EFFECT_VARIANCES)
        if factor >= 1 / error:
            return "differ" if gap > 0 else "reversed"
        is_small = abs(gap) + t_quantile(1 - error, size - 2) * spread < math.log1p(self.least_change)
        return "same" if (is_small and size >= 6) or min(good.size, bad.size) >= MAX_TRIALS_AN_END else None

    def log_likelihood(self, good: Tally, bad: Tally) -> float:
        gap, spread = self._gap(good, bad)
        fit = (good.size + bad.size - 2) * math.log(good.scatter + bad.scatter + self._LEAST_SCATTER)
        return -(fit + math.log(good.size * bad.size)) / 2 + _log_chance_below(gap / spread)

    def bits_a_trial(self, good: Tally, bad: Tally) -> float:
        gap, spread = self._gap(good, bad)
        effect = gap / spread * math.sqrt(1 / good.size + 1 / bad.size)
        return min(math.log2(1 + effect * effect / 4) / 2, 1.0)
