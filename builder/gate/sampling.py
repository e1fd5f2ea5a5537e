"""`sampling`: sampled tokens follow the target's distribution, at their temperature and top_p.

Line up a position's tokens from the likeliest down, each as wide as its probability. A token's quantile is where its
middle lies, from 0 to 1. Rightly drawn tokens have a mean quantile of one half, whatever the model and the text.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from builder.gate.agreement import SIGNIFICANCE, LogprobNoise
from builder.gate.open_ended import SAMPLINGS, OpenEndedReply
from builder.runners.server.logprobs import Sampling, ScoredToken
from builder.support.statistics import binomial_tail
from builder.support.verdicts import Check

_DEVIATIONS = statistics.NormalDist().inv_cdf(1 - SIGNIFICANCE / 2)
_UNKNOWN_MASS = 0.01  # a position is left out if the tokens beyond the top ones could change its distribution more
_BEYOND_TOP_P = 0.1  # a token this far outside top_p is not there through rounding
_NEARLY_GREEDY = 0.8
_TIES = 0.01  # the server and we may order equal logits differently


class Draw(NamedTuple):
    quantile: float
    variance: float  # of the quantile, if the token is drawn rightly
    top_quantile: float  # what the likeliest token would have
    is_outside: bool  # of top_p


class SamplingFit(NamedTuple):
    """How the tokens of one setting fit the target's distribution."""

    sampling: Sampling
    tokens: int
    quantile: float  # the mean
    lowest: float
    highest: float
    greedy_quantile: float  # what a server that always takes the top token would have
    outside: int
    outside_chance: float


def _draw(token: ScoredToken, sampling: Sampling) -> Draw | None:
    """None where the top tokens do not settle the distribution. That does not depend on which token was drawn."""
    ranked = sorted(token.top, key=lambda other: -token.top[other])
    probabilities = [math.exp(token.top[other]) for other in ranked]
    power = 1 / sampling.temperature
    weights = [probability**power for probability in probabilities]
    # The weight of all other tokens: exact at temperature 1, and below that a bound.
    rest = max(1 - sum(probabilities), 0) * probabilities[-1] ** (power - 1)
    total = sum(weights) + rest
    is_exact = sampling.temperature == 1 and sum(weights) / total > sampling.top_p + _BEYOND_TOP_P
    if not is_exact and rest / total > _UNKNOWN_MASS:
        return None

    mass_before: dict[int, float] = {}
    kept: dict[int, float] = {}
    mass = 0.0
    for other, weight in zip(ranked, weights, strict=True):
        mass_before[other] = mass
        if mass <= sampling.top_p:
            kept[other] = weight / total
        mass += weight / total
    kept_mass = sum(kept.values())
    quantiles = {other: (mass_before[other] + share / 2) / kept_mass for other, share in kept.items()}
    return Draw(
        quantile=quantiles.get(token.token, 1.0),
        variance=sum(kept[other] / kept_mass * (quantile - 0.5) ** 2 for other, quantile in quantiles.items()),
        top_quantile=quantiles[ranked[0]],
        is_outside=mass_before.get(token.token, mass) > sampling.top_p + _BEYOND_TOP_P,
    )


def measure_fit(replies: Sequence[OpenEndedReply], sampling: Sampling, noise: LogprobNoise) -> SamplingFit | None:
    tokens = [token for reply in replies if reply.request.sampling == sampling for token in reply.scored]
    draws = [draw for token in tokens if (draw := _draw(token, sampling))]
    if not draws:
        return None
    margin = _DEVIATIONS * math.sqrt(sum(draw.variance for draw in draws)) / len(draws)
    # Noise moves about as much probability as it moves top tokens, and moves it toward what we score as less likely.
    moved = noise.disagreement + _TIES
    outside = sum(draw.is_outside for draw in draws)
    return SamplingFit(
        sampling,
        tokens=len(draws),
        quantile=statistics.fmean(draw.quantile for draw in draws),
        lowest=0.5 - margin - _TIES,
        highest=0.5 + margin + moved / 2,
        greedy_quantile=statistics.fmean(draw.top_quantile for draw in draws),
        outside=outside,
        outside_chance=binomial_tail(outside, len(draws), min(moved, 1)),
    )


def _described(fit: SamplingFit) -> str:
    allowed = f"{fit.lowest:.3f} to {fit.highest:.3f}"
    return f"at {fit.sampling}, {fit.tokens} tokens have a mean quantile of {fit.quantile:.3f} (allowed: {allowed})"


def _fault(fit: SamplingFit) -> str | None:
    if fit.outside_chance < SIGNIFICANCE:
        return f"at {fit.sampling}, {fit.outside} of {fit.tokens} tokens lie outside top_p"
    if fit.quantile > fit.highest:
        return f"{_described(fit)}: unlikely tokens come too often"
    if fit.quantile >= fit.lowest:
        return None
    if 0.5 - fit.quantile > _NEARLY_GREEDY * (0.5 - fit.greedy_quantile):
        return f"{_described(fit)}: the server takes the top token, as if the request were greedy"
    return f"{_described(fit)}: likely tokens come too often"


def check_sampling(name: str, replies: Sequence[OpenEndedReply], noise: LogprobNoise) -> Check:
    if reason := noise.why_too_high():
        return Check(name, "not-run", reason)
    fits = [fit for sampling in SAMPLINGS if (fit := measure_fit(replies, sampling, noise))]
    if faults := [fault for fit in fits if (fault := _fault(fit))]:
        return Check(name, "fail", "; ".join(faults))
    # Under noise, the token that a greedy server takes is not always the one that we score first.
    would_show_greedy = any(fit.greedy_quantile + noise.disagreement / 2 < fit.lowest for fit in fits)
    if len(fits) < len(SAMPLINGS) or not would_show_greedy:
        return Check(
            name, "not-run", "these replies are too predictable, or too noisy, to show a server that is greedy"
        )
    return Check(name, "pass", "; ".join(map(_described, fits)))
