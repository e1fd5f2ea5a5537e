"""The two workloads: one request at a time, and requests that arrive whether or not the server keeps up."""

import random
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from builder.measure.prompts import Prompts, RandomPrompts
from builder.runners.server.client import Reply, RequestFailed, Server, request_body
from builder.support.statistics import percentile

KNEE_SECONDS = 5.0
CACHE_HIT_TOLERANCE = 0.05
_WINDOWS = 10
RANDOM = RandomPrompts()


@dataclass(frozen=True)
class Workload:
    input_tokens: int
    output_tokens: int
    cache_hit_rate: float = 0.0

    @property
    def shared_tokens(self) -> int:
        return round(self.input_tokens * self.cache_hit_rate)

    def sized(self, input_tokens: int | None, output_tokens: int | None) -> "Workload":
        return Workload(input_tokens or self.input_tokens, output_tokens or self.output_tokens, self.cache_hit_rate)


SINGLE_STREAM = Workload(10_000, 1_500)
SINGLE_STREAM_REQUESTS = 8
SECONDS_A_RATE = 180
SWEEP = Workload(20_000, 1_000, 0.6)
SWEEP_RATES = (0.5, 1.0, 1.5, 2.0, 2.25, 2.4)


def workloads(
    input_tokens: int | None = None, output_tokens: int | None = None, cache_hit_rate: float = SWEEP.cache_hit_rate
) -> tuple[Workload, Workload]:
    """That of the single stream, and that of the sweep."""
    sweep = replace(SWEEP.sized(input_tokens, output_tokens), cache_hit_rate=cache_hit_rate)
    return SINGLE_STREAM.sized(input_tokens, output_tokens), sweep


def _prepare(server: Server, workload: Workload, count: int, rng: random.Random, prompts: Prompts) -> list[bytes]:
    """Requests that share a prefix, after putting that prefix, and only that, into each replica's cache."""
    warming = 2 * (server.info().get("dp_size") or 1)
    made = prompts.make(workload.input_tokens, workload.shared_tokens, warming + count, rng)
    server.flush_cache()
    for prompt in made[:warming]:
        server.generate(request_body(prompt, min(workload.output_tokens, 16), to_the_end=True))
    return [request_body(prompt, workload.output_tokens, to_the_end=True) for prompt in made[warming:]]


def _attempt(server: Server, body: bytes, workload: Workload) -> Reply | str:
    """The reply, or why it is no success."""
    try:
        reply = server.generate(body)
    except RequestFailed as error:
        return error.message
    if reply.tokens < workload.output_tokens:
        return f"the reply ended before its {workload.output_tokens} tokens"
    return reply


def single_stream(
    server: Server,
    workload: Workload,
    count: int,
    prompts: Prompts = RANDOM,
    advance: Callable[[int], None] = lambda count: None,
    seed: int | str = 0,
) -> dict[str, Any]:
    bodies = _prepare(server, workload, count, random.Random(seed), prompts)
    started = time.perf_counter()
    results = []
    for body in bodies:
        results.append(_attempt(server, body, workload))
        advance(1)
    return _summary(results, workload, started, time.perf_counter())


def open_loop(
    server: Server, workload: Workload, rate: float, seconds: float, prompts: Prompts = RANDOM
) -> dict[str, Any]:
    rng = random.Random(f"{rate}")
    count = max(round(rate * seconds), 2)
    # Poisson arrivals, given their count: every run of a rate offers exactly the same load.
    arrivals = sorted([0.0, *(rng.uniform(0, seconds) for _ in range(count - 1))])
    bodies = _prepare(server, workload, count, rng, prompts)
    results: list[Reply | str] = []
    threads = [
        threading.Thread(target=lambda body=body: results.append(_attempt(server, body, workload)), daemon=True)
        for body in bodies
    ]
    started = time.perf_counter()
    lateness = 0.0
    for arrival, thread in zip(arrivals, threads, strict=True):
        time.sleep(max(started + arrival - time.perf_counter(), 0))
        lateness = max(lateness, time.perf_counter() - started - arrival)
        thread.start()
    for thread in threads:
        thread.join()
    summary = _summary(results, workload, started, time.perf_counter())
    if lateness > 1:
        summary["problems"].append(f"this client sent a request {lateness:.1f} s late")
    return {"rate": rate, **summary, "tokens_by_window": _windows(results, started, seconds)}


def _windows(results: Sequence[Reply | str], started: float, seconds: float) -> list[int]:
    counts = [0] * _WINDOWS
    for reply in results:
        had = 0
        for moment, count in reply.chunks if isinstance(reply, Reply) else ():
            if (window := int((moment - started) / seconds * _WINDOWS)) < _WINDOWS:
                counts[window] += count - had
            had = count
    return counts


def _cache_hit_rate(replies: Sequence[Reply], workload: Workload) -> float | None:
    if not replies or not all("cached_tokens" in reply.meta for reply in replies):
        return None
    cached: int = sum(reply.meta["cached_tokens"] for reply in replies)
    return cached / sum(int(reply.meta.get("prompt_tokens") or workload.input_tokens) for reply in replies)


def _problems(results: Sequence[Reply | str], hit_rate: float | None, workload: Workload) -> list[str]:
    errors = Counter(result for result in results if isinstance(result, str))
    problems = [f"{count} requests failed: {error}" for error, count in errors.items()]
    has_replies = errors.total() < len(results)
    if has_replies and (hit_rate is None or abs(hit_rate - workload.cache_hit_rate) > CACHE_HIT_TOLERANCE):
        found = "none" if hit_rate is None else f"{hit_rate:.0%}"
        problems.append(
            f"the prefix-cache hit rate should be {workload.cache_hit_rate:.0%}, and the server reports {found}"
        )
    return problems


def _summary(results: Sequence[Reply | str], workload: Workload, started: float, ended: float) -> dict[str, Any]:
    replies = [reply for reply in results if isinstance(reply, Reply)]
    first_tokens = [r.time_to_first_token for r in replies]
    gaps = [gap for r in replies for gap in r.token_gaps()]
    rates = [rate for reply in replies if (rate := reply.decode_rate)]
    hit_rate = _cache_hit_rate(replies, workload)
    steps = sum(reply.meta.get("spec_verify_ct") or 0 for reply in replies)
    tokens = sum(reply.tokens for reply in replies)
    return {
        "requests": len(results),
        "success_rate": len(replies) / len(results),
        "seconds": ended - started,
        "output_tokens": tokens,
        "tokens_per_second": tokens / (ended - started),
        "decode_tokens_per_second": statistics.median(rates) if rates else None,
        "ttft": {f"p{p}": percentile(first_tokens, p) for p in (50, 95, 99)},
        "inter_token": {f"p{p}": percentile(gaps, p) for p in (50, 95, 99)},
        "cache_hit_rate": hit_rate,
        "tokens_a_step": tokens / steps if steps else None,
        "problems": _problems(results, hit_rate, workload),
        "samples": {
            "ttft": first_tokens,
            "decode_rate": rates,
            "seconds": [r.time_to_first_token + r.decode_seconds for r in replies],
        },
    }


def knee_of(points: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """The last rate before one at which a request fails or the p95 TTFT is over the limit."""
    knee = None
    for point in sorted(points, key=lambda point: point["rate"]):
        if point["success_rate"] < 1 or point["ttft"]["p95"] > KNEE_SECONDS:
            break
        knee = {"rate": point["rate"], "tokens_per_second": point["tokens_per_second"]}
    return knee
