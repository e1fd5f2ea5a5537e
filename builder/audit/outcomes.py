"""Whether each profile's server starts, as far as its dry runs show."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from builder.dryrun.findings import Finding

Outcome = Literal["does not start", "stops at a request", "checked in part", "starts"]


@dataclass
class ServerOutcome:
    """Of one profile at one draft depth."""

    depth: int
    findings: list[Finding] = field(default_factory=list)
    is_whole: bool = True  # all of it ran

    @property
    def outcome(self) -> Outcome:
        stops = {finding.stops for finding in self.findings}
        if "start" in stops:
            return "does not start"
        if "request" in stops:
            return "stops at a request"
        return "starts" if self.is_whole else "checked in part"


def worst(servers: Iterable[ServerOutcome]) -> Outcome:
    order: Sequence[Outcome] = ("does not start", "stops at a request", "checked in part", "starts")
    return min((server.outcome for server in servers), key=order.index)


def in_words(servers: Sequence[ServerOutcome]) -> str:
    """The worst outcome, with its depths if the profile speculates."""
    outcome = worst(servers)
    depths = sorted(server.depth for server in servers if server.outcome == outcome)
    if [server.depth for server in servers] == [0] or (outcome != "starts" and len(depths) == len(servers)):
        return outcome
    return f"{outcome} at depth{'s' * (len(depths) > 1)} {', '.join(map(str, depths))}"
