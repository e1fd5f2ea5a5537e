"""Replies to open-ended prompts, and their scores. `agreement` and `sampling` judge them."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from builder.gate import prompts
from builder.gate.long_prompts import LongPrompts
from builder.gate.workload import GateWorkload
from builder.runners.server.client import Server
from builder.runners.server.logprobs import GREEDY, TOP_TOKENS, Completion, Sampling, ScoredToken, complete, score
from builder.support.parallel import in_parallel

# The first shows a temperature that is ignored, and the second a top_p.
SAMPLINGS = (Sampling(temperature=0.5, top_p=0.95), Sampling(temperature=1.0, top_p=0.6))
_GREEDY_AMONG_SAMPLED = 2


class OpenEndedRequest(NamedTuple):
    prompt: str
    length: int
    sampling: Sampling
    how: str  # in the words of a report

    def top_logprobs(self, *, speculates: bool) -> int:
        """They give the noise. A server that speculates is asked as users ask it."""
        return TOP_TOKENS if self.sampling == GREEDY and not speculates else 0


class OpenEndedReply(NamedTuple):
    request: OpenEndedRequest
    completion: Completion
    scored: Sequence[ScoredToken] = ()  # by the server without speculation


def batches_for(workload: GateWorkload, lengths: LongPrompts, seed: int = 0) -> list[list[OpenEndedRequest]]:
    """Each list of requests is sent at once."""
    count = workload.singly + workload.batched + len(lengths.past_limits) + workload.sampled + _GREEDY_AMONG_SAMPLED
    openings = iter(prompts.open_ended(count, random.Random(seed)))

    def greedy(how: str, before: str = "", length: int = workload.greedy_tokens) -> OpenEndedRequest:
        return OpenEndedRequest(before + next(openings), length, GREEDY, how)

    batches = [[greedy("alone")] for _ in range(workload.singly)]
    batches.append([greedy("in a batch") for _ in range(workload.batched)])
    # The texts are those of `long-context`, so the prefix cache holds them.
    for text_seed, words in enumerate(lengths.past_limits, 1):
        batches.append([greedy("after a long prompt", f"{prompts.long_text(words, text_seed)}\n\n")])
    # One batch has every setting, so a request that gets its neighbour's shows.
    mixed = [greedy("beside sampled requests", length=workload.sampled_tokens) for _ in range(_GREEDY_AMONG_SAMPLED)]
    for index in range(workload.sampled):
        mixed.append(
            OpenEndedRequest(next(openings), workload.sampled_tokens, SAMPLINGS[index % len(SAMPLINGS)], "in a batch")
        )
    return [*batches, mixed]


def only_greedy(batches: Sequence[Sequence[OpenEndedRequest]]) -> list[list[OpenEndedRequest]]:
    """All that the noise is measured on."""
    return [[request for request in batch if request.sampling == GREEDY] for batch in batches]


def ask(server: Server, batches: Sequence[Sequence[OpenEndedRequest]], *, speculates: bool) -> list[OpenEndedReply]:
    def reply_to(request: OpenEndedRequest) -> OpenEndedReply:
        with_logprobs = bool(request.top_logprobs(speculates=speculates))
        completion = complete(server, request.prompt, request.length, request.sampling, with_logprobs=with_logprobs)
        return OpenEndedReply(request, completion)

    return [reply for batch in batches for reply in in_parallel(reply_to, batch, len(batch))]


def scored_by(server: Server, replies: Sequence[OpenEndedReply]) -> list[OpenEndedReply]:
    """One at a time, since the logits of a whole reply take much of a GPU's spare memory."""
    return [reply._replace(scored=score(server, reply.completion)) for reply in replies]
