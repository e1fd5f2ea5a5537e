"""A server with sglang's routes and fields that acts out one fault, or none. Its timing is a script, not a model.

As a program it takes sglang's own arguments, and its script from the variable SCRIPT (JSON).
"""

import argparse
import contextlib
import json
import math
import os
import random
import re
import signal
import sys
import time
import zlib
from dataclasses import dataclass

from tests.helpers.scripted_chat import chat_response, is_the_gates
from tests.helpers.scripted_model import ScriptedModel
from tests.helpers.servers import serving

ANSWERS = {"France is": " Paris.", "22 =": " 42", "Thursday,": " Friday,", "left is": " right.", "vault is": " 739214."}
# GLM-5.2 at depth 5: the share of steps in which each draft was accepted (vllm-project/recipes PR 561).
REAL_ACCEPTANCE = [count / 45009 for count in (42166, 30037, 12771, 3723, 1062)]
MOE_MISS = (
    "[aiter] [fused_moe] using 2stage default for (256, {tokens}, 6144, 512, 257, 9, 'ActivationType.Silu', 'torch.bfloat16', "
    "'torch.float4_e2m1fn_x2', 'torch.float4_e2m1fn_x2', 'QuantType.per_1x32', True, False)"
)


WORDS = [
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "times",
    "is",
    "and",
    "then",
    "the",
    "of",
    "a",
    "next",
    "last",
    "more",
]


def continuation(prompt, tokens, seed=0):
    """A word for each token, the same on every server."""
    rng = random.Random(f"{prompt[-40:]} {seed}")
    return [f" {rng.choice(WORDS)}" for _ in range(tokens)]


