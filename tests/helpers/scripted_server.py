"""A server with sglang's routes and fields that acts out one fault, or none. Its timing is a script, not a model.

As a program it takes sglang's own arguments, and its script from the variable SCRIPT (JSON).
"""

import argparse
import contextlib
import json
import os
import random
import re
import sys
import time
from dataclasses import dataclass

from tests.helpers.servers import serving

ANSWERS = {"France is": " Paris.", "22 =": " 42", "Thursday,": " Friday,", "left is": " right.", "vault is": " 739214."}
MOE_MISS = (
    "[aiter] [fused_moe] using 2stage default for (256, {tokens}, 6144, 512, 257, 9, 'ActivationType.Silu', 'torch.bfloat16', "
    "'torch.float4_e2m1fn_x2', 'torch.float4_e2m1fn_x2', 'QuantType.per_1x32', True, False)"
)


@dataclass
class Script:
    depth: int = 0
    fault: str = ""
    device: str = "cuda"  # as ROCm's torch calls an AMD GPU too
    first_token_seconds: float = 0.0
    step_seconds: float = 0.0002
    steps_a_chunk: int = 16
    noise: float = 0.0
    seed: int = 0
    wrong_share: float = 0.0
    tells_time: bool = True  # a reply says when each chunk was due, for `scripted_clock`

    def __post_init__(self):
        self.rng, self.prompts = random.Random(self.seed), []
        if self.fault == "depth-lowered":
            self.depth = min(self.depth, 3)

    def has(self, fault):
        return self.fault == fault and self.depth >= 4

    def answer(self, request):
        started = time.perf_counter()  # reading a long prompt is part of the scripted wait
        body = json.loads(request.body() or "{}")
        if request.path == "/server_info":
            spec = {
                "speculative_algorithm": "EAGLE" if self.depth else None,
                "speculative_num_steps": self.depth or None,
            }
            rest = {"api_key": "hunter2", "model_path": "toy/model", "device": self.device}
            return request.reply(200, {**spec, **rest, "internal_states": [spec]})
        if request.path == "/flush_cache":
            self.prompts.clear()
        if request.path == "/v1/completions":
            a, b = map(int, re.findall(r"(\d+) \+ (\d+)", str(body["prompt"]))[-1])
            return request.reply(
                200, {"choices": [{"index": 0, "text": f" It is {a + b + (a % 100 < self.wrong_share * 100)}."}]}
            )
        return self.generate(request, body, started) if request.path == "/generate" else request.reply(200)

    def steps(self, tokens):
        """How many drafts each step has accepted."""
        accepted, most = [], 0 if self.has("nothing-accepted") else 3 if self.has("step-4-unused") else self.depth
        while sum(accepted) + len(accepted) < tokens - 1:
            accepted.append(max(most - (len(accepted) % 3 == 0), 0))
        return accepted

    def generate(self, request, body, started):
        due, timeline = self.first_token_seconds, []
        prompt, tokens, ids = body.get("text", ""), body["sampling_params"]["max_new_tokens"], body.get("input_ids", [])
        cached = (
            0 if self.fault == "no-cache" or not self.prompts else len(os.path.commonprefix([ids, self.prompts[0]]))  # noqa: RUF071
        )
        self.prompts += [] if self.prompts else [ids]
        text = next(
            (answer for end, answer in ANSWERS.items() if prompt.endswith(end)), f" and so on, {len(prompt)}" * 5
        )
        if (self.has("garbage") and len(prompt) > 5000) or (self.has("diverges") and tokens > 16):
            text = "!!!!!!!!"
        if self.has("hang") and tokens > 16:
            time.sleep(5)
            return request.connection.close()
        accepted, count = self.steps(tokens), 1
        step = self.step_seconds * self.rng.lognormvariate(0, self.noise) * (25 if self.has("slowdown") else 1)
        request.start_chunks("text/event-stream")
        groups = [
            [],
            *(accepted[start : start + self.steps_a_chunk] for start in range(0, len(accepted), self.steps_a_chunk)),
        ]
        for group in groups:
            due, count = due + step * len(group), min(count + sum(group) + len(group), tokens)
            time.sleep(max(started + due - time.perf_counter(), 0))
            timeline.append((due, count))
            meta = {
                "prompt_tokens": len(ids) or len(prompt.split()),
                "completion_tokens": count,
                "cached_tokens": cached,
                "finish_reason": None,
            }
            if count == tokens:
                if self.has("cut-stream"):
                    request.close_connection = True
                    return
                histogram = [accepted.count(drafts) for drafts in range(self.depth + 1)]
                meta |= {"finish_reason": {"type": "length"}, "timeline": timeline if self.tells_time else None}
                meta |= (
                    {"spec_verify_ct": len(accepted), "spec_correct_drafts_histogram": histogram} if self.depth else {}
                )
            request.chunk(b"data: %s\n\n" % json.dumps({"text": text + " word" * count, "meta_info": meta}).encode())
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
    parser.add_argument("--port", type=int)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--speculative-num-steps", type=int, default=0)
    args, script = parser.parse_known_args()[0], json.loads(os.environ.get("SCRIPT", "{}"))
    print("Load weight begin.", flush=True)
    if script.get("fault") == "crash-at-load":
        sys.exit("AssertionError: assert param_data.shape == loaded_weight.shape")
    if script.get("fault") == "moe-fallback":
        print(MOE_MISS.format(tokens=8), flush=True)
    with scripted(args.port, args.host, **{"device": args.device, "depth": args.speculative_num_steps, **script}):
        time.sleep(900)


if __name__ == "__main__":
    main()
