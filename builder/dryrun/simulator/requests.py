"""The requests that the scheduler serves, one after another."""

import array
import inspect
from collections.abc import Iterator
from typing import Any

from .events import RequestServed
from .hooks import sglangs
from .reporting import emit
from .state import state

_WARM_UP_TOKENS = 6  # about as many as the server's own warm-up sends
_PROMPT_TOKENS = 48
_NEW_TOKENS = 3  # a prefill, a step after it, and a step after a step
_MOST_ROUNDS = 12  # of the scheduler, for each request


def _request(name: str, prompt_tokens: int, **settings: float) -> Any:
    request_class = sglangs("TokenizedGenerateReqInput")
    sampling = sglangs("SamplingParams")(max_new_tokens=_NEW_TOKENS, ignore_eos=True, **settings)
    sampling.normalize(None)
    fields = inspect.signature(request_class).parameters
    ids = [10 + (len(name) + place) % 100 for place in range(prompt_tokens)]
    values: dict[str, Any] = {key: None for key, field in fields.items() if field.default is field.empty}
    values |= {"rid": name, "input_text": "", "sampling_params": sampling, "stream": False}
    values |= {"return_logprob": False, "logprob_start_len": -1, "top_logprobs_num": 0}
    if str(fields["input_ids"].annotation).lower().lstrip("typing.").startswith("list"):
        values["input_ids"] = ids
    else:
        values["input_ids"] = array.array("q", ids)
    return request_class(**values)


def _past_a_full_chunk(scheduler: Any) -> int:
    """So that the next chunk attends to a prefix, as a request does that finds one in the cache."""
    chunk = scheduler.chunked_prefill_size or scheduler.max_prefill_tokens
    return int(min(chunk + _PROMPT_TOKENS, scheduler.max_req_input_len - 2 * _PROMPT_TOKENS))


def in_turn(scheduler: Any) -> Iterator[list[Any]]:
    """What the scheduler receives in each of its rounds."""
    requests = [
        _request("warm-up", _WARM_UP_TOKENS, temperature=0),
        _request("full chunk", _past_a_full_chunk(scheduler), temperature=0),
        _request("sampled", _PROMPT_TOKENS, temperature=0.7, top_p=0.9),
    ]
    for request in requests:
        state.request = request.rid
        yield [request]
        served = admitted.pop(request.rid, None)
        for _ in range(_MOST_ROUNDS if served else 0):
            if served.finished():
                break
            yield []
        if served and len(served.output_ids) >= _NEW_TOKENS:
            emit(RequestServed(request.rid, verified_drafts=bool(served.spec_verify_ct)))
    state.request = None


admitted: dict[str, Any] = {}  # the scheduler's own record of each request
