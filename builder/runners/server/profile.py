"""A serve profile: how a sglang server is launched."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any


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
        sizes = {"DP": self.dp, "EP": self.ep}
        return "x".join([f"TP{self.tp}", *(f"{name}{size}" for name, size in sizes.items() if size > 1)])

    @property
    def gpus(self) -> int:
        """Data-parallel attention splits the TP group. From sglang 1.0 it is --attn-dp-size, and `dp` is replicas."""
        sharing = self.tp if "--enable-dp-attention" in self.args else self.tp * self.dp
        stages = self.value_of("--pp-size") or self.value_of("--pipeline-parallel-size") or ""
        return sharing * (int(stages) if stages.isdigit() else 1)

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
