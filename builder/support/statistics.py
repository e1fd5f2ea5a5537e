"""Confidence intervals for a few noisy measurements."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float


def _t_within(t: float, freedom: int) -> float:
    """P(|T| < t) for Student's t, by its finite series."""
    angle = math.atan(t / math.sqrt(freedom))
    term = math.cos(angle) if freedom % 2 else 1.0
    total = 0.0
    for k in range(2 + freedom % 2, freedom + 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (k - 1) / k
    return (angle + math.sin(angle) * total) * 2 / math.pi if freedom % 2 else math.sin(angle) * total


def t_quantile(confidence: float, freedom: int) -> float:
    low = 0.0
    high = 1e6
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _t_within(middle, min(freedom, 500)) < confidence else (low, middle)
    return high


def ratio_interval(new: Sequence[float], old: Sequence[float], confidence: float, *, paired: bool = False) -> Interval:
    """The ratio of geometric means, new over old. It needs two positive samples of each."""
    logs = [list(map(math.log, samples)) for samples in (new, old)]
    if paired:
        logs = [[a - b for a, b in zip(*logs, strict=True)]]
    middle = statistics.fmean(logs[0]) - (0 if paired else statistics.fmean(logs[1]))
    errors = [statistics.variance(samples) / len(samples) for samples in logs]
    spread = sum(error**2 / (len(samples) - 1) for error, samples in zip(errors, logs, strict=True))
    freedom = max(int(sum(errors) ** 2 / spread + 1e-9), 1) if spread else 1  # Welch's
    margin = min(t_quantile(confidence, freedom) * math.sqrt(sum(errors)), 50)
    return Interval(math.exp(middle), math.exp(middle - margin), math.exp(middle + margin))


def mean_interval(samples: Sequence[float], confidence: float) -> Interval:
    middle = statistics.fmean(samples)
    margin = t_quantile(confidence, len(samples) - 1) * statistics.stdev(samples) / math.sqrt(len(samples))
    return Interval(middle, middle - margin, middle + margin)


def difference_interval(new: float, new_error: float, old: float, old_error: float, confidence: float) -> Interval:
    margin = statistics.NormalDist().inv_cdf((1 + confidence) / 2) * math.hypot(new_error, old_error)
    return Interval(new - old, new - old - margin, new - old + margin)


def paired_shares_interval(groups: Sequence[Sequence[float]], confidence: float) -> Interval:
    """For the mean over groups of their mean difference, where each difference is from -1 to 1.

    As Bonett and Price do, one question is added that got better and one that got worse. Without them, a few answers
    that all agree would prove that there is no difference.
    """
    padded = [[*group, 1, -1] for group in groups]
    error = math.sqrt(sum(statistics.pvariance(group) / len(group) for group in padded)) / len(groups)
    middle, value = (statistics.fmean(map(statistics.fmean, each)) for each in (padded, groups))
    margin = statistics.NormalDist().inv_cdf((1 + confidence) / 2) * error
    return Interval(value, max(min(middle - margin, value), -1), min(max(middle + margin, value), 1))


def binomial_tail(successes: int, trials: int, probability: float) -> float:
    """The chance of so many successes or more."""
    if successes == 0 or probability == 1:
        return 1.0

    def log_chance(count: int) -> float:
        ways = math.lgamma(trials + 1) - math.lgamma(count + 1) - math.lgamma(trials - count + 1)
        return ways + count * math.log(probability) + (trials - count) * math.log1p(-probability)

    return sum(math.exp(log_chance(count)) for count in range(successes, trials + 1))


def percentile(values: Sequence[float], percent: float) -> float | None:
    if not values:
        return None
    ordered = sorted(values)
    place = (len(values) - 1) * percent / 100
    below = ordered[math.floor(place)]
    above = ordered[math.ceil(place)]
    return below + (above - below) * (place % 1)
