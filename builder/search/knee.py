"""Measuring the most tokens a second under a limit on latency, by stepping the rate of requests across that limit."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Point = Mapping[str, Any]  # one rate of `bench`'s sweep
_FIRST_STEP = 1.25
_STEP = 1.15
_LARGEST_STEP = 3
_WIDEST_GAP = 1.3  # over a wider one, latency bends too much to be interpolated
_RUNS_FOR_EACH = 3  # at most
_AT_MOST_OVER = 4  # how far over the limit a run counts, and so one in which requests failed


class LatencyLimit(NamedTuple):
    ttft: float  # seconds, at the 95th percentile
    inter_token: float | None = None

    def share_used_by(self, point: Point) -> float:
        """Over 1 where the run misses the limit."""
        if point["success_rate"] < 1:
            return _AT_MOST_OVER
        shares = [point["ttft"]["p95"] / self.ttft]
        if self.inter_token:
            shares.append((point["inter_token"]["p95"] or 0) / self.inter_token)
        return min(max(*shares, 1e-6), _AT_MOST_OVER)

    def is_met_by(self, point: Point) -> bool:
        return self.share_used_by(point) <= 1


class Knee(NamedTuple):
    tokens_per_second: float
    rate: float


def _between(met: Point, missed: Point, limit: LatencyLimit) -> Knee:
    """Where latency reaches the limit. An overloaded server may give less than the one that kept up."""
    below, above = (math.log(limit.share_used_by(point)) for point in (met, missed))
    part = -below / (above - below)
    more = max(missed["tokens_per_second"] - met["tokens_per_second"], 0)
    return Knee(met["tokens_per_second"] + part * more, met["rate"] + part * (missed["rate"] - met["rate"]))


def _bracket(
    run: Callable[[float], Point], limit: LatencyLimit, rate: float, rates: tuple[float, float]
) -> tuple[Point | None, Point | None]:
    """The runs just below and just above the limit, by steps that grow and then by bisection."""
    met: Point | None = None
    missed: Point | None = None
    step = _FIRST_STEP
    while True:
        point = run(rate := min(max(rate, rates[0]), rates[1]))
        if limit.is_met_by(point):
            met = point
        else:
            missed = point
        if met and missed:
            if missed["rate"] <= _WIDEST_GAP * met["rate"]:
                return met, missed
            rate = math.sqrt(met["rate"] * missed["rate"])
        elif rate == rates[1 if met else 0]:
            return met, missed
        else:
            rate = rate * step if met else rate / step
            step = min(step * step, _LARGEST_STEP)


def knees(
    run: Callable[[float], Point], limit: LatencyLimit, rate: float, count: int, rates: tuple[float, float]
) -> list[Knee]:
    """Up to `count`: one each time that two runs in a row lie on both sides of the limit.

    `rates` are the lowest and the highest that can be run. There are none if no run meets the limit.
    """
    met, missed = _bracket(run, limit, rate, rates)
    if met is None:
        return []
    if missed is None:
        return [Knee(met["tokens_per_second"], met["rate"])]
    found = [_between(met, missed, limit)]
    last = met
    for _ in range(_RUNS_FOR_EACH * (count - 1)):
        point = run(last["rate"] * _STEP if limit.is_met_by(last) else last["rate"] / _STEP)
        if limit.is_met_by(point) != limit.is_met_by(last):
            found.append(_between(point, last, limit) if limit.is_met_by(point) else _between(last, point, limit))
        if len(found) == count:
            break
        last = point
    return found
