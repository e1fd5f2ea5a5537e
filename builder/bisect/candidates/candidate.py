"""A candidate is a recipe taken apart into slots, so that any slot can hold the good end's part or the bad end's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from builder.recipe.manifest import Pin
from builder.support.files import content_key
from builder.support.secrets import redact

# Sources come first: the good end's patches carry forward to them, while the bad end's may not carry back.
COMPONENTS = ("sglang", "aiter", "base", "packages", "patches", "tables", "settings")


class Slot(NamedTuple):
    component: str
    name: str = ""


BASE = Slot("base")
METHOD = Slot("method")
WHOLE_TABLES = Slot("tables")


@dataclass(frozen=True)
class Part:
    identity: str
    label: str = field(compare=False)
    value: Any = field(compare=False)
    link: str | None = field(default=None, compare=False)


Swap = Mapping[Slot, Part | None]  # None empties the slot
FROM_SOURCE = Part("source", "a source build", None)


@dataclass(frozen=True)
class Base:
    ref: str
    package_paths: Mapping[str, str]
    presumed: Mapping[str, Pin]  # what its recipe says it holds, for a base that does not say so itself


@dataclass(frozen=True)
class Candidate:
    parts: Mapping[Slot, Part]

    @cached_property
    def key(self) -> str:
        return content_key(sorted((*slot, part.identity) for slot, part in self.parts.items()))[:24]

    def swapped(self, *swaps: Swap) -> "Candidate":
        parts: dict[Slot, Part | None] = dict(self.parts)
        for swap in swaps:
            parts.update(swap)
        return Candidate({slot: part for slot, part in parts.items() if part})

    def of(self, component: str) -> dict[str, Any]:
        return {slot.name: part.value for slot, part in self.parts.items() if slot.component == component}

    def pin(self, upstream: str) -> Pin:
        pin: Pin = self.parts[Slot(upstream)].value
        return pin

    @property
    def base(self) -> Base | None:
        return self.parts[BASE].value if BASE in self.parts else None

    def swap_to(self, other: "Candidate", component: str) -> Swap:
        """What turns this candidate's component into the other's: changes in the other's order, then removals."""
        slots = dict.fromkeys(slot for slot in [*other.parts, *self.parts] if slot.component == component)
        return {slot: other.parts.get(slot) for slot in slots if other.parts.get(slot) != self.parts.get(slot)}

    def swap_to_all(self, other: "Candidate") -> Swap:
        return {**dict.fromkeys(self.parts), **other.parts}


def web_page(git: str, path: str) -> str | None:
    """A page of a repository that is hosted in GitHub's manner."""
    address = re.sub(r"^(?:ssh://)?git@([^:/]+)[:/]", r"https://\1/", redact(git)).rstrip("/").removesuffix(".git")
    return f"{address}/{path}" if address.startswith(("https://", "http://")) else None


def source_part(pin: Pin) -> Part:
    if not pin.is_remote:
        return Part(pin.label, pin.label, pin, pin.image)
    if pin.release:
        return Part(f"release {pin.release}", pin.release, pin, web_page(pin.git, f"releases/tag/v{pin.release}"))
    return Part(f"commit {pin.commit}", str(pin.commit)[:12], pin, web_page(pin.git, f"commit/{pin.commit}"))
