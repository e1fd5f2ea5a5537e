"""Which servers the gate starts for a profile, and the names of the checks on each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from builder.recipe.accept import Accept
from builder.recipe.manifest import CHAT_CHECK, GATED_DEPTH
from builder.runners.server.profile import Profile

SHALLOW = GATED_DEPTH - 1
_ON_EVERY_SERVER = ("starts", "depth", "known-answers", "long-context", "responds", "whole-replies", "steady", "log")


def depth_name(depth: int) -> str:
    return f"depth-{depth}" if depth else "no-speculation"


def own_depth(profile: Profile) -> int:
    return profile.speculation.steps if profile.speculation else 0


def at_depth(profile: Profile, depth: int) -> Profile:
    spec = profile.speculation
    if spec is None or depth == spec.steps:
        return profile
    return replace(profile, speculation=replace(spec, steps=depth, draft_tokens=depth + 1) if depth else None)


class GateServer(NamedTuple):
    depth: int
    is_gated: bool  # the others are there to be compared with
    is_soaked: bool

    @property
    def scores_others(self) -> bool:
        """It starts once the profile's other servers have replied."""
        return self.depth == 0 and not self.is_gated

    @property
    def baselines(self) -> list[int]:
        """The depths that it must not be slower than."""
        return [depth for depth in (SHALLOW, 0) if self.is_gated and depth < self.depth]

    @property
    def checks(self) -> list[str]:
        names = list(_ON_EVERY_SERVER)
        if self.is_gated:
            names += ["step-time", "sampling", CHAT_CHECK]
            if self.depth:
                names += ["accepts", "agrees-with-no-speculation"]
            names += [f"not-slower-than-{depth_name(depth)}" for depth in self.baselines]
        return names + (["soak", "healthy-after-soak"] if self.is_soaked else [])


def gate_servers_for(profile: Profile, accept: Accept, depths: Sequence[int] = ()) -> list[GateServer]:
    """Depth 4 and the profile's own, or else `depths`; then the baselines."""
    own = own_depth(profile)
    if not own:
        return [GateServer(0, True, True)]
    by_default = [own] if accept.reason_for_depth(profile.name) else [GATED_DEPTH, own]
    gated = sorted(set(depths or by_default))
    soaked = own if own in gated else gated[-1]
    planned_servers = [GateServer(depth, True, depth == soaked) for depth in gated]
    # Depth 3 is there to be timed, which a server on the CPU is not.
    if gated[-1] > SHALLOW and SHALLOW not in gated and not profile.on_cpu:
        planned_servers.append(GateServer(SHALLOW, False, False))
    return [*planned_servers, GateServer(0, False, False)]


def server_id(profile: str, depth: int) -> str:
    """A check's id is this, a slash and its kind. Unlike its name, it is the same in every report."""
    return f"{profile}/{depth_name(depth)}"
