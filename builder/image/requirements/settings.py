"""How much a run of the gate asks of an image, so that runs can be compared with each other and with a need."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from builder.support.json_records import JsonRecord

ALLOW_UNTUNED = "--allow-untuned"
_LOWER_IS_STRICTER = ("max_step_seconds",)
_LOAD = ("long_context_words", "soak_seconds", "soak_clients")
# The limits that can change the result of each kind of check. The edition bears on all.
_LIMITS_OF = {
    "step-time": ("max_step_seconds",),
    "accepts": ("deep_acceptance",),
    "long-context": ("long_context_words",),
    "responds": ("long_context_words",),
    "soak": _LOAD,
    "healthy-after-soak": _LOAD,
    "log": _LOAD,
}


@dataclass(frozen=True)
class GateSettings(JsonRecord):
    setup: Mapping[str, str]  # the model, the GPU, and a hash of each profile
    limits: Mapping[str, float]
    keys: frozenset[str] = frozenset()  # hashes of the MoE keys that must have rows
    signatures: frozenset[str] = frozenset()  # hashes of those that were looked for, beyond the built-in ones
    excuses: frozenset[str] = frozenset()  # what the log check lets through

    def other_setup(self, wanted: "GateSettings") -> list[str]:
        differing = [name for name, value in self.setup.items() if wanted.setup.get(name, value) != value]
        return [
            f"its {name} has other arguments"
            if name.startswith("profile ")
            else f"its {name} is {self.setup[name]}, not {wanted.setup[name]}"
            for name in differing
        ]

    def looser_limits(self, wanted: "GateSettings") -> list[str]:
        found = []
        for name, limit in wanted.limits.items():
            own = self.limits.get(name)
            if own is None:
                found.append(f"it has no {name}")
            elif own > limit if name in _LOWER_IS_STRICTER else own < limit:
                found.append(f"its {name} is {own:g}, not {limit:g}")
        if lacking := wanted.keys - self.keys:
            found.append(f"it leaves out {len(lacking)} required MoE shapes")
        if lacking := wanted.signatures - self.signatures:
            found.append(f"it leaves out {len(lacking)} log signatures")
        return found + [f"it lets through {excuse}" for excuse in sorted(self.excuses - wanted.excuses)]

    def shortfalls(self, wanted: "GateSettings") -> list[str]:
        """Why a pass at this strength does not show a pass at that one. Nothing, if it does."""
        return [*self.other_setup(wanted), *self.looser_limits(wanted)]

    def covers_check(self, kind: str, other: "GateSettings") -> bool:
        """Whether it asks as much as `other` of one kind of check, whatever their setups."""
        bearing = replace(
            other,
            limits={n: limit for n, limit in other.limits.items() if n in ("edition", *_LIMITS_OF.get(kind, ()))},
            keys=other.keys if kind == "tuned-rows" else frozenset(),
            signatures=other.signatures if kind == "log" else frozenset(),
            excuses=other.excuses if kind == "log" else self.excuses,
        )
        return not self.looser_limits(bearing)