@dataclass
class Script:
    depth: int = 0
    fault: str = ""
    faulty_from: int = 4  # the least depth at which the fault shows
    key: str | None = None
    device: str = "cuda"  # as ROCm's torch calls an AMD GPU too
    model: str = "toy/model"
    chunk: int = 16384
    longest_input: int = 200_000
    first_token_seconds: float = 0.0
    step_seconds: float = 0.0002
    steps_a_chunk: int = 16
    noise: float = 0.0
    seed: int = 0
    wrong_share: float = 0.0
    answers_left: float = math.inf  # then it dies
    tells_time: bool = True  # each chunk says when it is due, for `scripted_clock`, and only the first is waited for

    def __post_init__(self):
        self.rng, self.prompts, self.texts = random.Random(self.seed), [], set()
        self.long_replies, self.is_soaked = 0, False
        if self.fault == "depth-lowered":
            self.depth = min(self.depth, 3)

    def has(self, fault):
        return self.fault == fault and self.depth >= self.faulty_from

    def present_fault(self):
        return self.fault if self.has(self.fault) else ""

    def answer(self, request):
        started = time.perf_counter()  # reading a long prompt is part of the scripted wait
        body = json.loads(request.body() or "{}")
        is_exempt = request.path.startswith(("/health", "/metrics"))  # as in sglang's utils/auth.py
        if self.key and not is_exempt and request.headers.get("Authorization") != f"Bearer {self.key}":
            return request.reply(401, {"error": "Unauthorized"})
        if request.path == "/server_info":
            spec = {
                "speculative_algorithm": "EAGLE" if self.depth else None,
                "speculative_num_steps": self.depth or None,
            }
            rest = {"api_key": "hunter2", "model_path": self.model, "device": self.device, "tool_call_parser": "glm47"}
            rest |= {"reasoning_parser": "glm45", "chunked_prefill_size": self.chunk}
            rest["max_req_input_len"] = self.longest_input
            return request.reply(200, {**spec, **rest, "internal_states": [spec]})
        if request.path == "/flush_cache":
            self.prompts.clear()
        if request.path == "/v1/tokenize":
            return request.reply(
                200, {"tokens": [zlib.crc32(word.encode()) % 30000 for word in body["prompt"].split()]}
            )
        if request.path == "/v1/chat/completions":
            return self.chat(request, body)
        if request.path == "/v1/completions":
            a, b = map(int, re.findall(r"(\d+) \+ (\d+)", str(body["prompt"]))[-1])
            return request.reply(
                200, {"choices": [{"index": 0, "text": f" It is {a + b + (a % 100 < self.wrong_share * 100)}."}]}
            )
        if request.path != "/generate":
            return request.reply(503 if self.has("unhealthy-after-abort") and self.is_soaked else 200)
        if len(body.get("input_ids") or body["text"].split()) > self.longest_input:
            return request.reply(400, {"error": {"message": "The input is longer than the model's context length"}})
        if not body.get("stream"):
            return request.reply(200, ScriptedModel(self.depth, self.present_fault()).answer(body))
        self.answers_left -= 1
        self.generate(request, body, started)

    def chat(self, request, body):
        """It does sums, and plays both parts of a call in which the customer asks for a price."""
        last, message = body["messages"][-1], {"role": "assistant", "content": "###STOP###"}
        if self.has("chat-fails"):
            return request.reply(400, {"message": "no chat template"})
        if is_the_gates(body):
            return request.reply(200, chat_response(body, self.present_fault()))
        if found := re.search(r"(\d+) \+ (\d+)", str(last["content"])):
            is_wrong = int(found[1]) % 100 < self.wrong_share * 100 and body["seed"] == 0 and body["temperature"] == 1
            letter = re.search(rf"([A-D])\) {int(found[1]) + int(found[2]) + is_wrong}\b", last["content"])[1]
            message["content"] = f"ANSWER: {letter}"
        elif "Begin the interaction" in str(last["content"]):
            message["content"] = "How much?"
        elif last["content"] == "How much?" and not self.wrong_share:
            call = {"name": "calculate", "arguments": '{"expression": "6 * 7"}'}
            message |= {"content": None, "tool_calls": [{"id": "1", "type": "function", "function": call}]}
        elif last["role"] == "tool":
            message["content"] = f"It costs {last['content']}."
        about = {"id": "1", "object": "chat.completion", "created": 0, "model": self.model}
        request.reply(200, {**about, "choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})

    def steps(self, tokens):
        """How many drafts each step has accepted."""
        accepted, most = [], 0 if self.has("nothing-accepted") else 3 if self.has("step-4-unused") else self.depth
        most = 4 if self.has("step-5-unused") else most
        while sum(accepted) + len(accepted) < tokens - 1:
            if self.has("step-4-rare"):
                accepted.append(4 if not accepted and self.long_replies % 8 == 2 else 3)
            elif self.fault == "real-acceptance":
                draw = self.rng.random()
                accepted.append(sum(draw < share for share in REAL_ACCEPTANCE[: self.depth]))
            else:
                accepted.append(max(most - (len(accepted) % 3 == 0), 0))
        return accepted

    def words(self, prompt, tokens, is_hit):
        """The text of each token."""
        words = continuation(prompt, tokens)
        words[0] = next((answer for end, answer in ANSWERS.items() if prompt.endswith(end)), words[0])
        if (self.has("garbage") and len(prompt) > 5000) or (self.has("wrong-on-hit") and is_hit and len(prompt) > 500):
            return ["!"] * tokens
        if self.has("wrong-under-load") and self.is_soaked:
            return continuation(prompt, tokens, seed=1)
        for fault, kept, rest in [
            ("turns-to-bangs", 12, ["!"] * tokens),
            ("ends-in-bangs", 230, ["!"] * tokens),
            ("all-bangs", 0, ["!"] * tokens),
            ("empty", 0, [""] * tokens),
            ("loops", 20, continuation(prompt, 9) * tokens),
            ("broken-characters", 100, ["\ufffd", *words]),
        ]:
            if self.has(fault) and tokens > 16:
                return (words[:kept] + rest)[:tokens]
        return words

    def pace(self, tokens):
        slow = 25 if self.has("slowdown") else 1
        slow *= 2.6 if self.has("erratic") and tokens > 16 and self.long_replies % 2 else 1
        slow *= 3 if self.has("slow-after-abort") and self.is_soaked else 1
        return self.step_seconds * self.rng.lognormvariate(0, self.noise) * slow

    def generate(self, request, body, started):
        sampling, prompt, ids = body["sampling_params"], body.get("text", ""), body.get("input_ids", [])
        tokens = sampling["max_new_tokens"]
        if self.answers_left < 0 or (self.has("dies-under-load") and self.is_soaked):
            return request.connection.close()
        if self.has("dies-at-32k") and len(prompt.split()) >= 32768:
            return request.connection.close()
        if (self.has("hang") and tokens > 16) or (self.has("hangs-under-load") and self.is_soaked):
            time.sleep(5)
            return request.connection.close()
        self.long_replies += tokens > 16
        self.is_soaked |= tokens == 512  # only the soak asks for as many, in the requests that it hangs up on
        if ids:
            cached = len(os.path.commonprefix([ids, self.prompts[0]])) if self.prompts else 0  # noqa: RUF071
            self.prompts += [] if self.prompts else [ids]
        else:
            cached = len(prompt.split()) * (prompt in self.texts)
            self.texts.add(prompt)
        if self.has("ends-early") and tokens > 20:
            tokens = 20
        if self.has("stops-when-free") and not sampling["ignore_eos"]:
            tokens = 2
        words, accepted, step = self.words(prompt, tokens, cached), self.steps(tokens), self.pace(tokens)
        meta = {
            "prompt_tokens": len(ids) or len(prompt.split()),
            "cached_tokens": 0 if self.fault == "no-cache" else cached,
        }
        due, count = self.first_token_seconds, 1
        request.start_chunks("text/event-stream")
        groups = [
            [],
            *(accepted[start : start + self.steps_a_chunk] for start in range(0, len(accepted), self.steps_a_chunk)),
        ]
        for group in groups:
            due, count = due + step * len(group), min(count + sum(group) + len(group), tokens)
            time.sleep(max(started + (self.first_token_seconds if self.tells_time else due) - time.perf_counter(), 0))
            meta |= {"completion_tokens": count, "finish_reason": None, "due": due if self.tells_time else None}
            if count == tokens:
                if self.has("cut-stream"):
                    request.close_connection = True
                    return
                histogram = [accepted.count(drafts) for drafts in range(self.depth + 1)]
                meta["finish_reason"] = {"type": "length" if tokens == sampling["max_new_tokens"] else "stop"}
                if self.depth:
                    meta |= {"spec_verify_ct": len(accepted), "spec_correct_drafts_histogram": histogram}
            request.chunk(b"data: %s\n\n" % json.dumps({"text": "".join(words[:count]), "meta_info": meta}).encode())
        request.chunk(b"data: [DONE]\n\n")
        request.chunk(b"")


@contextlib.contextmanager
def scripted(port=0, address="127.0.0.1", **script):
    plan = Script(**script)
    with serving(lambda request: plan.answer(request), port, address=address) as host:
        yield f"http://{host}"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--log-level", default="info")
    parser.add_argument("--port", type=int)
    parser.add_argument("--api-key")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--speculative-num-steps", type=int, default=0)
    args, script = parser.parse_known_args()[0], json.loads(os.environ.get("SCRIPT", "{}"))
    print(f"server_args=ServerArgs(host={args.host!r}, api_key={args.api_key!r}, admin_api_key=None)")
    print("Load weight begin.", flush=True)
    if script.get("fault") == "crash-at-load":
        sys.exit("AssertionError: assert param_data.shape == loaded_weight.shape")
    if script.get("fault") == "moe-fallback":
        print(MOE_MISS.format(tokens=8), flush=True)
    print(script.get("log", ""), "log level:", os.environ.get("AITER_LOG_LEVEL"), args.log_level, flush=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Subprocess scheduler_0 (pid=7) crashed with exit code -15."))
    flags = {"device": args.device, "depth": args.speculative_num_steps, "key": args.api_key}
    with scripted(args.port, args.host, **flags | script):
        time.sleep(900)


if __name__ == "__main__":
    main()
