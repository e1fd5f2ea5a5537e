"""What happened in one dry run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from builder.dryrun.simulator import events
from builder.dryrun.simulator.events import (
    REQUESTS,
    AttentionBackendBuilt,
    Error,
    Event,
    JitKernelLoaded,
    LimitReached,
    ModelBuilt,
    PassRun,
    ProcessEnded,
    RequestServed,
    ServerStarted,
    SettingsResolved,
    TritonConfigLookedUp,
    WeightsLoaded,
    WeightsSized,
)
from builder.runners.server.profile import Profile

_E = TypeVar("_E", bound=Event)
_OfAModel = TypeVar("_OfAModel", ModelBuilt, WeightsSized, WeightsLoaded)


def event_from(line: Mapping[str, Any]) -> Event:
    event: Event = msgspec.convert(line, getattr(events, line["event"]))
    return event


def line_of(event: Event) -> dict[str, Any]:
    return {"event": type(event).__name__, **msgspec.to_builtins(event)}


def first_failure(sent: Iterable[Event]) -> str | None:
    return next((each.message for each in sent if isinstance(each, Error | LimitReached)), None)


@dataclass(frozen=True)
class DryRun:
    profile: Profile
    events: list[Event]  # of every try, if it was run again to get past a fault
    requests: Sequence[str] = REQUESTS  # the names of the batches that it was to serve

    def all(self, kind: type[_E]) -> list[_E]:
        return [event for event in self.events if isinstance(event, kind)]

    def last(self, kind: type[_E]) -> _E | None:
        return next(reversed(self.all(kind)), None)

    def by_role(self, kind: type[_OfAModel]) -> dict[str, _OfAModel]:
        """The last such event of the target and of the draft."""
        return {event.role: event for event in self.all(kind)}

    @property
    def settings(self) -> Mapping[str, Any]:
        """The server's arguments as sglang resolved them."""
        resolved = self.last(SettingsResolved)
        return resolved.values if resolved else {}

    def weight_bytes_of(self, role: str) -> int:
        """On one GPU: as loaded or as prepared, whichever is more."""
        return max((event.bytes for event in self.all(WeightsSized) if event.role == role), default=0)

    @property
    def weight_bytes(self) -> int:
        return sum(map(self.weight_bytes_of, self.by_role(WeightsSized)))

    @property
    def triton_configs(self) -> list[TritonConfigLookedUp]:
        """Without the file for the down projection, sglang takes the other's settings."""
        return [event for event in self.all(TritonConfigLookedUp) if not event.file.endswith("_down.json")]

    @property
    def largest_batch(self) -> int:
        """In tokens."""
        return max((event.tokens for event in self.all(PassRun)), default=0)

    @property
    def has_started(self) -> bool:
        return bool(self.all(ServerStarted))

    @property
    def refusal_of_the_flags(self) -> str | None:
        return next((error.message for error in self.all(Error) if error.by_parser), None)

    def to_json(self) -> dict[str, Any]:
        started = self.last(ServerStarted)
        return {
            "profile": self.profile.name,
            "layout": self.profile.layout,
            "started": self.has_started,
            "weight_bytes": self.weight_bytes or None,
            "kv_tokens": started.kv_tokens if started else None,
            "attention_backends": sorted({event.name for event in self.all(AttentionBackendBuilt)}),
            "passes": list(dict.fromkeys(f"{event.role} {event.mode.lower()}" for event in self.all(PassRun))),
            "largest_batch": self.largest_batch or None,
            "requests": [event.name for event in self.all(RequestServed)],
            "weights_loaded": sorted(self.by_role(WeightsLoaded)),
            "jit_kernels": sorted({file for event in self.all(JitKernelLoaded) for file in event.files}),
            "peak_bytes": max((event.peak_bytes for event in self.all(ProcessEnded)), default=None),
        }
