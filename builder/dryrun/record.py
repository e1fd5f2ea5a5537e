"""What happened in one dry run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from builder.runners.server.profile import Profile

Event = Mapping[str, Any]


@dataclass(frozen=True)
class DryRun:
    profile: Profile
    events: list[Event]  # of every try, if it was run again to get past a fault

    def all(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["event"] == kind]

    def last(self, kind: str) -> Event:
        return next(reversed(self.all(kind)), {})

    def by_role(self, kind: str) -> dict[str, Event]:
        """The last such event of the target and of the draft."""
        return {event["role"]: event for event in self.all(kind)}

    @property
    def settings(self) -> Mapping[str, Any]:
        """The server's arguments as sglang resolved them."""
        return dict(self.last("settings").get("values", {}))

    @property
    def weight_bytes(self) -> int:
        """On one GPU: as loaded or as prepared, whichever is more."""
        events = self.all("weights")
        return sum(max(e["bytes"] for e in events if e["role"] == role) for role in self.by_role("weights"))

    @property
    def triton_configs(self) -> list[Event]:
        """Without the file for the down projection, sglang takes the other's settings."""
        return [event for event in self.all("triton-moe") if not event["file"].endswith("_down.json")]

    @property
    def has_started(self) -> bool:
        return bool(self.all("started"))

    def to_json(self) -> dict[str, Any]:
        return {
            "profile": self.profile.name,
            "layout": self.profile.layout,
            "started": self.has_started,
            "weight_bytes": self.weight_bytes or None,
            "kv_tokens": self.last("started").get("kv_tokens"),
            "attention_backends": sorted({event["name"] for event in self.all("backend")}),
            "passes": [f"{event['role']} {event['mode'].lower()}" for event in self.all("pass")],
            "weights_loaded": sorted(self.by_role("loaded")),
            "jit_kernels": sorted({file for event in self.all("jit") for file in event["files"]}),
            "peak_bytes": max((event["peak_bytes"] for event in self.all("end")), default=None),
        }
