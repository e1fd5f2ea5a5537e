"""`agrees-with-no-speculation`: each greedy token is one that the target model ranks first, but for rounding.

A token's gap is how far its logprob lies below the top token's when the server without speculation scores the reply.
Two healthy replies part ways at the first near tie, so their texts cannot be compared. Their gaps can.
"""

from collections.abc import Sequence
from typing import NamedTuple

from builder.gate.open_ended import OpenEndedReply
from builder.runners.server.logprobs import GREEDY, ScoredToken
from builder.support.statistics import binomial_tail, percentile
from builder.support.verdicts import Check

SIGNIFICANCE = 1e-4
# A bf16 logit from 32 to 64 moves in steps of 0.25, so a server with no noise at all may still be off by that.
_ROUNDING = 0.25
_HEADROOM = 2  # the kernels that verify are not those that decode, and may be noisier
_MOST_DISAGREEMENT = 0.25


class LogprobNoise(NamedTuple):
    """How far the server without speculation differs from itself, between decoding a reply and scoring it."""

    usual: float  # in nats, and exceeded by one token in a hundred
    largest: float
    gaps: Sequence[float]

    @property
    def gap_limit(self) -> float:
        return _HEADROOM * max(self.largest, _ROUNDING)

    @property
    def disagreement(self) -> float:
        """The share of its tokens that it does not rank first when it scores them."""
        return sum(gap > 0 for gap in self.gaps) / len(self.gaps)

    def why_too_high(self) -> str | None:
        if self.disagreement <= _MOST_DISAGREEMENT:
            return None
        return (
            f"the server without speculation cannot judge tokens: it ranks {self.disagreement:.0%} of its own "
            "greedy tokens below another when it scores them"
        )


class TokenGap(NamedTuple):
    nats: float
    position: int
    how: str  # the request was sent


class Agreement(NamedTuple):
    tokens: int
    largest: TokenGap
    over_the_limit: list[TokenGap]
    over_the_usual: int
    chance: float  # that noise gives so many gaps over the usual


def _gap(token: ScoredToken) -> float:
    return max(token.top.values()) - token.logprob


def _gaps(replies: Sequence[OpenEndedReply]) -> list[TokenGap]:
    return [
        TokenGap(_gap(token), position, reply.request.how)
        for reply in replies
        if reply.request.sampling == GREEDY
        for position, token in enumerate(reply.scored)
    ]


def _change_of_lead(decoded: ScoredToken, scored: ScoredToken) -> float:
    """How much the token's lead over the runner-up changed. A gap needs a change at least as large.

    Only a near tie shows noise as a gap, whereas every token shows it here.
    """
    rivals = [token for token in decoded.top if token != decoded.token and token in scored.top]
    if not rivals:
        return _gap(scored)
    lead_then = decoded.logprob - decoded.top[rivals[0]]
    lead_now = scored.logprob - scored.top[rivals[0]]
    return max(abs(lead_then - lead_now), _gap(scored))


def noise_of(plain: Sequence[OpenEndedReply]) -> LogprobNoise:
    """`plain` are the scored replies of the server without speculation."""
    changes = [
        _change_of_lead(decoded, scored)
        for reply in plain
        if reply.request.sampling == GREEDY
        for decoded, scored in zip(reply.completion.as_decoded, reply.scored, strict=True)
    ]
    usual = max(percentile(changes, 99) or 0, _ROUNDING)
    # The largest that was seen may be small by luck, so the tail is also carried on, to one token in a thousand.
    rare = usual * usual / max(percentile(changes, 90) or 0, _ROUNDING)
    return LogprobNoise(usual, max(*changes, rare), [gap.nats for gap in _gaps(plain)])


def measure_agreement(replies: Sequence[OpenEndedReply], noise: LogprobNoise) -> Agreement:
    gaps = _gaps(replies)
    ours = sum(gap.nats > noise.usual for gap in gaps)
    theirs = sum(nats > noise.usual for nats in noise.gaps)
    # More noise makes gaps both larger and more frequent, so the headroom counts twice.
    expected_ratio = _HEADROOM**2 * len(gaps) / len(noise.gaps)
    share = expected_ratio / (expected_ratio + 1)
    over_the_limit = [gap for gap in gaps if gap.nats > noise.gap_limit]
    return Agreement(len(gaps), max(gaps), over_the_limit, ours, binomial_tail(ours, ours + theirs, share))


def check_agreement(name: str, replies: Sequence[OpenEndedReply], noise: LogprobNoise) -> Check:
    found = measure_agreement(replies, noise)
    limit = f"the limit is {noise.gap_limit:.2f}, from the noise without speculation"
    if wrong := found.over_the_limit:
        where = ", ".join(dict.fromkeys(gap.how for gap in wrong))
        worst = f"the worst, token {found.largest.position} of its reply, lies {found.largest.nats:.2f} nats below it"
        return Check(
            name, "fail", f"{len(wrong)} of {found.tokens} tokens are not the target's ({where}); {worst}; {limit}"
        )
    # One outlier without speculation widens the limit, and then only the count can show a fault.
    if found.chance < SIGNIFICANCE:
        many = f"{found.over_the_usual} of {found.tokens} tokens lie over {noise.usual:.2f} nats below the target's"
        return Check(name, "fail", f"{many}, far more than without speculation")
    if reason := noise.why_too_high():
        return Check(name, "not-run", reason)
    return Check(
        name, "pass", f"{found.tokens} tokens lie at most {found.largest.nats:.2f} nats below the target's; {limit}"
    )
