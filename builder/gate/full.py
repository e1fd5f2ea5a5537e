"""The full level's checks: what is asked of one server, and how it is compared with others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from builder.gate import open_ended, prompts, speed
from builder.gate.acceptance import check_accepts
from builder.gate.agreement import LogprobNoise, check_agreement, noise_of
from builder.gate.long_prompts import check_long_context, long_prompts_for
from builder.gate.open_ended import OpenEndedReply
from builder.gate.replies import flaws_in
from builder.gate.sampling import check_sampling
from builder.gate.workload import workload_for
from builder.image.requirements.servers import GateServer, depth_name
from builder.recipe.manifest import Limits
from builder.runners.server.client import Reply, RequestFailed, Server, request_body
from builder.support.parallel import in_parallel
from builder.support.verdicts import Check, judged

_PROBE_TOKENS = 16


@dataclass
class ServerResults:
    name: str
    checks: list[Check]
    decoded: list[Reply]  # rounds of one for each decoding prompt, or none if a request failed
    is_timed: bool = True
    long_context_words: int = 0  # the recipe's, or as many as the server has room for
    open_ended: list[OpenEndedReply] = field(default_factory=list)
    noise: LogprobNoise | None = None  # of a server without speculation


def depth_of(server: Server) -> int:
    info = server.info()
    if not info.get("speculative_algorithm"):
        return 0
    # The schedulers' own values come first: adaptive speculation changes them while it runs.
    states = [state for state in info.get("internal_states") or () if state.get("speculative_num_steps") is not None]
    return min(int(state.get("speculative_num_steps") or 0) for state in states or [info])


def observe(
    name: str,
    server: Server,
    depths: Sequence[int],
    limits: Limits,
    *,
    is_gated: bool,
    to_score: Sequence[ServerResults] = (),
    seed: int = 0,
) -> ServerResults:
    """Examine a server that should run at one of these depths.

    One without speculation also scores open-ended replies: its own, and those in `to_score`.
    """
    observed = ServerResults(name, [], [])
    checks = observed.checks
    try:
        depth = depth_of(server)
        checks.append(judged(f"{name}/depth", depth in depths, f"it runs at depth {depth}; asked: {_either(depths)}"))
        if server.is_on_cpu():
            observed.is_timed = False
            checks.append(Check(f"{name}/on-gpu", "not-run", "it runs on the CPU, which shows nothing about a GPU"))
        checks.append(_known_answers(f"{name}/known-answers", server))
        workload = workload_for(server)
        lengths = long_prompts_for(server, limits.long_context_words, workload)
        observed.long_context_words = lengths.of_the_recipe
        checks.append(check_long_context(f"{name}/long-context", server, lengths))
        decoded = _decode(server, limits)
        responds = _responds(f"{name}/responds", server, decoded)

        is_worth_asking = responds.result == "pass" and not _is_hopeless(server, decoded, limits)
        if is_worth_asking and (is_gated or depth == 0):
            batches = open_ended.batches_for(workload, lengths, seed)
            batches = batches if is_gated else open_ended.only_greedy(batches)
            observed.open_ended = open_ended.ask(server, batches, speculates=depth > 0)
        if observed.open_ended and depth == 0:
            for each in (observed, *to_score):
                each.open_ended = open_ended.scored_by(server, each.open_ended)
            observed.noise = noise_of(observed.open_ended)
    except RequestFailed as error:
        checks.append(Check(f"{name}/responds", "fail", error.message))
        return observed

    observed.decoded = decoded
    checks += [responds, _whole_replies(f"{name}/whole-replies", decoded)]
    is_gated_draft = is_gated and max(depths) > 0
    if is_gated_draft:
        expected = depth if depth in depths else min(depths)
        checks.append(check_accepts(f"{name}/accepts", decoded, observed.open_ended, expected, limits))
    if observed.is_timed:
        checks.append(speed.check_steady(f"{name}/steady", decoded))
    if observed.is_timed and is_gated:
        checks.append(speed.check_step_time(f"{name}/step-time", decoded, limits))
    elif is_gated_draft:
        checks.append(Check(f"{name}/step-time", "not-run", "its limit is for a GPU"))
    return observed


def _either(depths: Sequence[int]) -> str:
    return " or ".join(map(str, depths))


def decode_round(server: Server) -> list[Reply]:
    tokens = workload_for(server).timed_tokens
    bodies = [request_body(prompt, tokens, to_the_end=True) for prompt in prompts.DECODING]
    if server.is_on_cpu():  # there nothing is timed, and one batch is several times quicker
        return in_parallel(server.generate, bodies, len(bodies))
    return list(map(server.generate, bodies))


def _is_hopeless(server: Server, decoded: Sequence[Reply], limits: Limits) -> bool:
    """With the kernel broken one round takes eight minutes, and no more of the GPU's time should go to it."""
    return not server.is_on_cpu() and min(speed.step_times(decoded), default=0) > limits.max_step_seconds


