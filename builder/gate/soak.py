"""The soak: many clients at once, with mixed lengths, prefix hits and aborts, and a look at the server afterwards."""

import random
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence

from builder.gate import prompts, speed
from builder.gate.full import decode_round
from builder.gate.replies import flaw_of, flaws_in
from builder.gate.workload import workload_for
from builder.recipe.manifest import Limits
from builder.runners.server.client import Reply, RequestFailed, Server, request_body
from builder.support.verdicts import Check, judged

_SLOWER_AFTERWARDS = 2


class _Soak:
    def __init__(self, server: Server, limits: Limits) -> None:
        self._server = server
        self._limits = limits
        self._reply_lengths = workload_for(server).soak_tokens
        self._deadline = time.monotonic() + limits.soak_seconds
        self._lock = threading.Lock()
        self.counts: Counter[str] = Counter()
        self.problems: list[str] = []
        self.errors: list[BaseException] = []
        self.is_called_off = False

    def client(self, seed: int) -> None:
        """Each does every kind of work at least once, however short the soak."""
        rng = random.Random(seed)
        kinds = [self._known_answer, self._new_document, self._shared_document, self._long_reply, self._abort]
        try:
            while True:
                for work in rng.sample(kinds, len(kinds)):
                    if self.problems or self.errors or self.is_called_off:
                        return
                    self._attempt(work, rng)
                if time.monotonic() >= self._deadline:
                    return
        except BaseException as error:
            self.errors.append(error)

    def _attempt(self, work: Callable[[random.Random], str | None], rng: random.Random) -> None:
        try:
            problem = work(rng)
        except RequestFailed as error:
            problem = error.message
        self._count("requests")
        if problem:
            self.problems.append(problem)

    def _count(self, what: str) -> None:
        with self._lock:
            self.counts[what] += 1

    def _ask(self, prompt: str, answer: str) -> str | None:
        reply = self._server.generate(request_body(prompt, 16))
        self._count("answers")
        if 2 * reply.meta.get("cached_tokens", 0) > reply.meta.get("prompt_tokens", 0):
            self._count("hits")
        wrong = prompts.wrong_answer(reply.text, answer)
        return wrong and f"a wrong answer: {wrong}"

    def _known_answer(self, rng: random.Random) -> str | None:
        return self._ask(*rng.choice(prompts.KNOWN_ANSWERS))

    def _document_length(self, rng: random.Random) -> int:
        return self._limits.long_context_words // rng.choice((1, 2, 4, 8, 16))

    def _new_document(self, rng: random.Random) -> str | None:
        return self._ask(*prompts.long_context(self._document_length(rng), rng.randrange(1, 1 << 30)))

    def _shared_document(self, rng: random.Random) -> str | None:
        return self._ask(*prompts.long_context(self._limits.long_context_words))

    def _long_reply(self, rng: random.Random) -> str | None:
        tokens = rng.choice(self._reply_lengths)
        reply = self._server.generate(request_body(rng.choice(prompts.DECODING), tokens, to_the_end=True))
        return f"early end: a reply has {reply.tokens} tokens of {tokens}" if reply.tokens < tokens else flaw_of(reply)

    def _abort(self, rng: random.Random) -> str | None:
        prompt = rng.choice([prompts.long_context(self._document_length(rng))[0], *prompts.COUNTING])
        self._server.abandon(request_body(prompt, max(self._reply_lengths), to_the_end=True), rng.randint(1, 4))
        self._count("aborts")
        return None


def soak(name: str, server: Server, limits: Limits, before: Sequence[Reply]) -> list[Check]:
    """`before` are the server's replies from before the soak, to compare its pace with."""
    run = _Soak(server, limits)
    started = time.monotonic()
    clients = [threading.Thread(target=run.client, args=(seed,), daemon=True) for seed in range(limits.soak_clients)]
    try:
        for client in clients:
            client.start()
        for client in clients:
            client.join()
    finally:
        run.is_called_off = True
    if run.errors:
        raise run.errors[0]
    counts = run.counts
    seconds = time.monotonic() - started
    load = f"{counts['requests']} requests from {limits.soak_clients} clients in {seconds:.0f} s"
    detail = (
        f"{load}: {counts['answers']} known answers right, {counts['hits']} prefix hits, {counts['aborts']} aborted"
    )
    if run.problems:
        detail = f"{run.problems[0]}; under load, after {load}"
    return [judged(f"{name}/soak", not run.problems, detail), _afterwards(f"{name}/healthy-after-soak", server, before)]


def _afterwards(name: str, server: Server, before: Sequence[Reply]) -> Check:
    if (status := server.health()) != 200:
        return Check(name, "fail", f"/health answers {status}" if status else "/health does not answer")
    try:
        answers = [(server.generate(request_body(prompt, 16)), answer) for prompt, answer in prompts.KNOWN_ANSWERS]
        after = decode_round(server)
    except RequestFailed as error:
        return Check(name, "fail", error.message)
    problems = list(filter(None, (prompts.wrong_answer(reply.text, answer) for reply, answer in answers)))
    problems += flaws_in(prompts.DECODING, after)
    then = speed.step_times(before)
    now = speed.step_times(after)
    pace = "its speed was not compared"
    if then and now and not server.is_on_cpu():
        factor = statistics.median(now) / statistics.median(then)
        pace = f"a step takes {factor:.1f} times as long as before"
        if factor > _SLOWER_AFTERWARDS:
            problems.append(pace)
    return judged(name, not problems, "; ".join(problems) or f"it answers rightly; {pace}")
