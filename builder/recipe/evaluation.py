"""`[eval]`: what is scored, how, and what a release must reach."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from builder.support.errors import BadInput

LOCAL = "local"
GSM8K = "gsm8k"
GPQA = "gpqa-diamond"
TAU2 = "tau2"
TAU2_TASKS = ("tau2-airline", "tau2-retail", "tau2-telecom")
CHAT_TASKS = (GPQA, *TAU2_TASKS)
MAX_SEEDS = 64


@dataclass(frozen=True)
class Requirement:
    task: str | None = None  # by default, each
    metric: str | None = None
    floor: float | None = None
    reference: Path | None = None
    max_drop: float | None = None


@dataclass(frozen=True)
class Evaluation:
    tasks: tuple[str, ...] = ()
    data: Path | None = None
    limit: int = 200
    shots: int = 5
    profile: str | None = None
    seeds: int | None = None
    temperature: float = 1.0
    max_tokens: int | None = None
    max_turns: int = 100
    user_model: str | None = None
    user_url: str | None = None
    require: tuple[Requirement, ...] = ()

    @property
    def runs(self) -> list[str]:
        """The tasks as a harness runs them."""
        if self.data and self.tasks in ((), (GSM8K,)):
            return [LOCAL]
        parts = (part for task in self.tasks or (GSM8K,) for part in (TAU2_TASKS if task == TAU2 else [task]))
        return list(dict.fromkeys(parts))

    def method_of(self, task: str) -> dict[str, Any]:
        """Two scores can be compared only if this is equal."""
        if task == GPQA:
            sampling = {"temperature": self.temperature, "max_tokens": self.max_tokens}
            return {"limit": self.limit, "seeds": self.seeds or 2, **sampling}
        if task in (TAU2, *TAU2_TASKS):
            return {
                "limit": self.limit,
                "seeds": self.seeds or 1,
                "max_tokens": self.max_tokens,
                "max_turns": self.max_turns,
                "user": self.user_model,
            }
        return {"limit": self.limit, "shots": self.shots}

    def check(self, where: str) -> None:
        if self.data and (len(self.runs) > 1 or self.runs[0] not in (LOCAL, *CHAT_TASKS)):
            forms = ", ".join((GSM8K, *CHAT_TASKS))
            raise BadInput(
                f"{where}local questions are for one task", hint=f"name the one whose form they have: {forms}"
            )
        if bool(self.user_model) != bool(self.user_url):
            raise BadInput(f"{where}tau2's user needs a model and a URL", hint="give both, or neither")
        if not (1 <= (1 if self.seeds is None else self.seeds) <= MAX_SEEDS and 0 <= self.temperature <= 2):
            raise BadInput(
                f"{where}the sampling is out of range", hint=f"give 1 to {MAX_SEEDS} seeds, and a temperature to 2"
            )
        if 0 in (self.max_turns, self.max_tokens):
            raise BadInput(f"{where}a limit of 0 turns or tokens allows no answer", hint="raise it, or leave it out")
        for each in self.require:
            if (each.reference is None) != (each.max_drop is None) or (each.floor is None and each.reference is None):
                raise BadInput(f"{where}a requirement is incomplete", hint="give floor, or reference with max_drop")
