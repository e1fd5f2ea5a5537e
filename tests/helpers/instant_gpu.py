"""The gate with no containers and no HTTP, for tests that run it hundreds of times. All of its checks are the real ones."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from builder.gate.workload import ON_A_CPU
from builder.image.build_records import image_to_use
from builder.image.requirements.record import quick_checks
from builder.image.requirements.servers import own_depth, server_id
from builder.runners.interface import Running
from builder.runners.server.client import Reply
from builder.runners.site import Target
from builder.support.errors import Unavailable
from builder.support.verdicts import Check
from tests.helpers.scripted_chat import chat_response
from tests.helpers.scripted_model import ScriptedModel
from tests.helpers.scripted_server import ANSWERS


@dataclass
class InstantServer:
    depth: int
    wrong: str | None
    request_timeout: float = 60

    def info(self):
        speculation = {"speculative_algorithm": "EAGLE", "speculative_num_steps": self.depth} if self.depth else {}
        return {**speculation, "max_req_input_len": 640}

    settings = info

    def is_on_cpu(self):
        return False

    def health(self):
        return 200

    def abandon(self, body, pieces):
        pass

    @contextlib.contextmanager
    def post(self, path, body):
        asked = json.loads(body)
        data = json.dumps(ScriptedModel(self.depth).answer(asked)) if path == "/generate" else chat_response(asked)
        yield SimpleNamespace(content=data, iter_lines=data.splitlines)

    def generate(self, body):
        asked = json.loads(body)
        prompt, tokens = asked["text"], asked["sampling_params"]["max_new_tokens"]
        text = next((answer for end, answer in ANSWERS.items() if prompt.endswith(end)), None)
        if text is None or self.wrong == ("long-context" if "vault" in prompt else "known-answers"):
            text = " ".join(map(str, range(tokens // 2)))
        steps = tokens // (self.depth + 1)
        meta = {"spec_verify_ct": steps, "spec_correct_drafts_histogram": [0] * self.depth + [steps]}
        meta["prompt_tokens"] = len(prompt.split())
        return Reply(text, meta, 0, ((0, 1), (steps / 1000, tokens)))


class InstantGpu:
    """`failing` is the id of a check that fails; `lost_at` names a server, or the `machine`, that cannot be had."""

    def __init__(self, monkeypatch):
        self.failing = self.lost_at = None
        for name in ("open_target", "run_quick", "launched"):
            monkeypatch.setattr(f"builder.gate.smoke.{name}", getattr(self, name))
        monkeypatch.setattr("builder.gate.smoke.is_loaded_here", lambda *_: False)
        small = ON_A_CPU._replace(singly=1, batched=1, greedy_tokens=20, sampled=4)
        monkeypatch.setattr("builder.gate.workload.ON_A_GPU", small)

    def open_target(self, manifest, ref, worker, context, needs_gpu):
        if self.lost_at == "machine":
            raise Unavailable("this machine has no AMD GPU")
        image = image_to_use(manifest, ref, context)[0]
        return Target(None, image.digest, ["gfx950"], image=image)

    def run_quick(self, runner, plan, keys, *_, no_gpu):
        names = quick_checks(plan.smoke_skip, bool(keys))
        return [Check(name, "fail" if name == self.failing else "pass", "scripted") for name in names]

    @contextlib.contextmanager
    def launched(self, runner, profile, model, log, seconds, request_timeout, progress, before_stop, **how):
        name = server_id(profile.name, own_depth(profile))
        if self.lost_at == name:
            raise Unavailable("the node is gone")
        if self.lost_at == f"Ctrl-C at {name}":
            raise KeyboardInterrupt
        Path(log).write_text("The server is fired up\n")
        how["when_ready"](Running(lambda: None), 1.0)
        server, _, kind = (self.failing or "").rpartition("/")
        yield InstantServer(own_depth(profile), kind if server == name else None)
        before_stop(Running(lambda: None))
