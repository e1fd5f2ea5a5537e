"""A language model of twenty tokens, each of which depends on the one before, in the form of sglang's /generate."""

import math
import random
from dataclasses import dataclass

_VOCABULARY = 20
_PROBABILITIES = (0.45, 0.25, 0.15, 0.08, 0.05, 0.02)


def _logprobs_after(token):
    return {(7 * token + 3 * rank + 1) % _VOCABULARY: math.log(share) for rank, share in enumerate(_PROBABILITIES)}


_LOGPROBS = [_logprobs_after(token) for token in range(_VOCABULARY)]
_ENTRIES = [[[logprob, token, None] for token, logprob in logprobs.items()] for logprobs in _LOGPROBS]


def _logprob_fields(side, previous_tokens, tokens):
    pairs = zip(previous_tokens, tokens, strict=False)
    return {
        f"{side}_token_logprobs": [[_LOGPROBS[before].get(token, -30), token, None] for before, token in pairs],
        f"{side}_top_logprobs": [_ENTRIES[before] for before in previous_tokens[: len(tokens)]],
    }


def draw(logprobs, temperature, top_p, rng):
    """As sglang's sampler does it: a token stays if those before it have at most top_p."""
    ranked = sorted(logprobs, key=logprobs.get, reverse=True)
    if temperature == 0:
        return ranked[0]
    weights = [math.exp(logprobs[token] / temperature) for token in ranked]
    total, mass, kept = sum(weights), 0, 0
    while kept < len(ranked) and mass <= top_p * total:
        mass += weights[kept]
        kept += 1
    return rng.choices(ranked[:kept], weights[:kept])[0]


@dataclass
class ScriptedModel:
    depth: int
    fault: str = ""

    def _accepted_drafts(self, length):
        histogram = [length // 20] * (self.depth + 1)
        if self.fault == "unverified-from-4":
            histogram[3:] = [0] * (self.depth - 3) + [sum(histogram[3:])]
        return histogram

    def _generate(self, body):
        settings, rng = body["sampling_params"], random.Random(body["text"][-200:])
        temperature = {"always-greedy": 0, "no-temperature": min(math.ceil(settings["temperature"]), 1)}
        top_p = 1 if self.fault == "no-top-p" else settings["top_p"]
        prompt = [len(word) % _VOCABULARY for word in body["text"].split()]
        tokens = prompt[-1:]
        for position in range(settings["max_new_tokens"]):
            logprobs = _LOGPROBS[tokens[-1]]
            tokens.append(draw(logprobs, temperature.get(self.fault, settings["temperature"]), top_p, rng))
            if self.fault == "wrong-after-a-long-prompt" and len(prompt) > 32768 and position == 100:
                tokens[-1] = min(logprobs, key=logprobs.get)
        meta = _logprob_fields("output", tokens, tokens[1:]) if body.get("return_logprob") else {}
        if self.depth:
            meta["spec_correct_drafts_histogram"] = self._accepted_drafts(len(tokens))
        return {"output_ids": tokens[1:], "prompt_token_ids": prompt, "meta_info": meta}

    def answer(self, body):
        """A request that is not streamed."""
        if "text" in body:
            return self._generate(body)
        tokens = body["input_ids"][body["logprob_start_len"] :]
        meta = _logprob_fields("input", tokens, tokens[1:])
        meta["input_token_logprobs"].insert(0, [None, tokens[0], None])
        meta["input_top_logprobs"].insert(0, None)
        return {"output_ids": [], "meta_info": meta}
