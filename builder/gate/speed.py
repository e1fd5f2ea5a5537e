"""The checks on a server's pace: its steps, and its speed beside another's."""

import statistics
from collections.abc import Sequence

from builder.recipe.manifest import Limits
from builder.runners.server.client import Reply
from builder.support.statistics import percentile, ratio_interval
from builder.support.verdicts import Check, judged

SPEED_CONFIDENCE = 0.999
SPEED_TOLERANCE = 0.03
# To pass, a server must also be shown to have this share of the other's speed, at this confidence.
_SURE_CONFIDENCE = 0.95
_SURE_SHARE = 0.7
_ERRATIC_FACTOR = 2
_ERRATIC_SHARE = 1 / 8
_NOT_STREAMED = "the replies came in one piece, so their steps cannot be timed"


def step_times(replies: Sequence[Reply]) -> list[float]:
    """Seconds a step in each reply; none at all if one was not streamed."""
    times = [reply.decode_seconds / (reply.meta.get("spec_verify_ct") or reply.tokens) for reply in replies]
    return times if all(times) else []


def check_step_time(name: str, replies: Sequence[Reply], limits: Limits) -> Check:
    if not (times := step_times(replies)):
        return Check(name, "not-run", _NOT_STREAMED)
    seconds = statistics.median(times)
    detail = f"{seconds * 1000:.1f} ms a step; the limit is {limits.max_step_seconds * 1000:g} ms"
    return judged(name, seconds <= limits.max_step_seconds, detail)


def check_steady(name: str, replies: Sequence[Reply]) -> Check:
    times = step_times(replies)
    if not (usual := percentile(times, 25)):
        return Check(name, "not-run", _NOT_STREAMED)
    slow = sum(seconds > _ERRATIC_FACTOR * usual for seconds in times)
    detail = f"{slow} of {len(times)} replies took over {_ERRATIC_FACTOR} times the usual {usual * 1000:.1f} ms a step"
    is_steady = slow <= _ERRATIC_SHARE * len(times)
    return judged(name, is_steady, detail if is_steady else f"erratic: {detail}")


def check_not_slower(name: str, ours: Sequence[Reply], theirs: Sequence[Reply], other_name: str) -> Check:
    """The two servers got the same prompts in the same order."""
    pairs = [(one.decode_rate or 0, other.decode_rate or 0) for one, other in zip(ours, theirs, strict=False)]
    if len(pairs) < 2 or not all(map(all, pairs)):
        return Check(name, "not-run", f"it needs streamed replies from this server and from a {other_name} one")
    new, old = zip(*pairs, strict=True)
    ratio = ratio_interval(new, old, SPEED_CONFIDENCE, paired=True)
    rates = f"{statistics.geometric_mean(new):.1f} against {statistics.geometric_mean(old):.1f} tok/s"
    detail = f"{rates}: {ratio.value:.2f}x ({ratio.low:.2f} to {ratio.high:.2f} at {SPEED_CONFIDENCE:.1%})"
    if ratio.high < 1 - SPEED_TOLERANCE:
        return Check(name, "fail", detail)
    if ratio_interval(new, old, _SURE_CONFIDENCE, paired=True).low < _SURE_SHARE:
        return Check(name, "not-run", f"too noisy to rule out a loss of {1 - _SURE_SHARE:.0%}: {detail}")
    return Check(name, "pass", detail)
