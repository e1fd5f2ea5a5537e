"""`long-context`: prompts whose lengths follow the server's prefill chunk and its context."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from builder.gate import prompts
from builder.gate.workload import GateWorkload
from builder.runners.server.client import RequestFailed, Server, request_body
from builder.support.verdicts import Check, judged

# Some crashes need this many tokens (sglang PR 36960, aiter issue 5114).
LONG_TOKENS = 32768
_PAST = 1 / 16  # how far beyond a length a prompt goes, so that the last chunk is no mere stub
_SPARE_TOKENS = 64  # for drafts, and for a prompt that ends in other words than the question
_ANSWER_TOKENS = 16


class LongPrompts(NamedTuple):
    """Lengths in words, each cut to what the server has room for."""

    of_the_recipe: int
    past_limits: tuple[int, ...]  # past the prefill chunk, and past LONG_TOKENS
    chunk_tokens: int | None  # None where prefill is not chunked
    room_tokens: int | None  # None where the context cut nothing


def _tokens_in(server: Server, words: int) -> int:
    prompt, _ = prompts.long_context(words)
    return int(server.generate(request_body(prompt, 1)).meta.get("prompt_tokens", 0))


def long_prompts_for(server: Server, words: int, workload: GateWorkload) -> LongPrompts:
    return long_prompts_of(server.info(), partial(_tokens_in, server), words, workload)


def long_prompts_of(
    info: Mapping[str, Any], tokens_in: Callable[[int], int], words: int, workload: GateWorkload
) -> LongPrompts:
    """`info` has the server's settings. `tokens_in` gives the length of a prompt of so many words."""
    without_paragraphs = tokens_in(0)
    paragraph = tokens_in(prompts.PARAGRAPH_WORDS) - without_paragraphs
    if paragraph <= 0:
        raise RequestFailed("the replies do not say how many tokens their prompts have")

    def words_past(tokens: int) -> int:
        return math.ceil(tokens * (1 + _PAST) / paragraph) * prompts.PARAGRAPH_WORDS

    chunk = info.get("chunked_prefill_size") or -1
    wanted = [words_past(max(chunk, LONG_TOKENS))]
    if chunk > 0:
        wanted.insert(0, words_past(chunk))
    most_words = max(words, *wanted)
    room = None
    if longest := info.get("max_req_input_len"):
        for_the_text = longest - max(workload.greedy_tokens, *workload.soak_tokens) - _SPARE_TOKENS - without_paragraphs
        fitting = max(for_the_text // paragraph, 0) * prompts.PARAGRAPH_WORDS
        if fitting < most_words:
            most_words = fitting
            room = longest
    past_limits = tuple(dict.fromkeys(min(length, most_words) for length in wanted))
    return LongPrompts(min(words, most_words), past_limits, chunk if chunk > 0 else None, room)


def check_long_context(name: str, server: Server, lengths: LongPrompts) -> Check:
    sizes = []
    wrong = []
    for seed, words in enumerate([lengths.of_the_recipe, *lengths.past_limits]):
        prompt, answer = prompts.long_context(words, seed)
        reply = server.generate(request_body(prompt, _ANSWER_TOKENS))
        sizes.append(reply.meta.get("prompt_tokens", 0))
        if mistake := prompts.wrong_answer(reply.text, answer):
            wrong.append(f"at {sizes[-1]} tokens, {mistake}")
    found = wrong or [f"right at {', '.join(map(str, sorted(sizes)))} tokens"]
    if lengths.chunk_tokens:
        found.append(f"the prefill chunk is {lengths.chunk_tokens}")
    if lengths.room_tokens:
        found.append(f"the context allows only {lengths.room_tokens}")
    return judged(name, not wrong, "; ".join(found))