def _decode(server: Server, limits: Limits) -> list[Reply]:
    workload = workload_for(server)
    if not server.is_on_cpu():  # first use compiles kernels
        server.generate(request_body(prompts.DECODING[0], workload.timed_tokens, to_the_end=True))
    decoded = decode_round(server)
    if not _is_hopeless(server, decoded, limits):
        for _ in range(workload.timed_rounds - 1):
            decoded += decode_round(server)
    return decoded


def _known_answers(name: str, server: Server) -> Check:
    replies = [(server.generate(request_body(prompt, 16)), answer) for prompt, answer in prompts.KNOWN_ANSWERS]
    wrong = list(filter(None, (prompts.wrong_answer(reply.text, answer) for reply, answer in replies)))
    return judged(name, not wrong, "; ".join(wrong) or f"{len(replies)} of {len(replies)} right")


def wrong_answers(server: Server) -> str | None:
    """What a few short requests show of a broken model."""
    checks = (_known_answers("", server), _whole_replies("", decode_round(server)))
    return next((check.detail for check in checks if check.result == "fail"), None)


def _responds(name: str, server: Server, decoded: list[Reply]) -> Check:
    asked = workload_for(server).timed_tokens
    # These are free to stop. No model stops counting after a few numbers.
    probes = [server.generate(request_body(prompt, _PROBE_TOKENS)) for prompt in prompts.COUNTING]
    stopped = sum(reply.tokens < _PROBE_TOKENS for reply in probes)
    shortest = min(reply.tokens for reply in decoded)
    longest = max(reply.tokens for reply in decoded)
    if shortest < asked:
        return Check(name, "fail", f"early end: a reply has {shortest} tokens; asked: {asked}")
    if 2 * stopped > len(probes):
        return Check(name, "fail", f"early end: {stopped} of {len(probes)} counts stop within {_PROBE_TOKENS} tokens")
    return judged(name, longest == asked, f"{len(decoded)} replies of up to {longest} tokens; asked: {asked}")


def _whole_replies(name: str, decoded: list[Reply]) -> Check:
    flaws = flaws_in(prompts.DECODING * (len(decoded) // len(prompts.DECODING)), decoded)
    return judged(name, not flaws, "; ".join(flaws) or f"none of {len(decoded)} replies is empty, broken or repetitive")


def comparisons(observed: ServerResults, planned: GateServer, by_depth: Mapping[int, ServerResults]) -> list[Check]:
    """The checks of a gated server that need the profile's other servers."""
    if not planned.is_gated:
        return []
    plain = by_depth.get(0) if planned.depth else observed
    judges = {"sampling": check_sampling}
    if planned.depth:
        judges = {"agrees-with-no-speculation": check_agreement, **judges}
    checks = []
    for kind, judge in judges.items():
        name = f"{observed.name}/{kind}"
        if plain and plain.noise and observed.open_ended:
            checks.append(judge(name, observed.open_ended, plain.noise))
        else:
            checks.append(Check(name, "not-run", "it needs this server's replies, scored by one without speculation"))
    return checks + [compare_speed(observed, by_depth.get(depth), depth_name(depth)) for depth in planned.baselines]


def compare_speed(deep: ServerResults, other: ServerResults | None, other_name: str) -> Check:
    name = f"{deep.name}/not-slower-than-{other_name}"
    if not deep.is_timed or (other and not other.is_timed):
        return Check(name, "not-run", "a server on the CPU is not timed")
    return speed.check_not_slower(name, deep.decoded, other.decoded if other else [], other_name)
