"""Replies as token ids, and the model's logprobs for them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from builder.runners.server.client import RequestFailed, Server

TOP_TOKENS = 64  # how many of the likeliest tokens come with each logprob


class Sampling(NamedTuple):
    temperature: float
    top_p: float = 1.0

    def __str__(self) -> str:
        return f"temperature {self.temperature:g}, top_p {self.top_p:g}"


GREEDY = Sampling(0)


class ScoredToken(NamedTuple):
    """A token of a reply, and what the model made of its position. No temperature is applied."""

    token: int
    logprob: float
    top: Mapping[int, float]  # the likeliest tokens with their logprobs, the likeliest first


class Completion(NamedTuple):
    prompt: Sequence[int]
    tokens: Sequence[int]
    accepted_drafts: Sequence[int]  # how many steps accepted no draft, one draft, and so on
    as_decoded: Sequence[ScoredToken]  # empty, unless logprobs were asked for


_Entry = tuple[float | None, int, str | None]  # a logprob, a token and its text


class _Meta(Struct):
    finish_reason: dict[str, Any] | None = None
    spec_correct_drafts_histogram: list[int] | None = None
    spec_accept_histogram: list[int] | None = None  # its name in earlier releases
    input_token_logprobs: list[_Entry] = []
    input_top_logprobs: list[list[_Entry] | None] = []
    output_token_logprobs: list[_Entry] = []
    output_top_logprobs: list[list[_Entry] | None] = []


class _Response(Struct):
    meta_info: _Meta
    output_ids: list[int] = []
    prompt_token_ids: list[int] | None = None


def _generate(server: Server, request: Mapping[str, object]) -> _Response:
    with server.post("/generate", msgspec.json.encode(request)) as response:
        data = response.content
    try:
        parsed = msgspec.json.decode(data, type=_Response)
    except msgspec.DecodeError as error:
        raise RequestFailed(f"the reply is not in sglang's format: {error}") from error
    reason = parsed.meta_info.finish_reason or {}
    if reason.get("type") == "abort":
        raise RequestFailed(f"the server aborted the request: {reason.get('message')}")
    return parsed


def _scored(tokens: Sequence[int], entries: list[_Entry], tops: list[list[_Entry] | None]) -> list[ScoredToken]:
    if [token for _, token, _ in entries] != list(tokens) or len(tops) != len(tokens):
        raise RequestFailed(f"the server did not give a logprob for each of a reply's {len(tokens)} tokens")
    scored = []
    for (logprob, token, _), top_entries in zip(entries, tops, strict=True):
        # JSON has null for both NaN and minus infinity.
        top = {other: value for value, other, _ in top_entries or () if value is not None}
        if not top:
            raise RequestFailed("the model's logprobs are not numbers")
        scored.append(ScoredToken(token, -math.inf if logprob is None else logprob, top))
    return scored


def complete(server: Server, prompt: str, length: int, sampling: Sampling, *, with_logprobs: bool) -> Completion:
    # A server may have defaults of its own, so every setting that shapes the distribution is given.
    neutral = {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
    settings = {**neutral, **sampling._asdict(), "max_new_tokens": length, "ignore_eos": True}
    request: dict[str, object] = {"text": prompt, "sampling_params": settings, "return_prompt_token_ids": True}
    if with_logprobs:
        request |= {"return_logprob": True, "top_logprobs_num": TOP_TOKENS}
    response = _generate(server, request)
    meta = response.meta_info
    tokens = response.output_ids
    if len(tokens) != length:
        raise RequestFailed(f"a reply has {len(tokens)} tokens; asked: {length}")
    # Early releases do not return the prompt's ids. /v1/tokenize comes second, since until 0.5.23 it fails for a
    # tokenizer that states no longest input (sglang PR 37054).
    prompt_ids = response.prompt_token_ids or server.tokenize(prompt, special_tokens=True)
    as_decoded = _scored(tokens, meta.output_token_logprobs, meta.output_top_logprobs) if with_logprobs else []
    histogram = meta.spec_correct_drafts_histogram or meta.spec_accept_histogram or []
    return Completion(prompt_ids, tokens, histogram, as_decoded)


def score(server: Server, completion: Completion) -> list[ScoredToken]:
    """Read the prompt and the reply in one prefill, in which nothing is decoded or speculated."""
    request = {
        "input_ids": [*completion.prompt, *completion.tokens],
        "sampling_params": {"temperature": 0, "max_new_tokens": 0},
        "return_logprob": True,
        "logprob_start_len": len(completion.prompt) - 1,  # the token at the start gets none
        "top_logprobs_num": TOP_TOKENS,
    }
    meta = _generate(server, request).meta_info
    return _scored(completion.tokens, meta.input_token_logprobs[1:], meta.input_top_logprobs[1:])
