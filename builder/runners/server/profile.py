"""A serve profile: how a sglang server is launched."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from builder.support.errors import BadInput

GPUS_IN_A_NODE = 8


@dataclass(frozen=True)
class Speculation:
    steps: int
    topk: int
    draft_tokens: int
    algorithm: str = "EAGLE"


@dataclass(frozen=True)
class Profile:
    name: str
    tp: int = 1
    dp: int = 1
    ep: int = 1
    speculation: Speculation | None = None
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def layout(self) -> str:
        """The factors of its count of GPUs, and then the ways in which those of one TP group share the work."""
        attention = self.dp if self._splits_attention else self._count("--attn-dp-size")
        factors = {"PP": self._stages, "DP": 1 if self._splits_attention else self.dp}
        within = {"attention DP": attention, "EP": self.ep}
        product = "x".join([f"TP{self.tp}", *(f"{name}{size}" for name, size in factors.items() if size > 1)])
        return ", ".join([product, *(f"{name}{size}" for name, size in within.items() if size > 1)])

    def _count(self, *flags: str) -> int:
        return next((int(value) for flag in flags if (value := self.value_of(flag) or "").isdecimal()), 1)

    @property
    def _splits_attention(self) -> bool:
        return "--enable-dp-attention" in self.args

    @property
    def _stages(self) -> int:
        return self._count("--pp-size", "--pipeline-parallel-size")

    @property
    def gpus(self) -> int:
        """Data-parallel attention splits the TP group. From sglang 1.0 it is --attn-dp-size, and `dp` is replicas."""
        return (self.tp if self._splits_attention else self.tp * self.dp) * self._stages

    def require_one_server(self) -> None:
        """For whatever starts a profile as one server on one node."""
        part = self.value_of("--disaggregation-mode")
        if part in ("prefill", "decode"):
            cause = f"is the {part} half of a pair, and answers nothing without the other and a router"
        elif (nodes := self._count("--nnodes")) > 1:
            cause = f"needs {nodes} nodes"
        elif self.gpus > GPUS_IN_A_NODE and not self.on_cpu:
            cause = f"needs {self.gpus} GPUs, and a node has {GPUS_IN_A_NODE}"
        else:
            return
        raise BadInput(
            f"the profile {self.name} ({self.layout}) {cause}; dayzero starts one server on one node",
            hint="use a profile for one node, or start the servers yourself and name them with --url",
        )

    def value_of(self, flag: str) -> str | None:
        words = [part for word in self.args for part in (word.split("=", 1) if word.startswith("--") else [word])]
        return next((value for name, value in reversed(list(pairwise(words))) if name == flag), None)

    @property
    def on_cpu(self) -> bool:
        """Whether it tells sglang, in either of sglang's ways, to use no GPU."""
        flagged = "--device=cpu" in self.args or ("--device", "cpu") in pairwise(self.args)
        return flagged or self.env.get("SGLANG_USE_CPU_ENGINE") == "1"

    def server_args(self, model: str) -> list[str]:
        args = ["--model-path", model, "--tp-size", str(self.tp)]
        if self.dp > 1:
            args += ["--dp-size", str(self.dp)]
        if self.ep > 1:
            args += ["--ep-size", str(self.ep)]
        if spec := self.speculation:
            args += ["--speculative-algorithm", spec.algorithm, "--speculative-num-steps", str(spec.steps)]
            args += ["--speculative-eagle-topk", str(spec.topk)]
            args += ["--speculative-num-draft-tokens", str(spec.draft_tokens)]
        return [*args, *self.args]


_NUMBERS = {"--tp-size": "tp", "--dp-size": "dp", "--ep-size": "ep"}


_SPECULATION = ("algorithm", "num-steps", "eagle-topk", "num-draft-tokens")


def profile_from(name: str, entry: Mapping[str, Any]) -> Profile:
    """The reverse of Profile.server_args."""
    words = list(entry["args"][2:])
    numbers = {}
    speculation = None
    for flag, size in _NUMBERS.items():
        if words[:1] == [flag]:
            numbers[size] = int(words[1])
            words = words[2:]
    if words[:8:2] == [f"--speculative-{word}" for word in _SPECULATION]:
        speculation = Speculation(int(words[3]), int(words[5]), int(words[7]), words[1])
        words = words[8:]
    tp, dp, ep = (numbers.get(size, 1) for size in _NUMBERS.values())
    return Profile(name, tp, dp, ep, speculation, tuple(words), entry["env"])
