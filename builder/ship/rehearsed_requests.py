"""The gate's and the bench's requests, for the simulated GPU.

A dry run has no tokenizer, so a word or a sign is a token. Of batches that differ only in their text, one is kept.
"""

import random
import re
import zlib
from collections.abc import Mapping
from typing import Any

from builder.dryrun.simulator.events import Request
from builder.gate import open_ended, prompts
from builder.gate.long_prompts import long_prompts_of
from builder.gate.workload import ON_A_GPU
from builder.image.requirements.servers import GateServer
from builder.measure import load
from builder.recipe.manifest import Limits
from builder.runners.server.logprobs import GREEDY, TOP_TOKENS

Batches = dict[str, list[Request]]
_TOKEN_IDS = range(10, 110)  # in the smallest of vocabularies
_AT_ONCE_IN_A_SWEEP = 3


def _tokens(text: str) -> list[int]:
    return [_TOKEN_IDS[zlib.crc32(word.encode()) % len(_TOKEN_IDS)] for word in re.findall(r"\w+|\S", text)]


def _greedy(*texts: str) -> list[Request]:
    return [Request(_tokens(text), GREEDY._asdict()) for text in texts]


def of_the_gate(planned: GateServer, limits: Limits, settings: Mapping[str, Any]) -> Batches:
    """`settings` are the server's, as sglang resolved them."""

    def tokens_in(words: int) -> int:
        return len(_tokens(prompts.long_context(words)[0]))

    lengths = long_prompts_of(settings, tokens_in, limits.long_context_words, ON_A_GPU)
    batches = {"known answers": _greedy(*(prompt for prompt, _ in prompts.KNOWN_ANSWERS))}
    for seed, words in enumerate([lengths.of_the_recipe, *lengths.past_limits]):
        batches[f"long context of {words} words"] = _greedy(prompts.long_context(words, seed)[0])
    batches["decoding"] = _greedy(*prompts.DECODING)
    if planned.is_gated or planned.depth == 0:
        for batch in open_ended.batches_for(ON_A_GPU, lengths):
            batches[f"open-ended, {batch[0].how}"] = [
                Request(_tokens(each.prompt), each.sampling._asdict(), each.top_logprobs(speculates=planned.depth > 0))
                for each in batch
            ]
    if planned.depth == 0:
        scored = _tokens(prompts.long_text(ON_A_GPU.greedy_tokens, 0))
        batches["scoring"] = [Request(scored, {**GREEDY._asdict(), "max_new_tokens": 0}, TOP_TOKENS, logprobs_from=1)]
    return batches


def of_the_bench(arguments: Mapping[str, Any]) -> Batches:
    """It takes those of `bench`."""
    sizes = {name: arguments[name] for name in ("input_tokens", "cache_hit_rate") if name in arguments}
    single, sweep = load.workloads(**sizes)
    rng = random.Random(0)

    def requests(workload: load.Workload, count: int) -> list[Request]:
        made = load.RANDOM.make(workload.input_tokens, workload.shared_tokens, count, rng)
        return [Request([_TOKEN_IDS[each % len(_TOKEN_IDS)] for each in prompt], GREEDY._asdict()) for prompt in made]

    warming, *at_once = requests(sweep, 1 + _AT_ONCE_IN_A_SWEEP)
    return {"single stream": requests(single, 1), "the sweep's prefix": [warming], "sweep": at_once}
