"""The full level's checks: what is asked of one server, and how two are compared."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from builder.gate import prompts, speed
from builder.gate.replies import flaws_in
from builder.gate.report import Check, judged
from builder.gate.servings import GATED_DEPTH
from builder.gate.speed import SPEED_CONFIDENCE, SPEED_TOLERANCE
from builder.recipe.manifest import Limits
from builder.serving.client import Reply, RequestFailed, Server, request_body
from builder.support.parallel import in_parallel

__all__ = [
    "GATED_DEPTH",
    "SPEED_CONFIDENCE",
    "SPEED_TOLERANCE",
    "Limits",
    "Observed",
    "compare_output",
    "compare_speed",
    "decode_round",
    "depth_of",
    "observe",
]

DECODE_TOKENS, ROUNDS = 256, 4
AGREEING_CHARACTERS, AGREEING_SHARE, WHOLLY_AGREEING_SHARE = 48, 0.75, 0.375
_PROBE_TOKENS = 16


@dataclass
class Observed:
    name: str
    checks: list[Check]
    decoded: list[Reply]  # rounds of one for each decoding prompt, or none if a request failed
    is_timed: bool = True


def depth_of(server: Server) -> int:
    info = server.info()
    if not info.get("speculative_algorithm"):
        return 0
    # The schedulers' own values come first: adaptive speculation changes them while it runs.
    states = [state for state in info.get("internal_states") or () if state.get("speculative_num_steps") is not None]
    return min(int(state.get("speculative_num_steps") or 0) for state in states or [info])


def observe(name: str, server: Server, depths: Sequence[int], limits: Limits, is_gated: bool | None = None) -> Observed:
    """Examine a server that should run at one of these depths. Unless told, it is gated from depth 4 on."""
    checks: list[Check] = []
    try:
        depth, asked = depth_of(server), " or ".join(map(str, depths))
        checks.append(judged(f"{name}/depth", depth in depths, f"it runs at depth {depth}; asked: {asked}"))
        if server.is_on_cpu():
            checks.append(Check(f"{name}/on-gpu", "not-run", "it runs on the CPU, which shows nothing about a GPU"))
        checks += _answers(name, server, limits)
        decoded = _decode(server, limits)
        probes = [server.generate(request_body(prompt, _PROBE_TOKENS)) for prompt in prompts.COUNTING]
    except RequestFailed as error:
        return Observed(name, [*checks, Check(f"{name}/responds", "fail", error.message)], [])
    checks += [_responds(f"{name}/responds", decoded, probes), _whole_replies(f"{name}/whole-replies", decoded)]
    is_gated = max(depths) >= GATED_DEPTH if is_gated is None else is_gated
    if is_gated and max(depths):
        checks.append(
            speed.check_accepts(f"{name}/accepts", decoded, depth if depth in depths else min(depths), limits)
        )
    if not server.is_on_cpu():
        checks.append(speed.check_steady(f"{name}/steady", decoded))
        checks += [speed.check_step_time(f"{name}/step-time", decoded, limits)] if is_gated else []
    elif is_gated and max(depths):
        checks.append(Check(f"{name}/step-time", "not-run", "its limit is for a GPU"))
    return Observed(name, checks, decoded, not server.is_on_cpu())


def decode_round(server: Server) -> list[Reply]:
    bodies = [request_body(prompt, DECODE_TOKENS, to_the_end=True) for prompt in prompts.DECODING]
    if server.is_on_cpu():  # there nothing is timed, and one batch is several times quicker
        return in_parallel(server.generate, bodies, len(bodies))
    return list(map(server.generate, bodies))


def _decode(server: Server, limits: Limits) -> list[Reply]:
    if server.is_on_cpu():
        return decode_round(server)
    server.generate(request_body(prompts.DECODING[0], DECODE_TOKENS, to_the_end=True))  # first use compiles kernels
    decoded = decode_round(server)
    # Further rounds only sharpen the timing. With the kernel broken, one round takes eight minutes.
    is_hopeless = min(speed.step_times(decoded), default=0) > limits.max_step_seconds
    for _ in range(0 if is_hopeless else ROUNDS - 1):
        decoded += decode_round(server)
    return decoded


def _answers(name: str, server: Server, limits: Limits) -> Iterator[Check]:
    groups = {"known-answers": prompts.KNOWN_ANSWERS, "long-context": [prompts.long_context(limits.long_context_words)]}
    for group, questions in groups.items():
        replies = [(server.generate(request_body(prompt, 16)), answer) for prompt, answer in questions]
        wrong = list(filter(None, (prompts.wrong_answer(reply.text, answer) for reply, answer in replies)))
        longest = max(reply.meta.get("prompt_tokens", 0) for reply, _ in replies)
        right = f"{len(replies)} of {len(replies)} right, at up to {longest} tokens"
        yield judged(f"{name}/{group}", not wrong, "; ".join(wrong) or right)


def _responds(name: str, decoded: list[Reply], probes: list[Reply]) -> Check:
    """`probes` were free to stop. No model stops counting after a few numbers."""
    shortest, stopped = min(reply.tokens for reply in decoded), sum(reply.tokens < _PROBE_TOKENS for reply in probes)
    if shortest < DECODE_TOKENS:
        return Check(name, "fail", f"early end: a reply has {shortest} tokens; asked: {DECODE_TOKENS}")
    if 2 * stopped > len(probes):
        return Check(name, "fail", f"early end: {stopped} of {len(probes)} counts stop within {_PROBE_TOKENS} tokens")
    longest = max(reply.tokens for reply in decoded)
    return judged(
        name, longest == DECODE_TOKENS, f"{len(decoded)} replies of up to {longest} tokens; asked: {DECODE_TOKENS}"
    )


def _whole_replies(name: str, decoded: list[Reply]) -> Check:
    flaws = flaws_in(prompts.DECODING * (len(decoded) // len(prompts.DECODING)), decoded)
    return judged(name, not flaws, "; ".join(flaws) or f"none of {len(decoded)} replies is empty, broken or repetitive")


def compare_output(deep: Observed, plain: Observed | None) -> Check:
    """Greedy outputs part ways after a near tie in the logits, so most must start alike, and only some end alike."""
    name = f"{deep.name}/agrees-with-no-speculation"
    if not (plain and plain.decoded and deep.decoded):
        return Check(name, "not-run", "it needs replies from this server and from one without speculation")
    count = len(prompts.DECODING)
    pairs = [(one.text, other.text) for one, other in zip(deep.decoded[:count], plain.decoded[:count], strict=True)]
    starts = sum(one[:AGREEING_CHARACTERS] == other[:AGREEING_CHARACTERS] for one, other in pairs)
    whole = sum(one == other for one, other in pairs)
    detail = (
        f"{starts} of {count} replies agree in their first {AGREEING_CHARACTERS} characters, and {whole} to their end; "
        f"{AGREEING_SHARE * count:g} and {WHOLLY_AGREEING_SHARE * count:g} must"
    )
    return judged(name, starts >= AGREEING_SHARE * count and whole >= WHOLLY_AGREEING_SHARE * count, detail)


def compare_speed(deep: Observed, other: Observed | None, other_name: str) -> Check:
    name = f"{deep.name}/not-slower-than-{other_name}"
    if not deep.is_timed or (other and not other.is_timed):
        return Check(name, "not-run", "a server on the CPU is not timed")
    return speed.check_not_slower(name, deep.decoded, other.decoded if other else [], other_name)
