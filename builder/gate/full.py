"""The full level's checks: what is asked of one server, and how two are compared."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from builder.gate import prompts
from builder.gate.report import Check, judged
from builder.serving.client import Reply, RequestFailed, Server, request_body
from builder.support.statistics import ratio_interval

GATED_DEPTH = 4
DECODE_TOKENS = 256
AGREEING_CHARACTERS, AGREEING_SHARE = 48, 0.75
SPEED_CONFIDENCE, SPEED_TOLERANCE = 0.999, 0.03


@dataclass(frozen=True)
class Limits:
    long_context_words: int = 8000
    # Upstream measured 9.8 ms between tokens at depth 3, and 963 ms with the kernel broken at depth 4.
    max_step_seconds: float = 0.25


@dataclass
class Observed:
    name: str
    checks: list[Check]
    decoded: list[Reply]  # one for each decoding prompt, or none if a request failed


def depth_of(server: Server) -> int:
    info = server.info()
    if not info.get("speculative_algorithm"):
        return 0
    # The schedulers' own values come first: adaptive speculation changes them while it runs.
    states = [state for state in info.get("internal_states") or () if state.get("speculative_num_steps") is not None]
    return min(int(state.get("speculative_num_steps") or 0) for state in states or [info])


def observe(name: str, server: Server, depths: Sequence[int], limits: Limits) -> Observed:
    """Examine a server that should run at one of these depths."""
    checks: list[Check] = []
    try:
        depth = depth_of(server)
        checks.append(
            judged(
                f"{name}/depth", depth in depths, f"it runs at depth {depth}; asked: {' or '.join(map(str, depths))}"
            )
        )
        if server.is_on_cpu():
            checks.append(Check(f"{name}/on-gpu", "not-run", "it runs on the CPU, which shows nothing about a GPU"))
        checks += _answers(name, server, limits)
        server.generate(request_body(prompts.DECODING[0], DECODE_TOKENS, to_the_end=True))  # first use compiles kernels
        decoded = [server.generate(request_body(prompt, DECODE_TOKENS, to_the_end=True)) for prompt in prompts.DECODING]
    except RequestFailed as error:
        return Observed(name, [*checks, Check(f"{name}/responds", "fail", error.message)], [])
    checks.append(
        judged(
            f"{name}/responds",
            all(reply.tokens == DECODE_TOKENS for reply in decoded),
            f"replies of {min(r.tokens for r in decoded)} tokens or more; asked: {DECODE_TOKENS}",
        )
    )
    if max(depths) >= GATED_DEPTH:
        checks.append(_accepts(name, decoded))
        if server.is_on_cpu():
            checks.append(Check(f"{name}/step-time", "not-run", "its limit is for a GPU"))
        else:
            checks.append(_step_time(name, decoded, limits))
    return Observed(name, checks, decoded)


def _answers(name: str, server: Server, limits: Limits) -> Iterator[Check]:
    groups = {"known-answers": prompts.KNOWN_ANSWERS, "long-context": [prompts.long_context(limits.long_context_words)]}
    for group, questions in groups.items():
        replies = [(server.generate(request_body(prompt, 16)), answer) for prompt, answer in questions]
        wrong = [
            f"expected {answer!r}, got {reply.text[:60]!r}"
            for reply, answer in replies
            if answer.lower() not in reply.text.lower()
        ]
        right = f"{len(replies)} of {len(replies)} right, at up to {max(r.meta.get('prompt_tokens', 0) for r, _ in replies)} tokens"
        yield judged(f"{name}/{group}", not wrong, "; ".join(wrong) or right)


def _accepts(name: str, decoded: list[Reply]) -> Check:
    name, steps = f"{name}/accepts", [reply.meta.get("spec_verify_ct") or 0 for reply in decoded]
    if not all(steps):
        return Check(name, "fail", "the replies report no verification step, so nothing was speculated")
    lengths = [reply.tokens / count for reply, count in zip(decoded, steps, strict=True)]
    mean = f"accept length {statistics.fmean(lengths):.2f}"
    histograms = [
        reply.meta.get("spec_correct_drafts_histogram") or reply.meta.get("spec_accept_histogram") for reply in decoded
    ]
    if any(histograms):
        deep = sum(sum(histogram[GATED_DEPTH:]) for histogram in histograms if histogram)
        return judged(name, deep, f"{mean}; {deep} of {sum(steps)} steps had {GATED_DEPTH} or more drafts accepted")
    if max(lengths) > GATED_DEPTH + 0.1 or max(lengths) < 1.1:  # three drafts and the bonus token give at most 4
        return judged(name, max(lengths) > GATED_DEPTH, f"{mean}, at best {max(lengths):.2f}")
    return Check(name, "not-run", f"{mean}, and this sglang reports no histogram that could show step {GATED_DEPTH}")


def _step_time(name: str, decoded: list[Reply], limits: Limits) -> Check:
    seconds = statistics.median(
        reply.decode_seconds / (reply.meta.get("spec_verify_ct") or reply.tokens) for reply in decoded
    )
    detail = f"{seconds * 1000:.1f} ms a step; the limit is {limits.max_step_seconds * 1000:g} ms"
    return judged(f"{name}/step-time", seconds <= limits.max_step_seconds, detail)


def compare_output(deep: Observed, plain: Observed | None) -> Check:
    """Greedy outputs part ways after a near tie in the logits, so only their starts are compared."""
    name = f"{deep.name}/agrees-with-no-speculation"
    if not (plain and plain.decoded and deep.decoded):
        return Check(name, "not-run", "it needs replies from this server and from one without speculation")
    pairs = zip(deep.decoded, plain.decoded, strict=True)
    same = sum(one.text[:AGREEING_CHARACTERS] == other.text[:AGREEING_CHARACTERS] for one, other in pairs)
    detail = f"{same} of {len(deep.decoded)} replies agree in their first {AGREEING_CHARACTERS} characters; {AGREEING_SHARE:.0%} must"
    return judged(name, same >= AGREEING_SHARE * len(deep.decoded), detail)


def compare_speed(deep: Observed, other: Observed | None, other_name: str) -> Check:
    name = f"{deep.name}/not-slower-than-{other_name}"
    ours, theirs = (
        [rate for reply in run.decoded if (rate := reply.decode_rate)] if run else [] for run in (deep, other)
    )
    if len(ours) != len(prompts.DECODING) or len(theirs) != len(ours):
        return Check(name, "not-run", f"it needs streamed replies from this server and from a {other_name} one")
    ratio = ratio_interval(ours, theirs, SPEED_CONFIDENCE, paired=True)
    rates = f"{statistics.geometric_mean(ours):.1f} against {statistics.geometric_mean(theirs):.1f} tok/s"
    detail = f"{rates}: {ratio.value:.2f}x ({ratio.low:.2f} to {ratio.high:.2f} at {SPEED_CONFIDENCE:.1%})"
    if ratio.high >= 1 - SPEED_TOLERANCE and ratio.low < 0.25:
        return Check(name, "not-run", f"too noisy to rule out a fourfold slowdown: {detail}")
    return judged(name, ratio.high >= 1 - SPEED_TOLERANCE, detail)
