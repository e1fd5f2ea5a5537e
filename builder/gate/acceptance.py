"""`accepts`: drafts are accepted at every depth, and rejected at every depth."""

import statistics
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from builder.gate.agreement import SIGNIFICANCE
from builder.gate.open_ended import OpenEndedReply
from builder.recipe.manifest import GATED_DEPTH, Limits
from builder.runners.server.client import Reply
from builder.runners.server.logprobs import GREEDY
from builder.support.verdicts import Check

# Of the steps that accept four drafts, GLM-5.2 has a fifth accepted in 28% (vllm-project/recipes PR 561).
_DEEPER_SHARE = 0.07
_ENOUGH_STEPS = 50
_FIRST_REJECTED_SHARE = 0.05  # GLM-5.2 rejects 6% of first drafts on GSM8K, which is easier than our prompts


def _steps_reaching(histograms: Iterable[Sequence[int]], depth: int) -> list[int]:
    """For 0 to `depth`, the steps that accepted so many drafts or more."""
    counts = list(map(sum, zip_longest(*histograms, fillvalue=0)))
    return [sum(counts[drafts:]) for drafts in range(depth + 1)]


def _never_rejected(reached: Sequence[int]) -> str | None:
    """A deeper draft may be rejected less often than the one before it, but hardly under half as often."""
    least_share = _FIRST_REJECTED_SHARE
    for position in range(1, len(reached)):
        tried = reached[position - 1]
        rejected = tried - reached[position]
        if rejected:
            least_share = rejected / tried / 2
        elif tried >= _ENOUGH_STEPS and (1 - least_share) ** tried < SIGNIFICANCE:
            return f"draft {position} was never rejected, in {tried} steps on open-ended prompts, so it is not verified"
    return None


def check_accepts(
    name: str, replies: Sequence[Reply], open_ended: Sequence[OpenEndedReply], depth: int, limits: Limits
) -> Check:
    """`replies` are to prompts that are easy to predict."""
    steps = [reply.meta.get("spec_verify_ct") or 0 for reply in replies]
    if not all(steps):
        return Check(name, "fail", "the replies report no verification step, so nothing was speculated")
    lengths = [reply.tokens / count for reply, count in zip(replies, steps, strict=True)]
    mean = f"accept length {statistics.fmean(lengths):.2f}"
    histograms = [
        reply.meta.get("spec_correct_drafts_histogram") or reply.meta.get("spec_accept_histogram") or ()
        for reply in replies
    ]
    if not any(histograms):
        return _by_length(name, sum(reply.tokens - 1 for reply in replies) / sum(steps), depth, limits, mean)

    reached = _steps_reaching(histograms, depth)
    deep = min(depth, GATED_DEPTH)
    detail = f"{mean}; {reached[deep]} of {sum(steps)} steps had {deep} or more drafts accepted"
    if reached[deep] < limits.deep_acceptance * sum(steps):
        return Check(name, "fail", f"{detail}; {limits.deep_acceptance:.1%} must")
    for position in range(deep + 1, depth + 1):
        before = reached[position - 1]
        here = reached[position]
        if before >= _ENOUGH_STEPS and here < _DEEPER_SHARE * before:
            share = f"draft {position} was accepted in {here} of the {before} steps that got so far"
            return Check(name, "fail", f"{mean}; {share}; {_DEEPER_SHARE:.0%} must")

    greedy = [reply.completion.accepted_drafts for reply in open_ended if reply.request.sampling == GREEDY]
    if not greedy:
        return Check(name, "not-run", f"{detail}; no open-ended prompt was sent, so rejections were not counted")
    reached = _steps_reaching(greedy, depth)
    if fault := _never_rejected(reached):
        return Check(name, "fail", f"{mean}; {fault}")
    rejected = ", ".join(str(reached[position] - reached[position + 1]) for position in range(depth))
    return Check(name, "pass", f"{detail}; open-ended prompts had {rejected} rejections at depths 1 to {depth}")


def _by_length(name: str, tokens_a_step: float, depth: int, limits: Limits, mean: str) -> Check:
    """A step that stops short of draft N gives at most N tokens, so the mean sets a floor under the deep share."""
    deep = min(depth, GATED_DEPTH)
    if (tokens_a_step - deep) / (depth + 1 - deep) >= limits.deep_acceptance:
        return Check(name, "pass", f"{mean}, which only steps with {deep} or more drafts accepted can give")
    if tokens_a_step < 1.1:
        return Check(name, "fail", mean)
    return Check(name, "not-run", f"{mean}, and this sglang reports no histogram that could show step {deep}")
