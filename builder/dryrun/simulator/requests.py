"""The requests that the scheduler serves, one batch after another."""

import array
import inspect
from collections.abc import Iterator
from typing import Any

from .events import Request, RequestServed
from .hooks import sglangs
from .reporting import emit
from .state import state

_WARM_UP_TOKENS = 6  # about as many as the server's own warm-up sends
_PROMPT_TOKENS = 48
_NEW_TOKENS = 3  # a prefill, a step after it, and a step after a step
_MOST_ROUNDS = 24  # of the scheduler, for each batch


def _new_tokens(request: Request) -> int:
    return min(int(request.sampling.get("max_new_tokens", _NEW_TOKENS)), _NEW_TOKENS)


def _as_sglangs(rid: str, request: Request, room: int) -> Any:
    request_class = sglangs("TokenizedGenerateReqInput")
    settings = {**request.sampling, "max_new_tokens": _new_tokens(request), "ignore_eos": True}
    sampling = sglangs("SamplingParams")(**settings)
    sampling.normalize(None)
    fields = inspect.signature(request_class).parameters
    values: dict[str, Any] = {key: None for key, field in fields.items() if field.default is field.empty}
    values |= {"rid": rid, "input_text": "", "sampling_params": sampling, "stream": False}
    values |= {
        "return_logprob": bool(request.top_logprobs),
        "logprob_start_len": request.logprobs_from,
        "top_logprobs_num": request.top_logprobs,
    }
    if str(fields["input_ids"].annotation).lower().lstrip("typing.").startswith("list"):
        values["input_ids"] = request.prompt[:room]
    else:
        values["input_ids"] = array.array("q", request.prompt[:room])
    return request_class(**values)


def _batches(scheduler: Any) -> dict[str, list[Request]]:
    """The job's own, after the warm-up; or else one of each kind."""

    def single(first_token: int, length: int, **sampling: float) -> list[Request]:
        return [Request([10 + (first_token + place) % 100 for place in range(length)], sampling)]

    warm_up = {"warm-up": single(0, _WARM_UP_TOKENS, temperature=0)}
    if given := state.job.get("requests"):
        return warm_up | {name: [Request(**each) for each in batch] for name, batch in given.items()}
    chunk = scheduler.chunked_prefill_size or scheduler.max_prefill_tokens
    return warm_up | {
        # It goes past the chunk, so that the next one attends to a prefix, as a request does that finds one in the cache.
        "full chunk": single(1, chunk + _PROMPT_TOKENS, temperature=0),
        "sampled": single(2, _PROMPT_TOKENS, temperature=0.7, top_p=0.9),
    }


def in_turn(scheduler: Any) -> Iterator[list[Any]]:
    """What the scheduler receives in each of its rounds."""
    room = scheduler.max_req_input_len - 2 * _PROMPT_TOKENS
    for name, batch in _batches(scheduler).items():
        state.request = name
        requests = {f"{name} {place}": request for place, request in enumerate(batch)}
        yield [_as_sglangs(rid, request, room) for rid, request in requests.items()]
        served = {rid: admitted.pop(rid) for rid in requests if rid in admitted}
        for _ in range(_MOST_ROUNDS):
            if all(each.finished() for each in served.values()):
                break
            yield []
        if all(rid in served and len(served[rid].output_ids) >= _new_tokens(each) for rid, each in requests.items()):
            emit(RequestServed(name, verified_drafts=any(each.spec_verify_ct for each in served.values())))
    state.request = None


admitted: dict[str, Any] = {}  # the scheduler's own record of each request
