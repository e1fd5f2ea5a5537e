"""The full level on one server, from its first request to the end of its soak."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from builder.gate import full
from builder.gate.chat import check_chat
from builder.gate.full import ServerResults
from builder.gate.soak import soak
from builder.image.requirements.servers import GateServer
from builder.recipe.manifest import CHAT_CHECK, Limits
from builder.runners.server.client import Server
from builder.runners.server.profile import Profile
from builder.support.progress import Progress
from builder.support.verdicts import Check


def with_full_log(profile: Profile) -> Profile:
    """A profile or a base that quietens the log would hide the fallbacks from the gate."""
    sets_level = any(word.split("=")[0] == "--log-level" for word in profile.args)
    args = (*profile.args, "--log-level", "info") if sets_level else profile.args
    return replace(profile, args=args, env={**profile.env, "AITER_LOG_LEVEL": "INFO"})


def can_be_shared(profile: Profile) -> bool:
    """Whether the gate's server at the profile's own depth is the one that a user would start."""
    return with_full_log(profile).args == profile.args and "AITER_LOG_LEVEL" not in profile.env


@dataclass(frozen=True)
class ServerChecker:
    limits: Limits
    progress: Progress
    skipped: Sequence[str] = ()  # by the recipe

    def examine(
        self,
        name: str,
        server: Server,
        planned: GateServer,
        depths: Sequence[int] = (),
        to_score: Sequence[ServerResults] = (),
    ) -> ServerResults:
        """`depths` are those that it may run at, if there is more than the one."""
        depths = depths or [planned.depth]
        with self.progress.task(f"examining {name}"):
            observed = full.observe(name, server, depths, self.limits, is_gated=planned.is_gated, to_score=to_score)
            if planned.is_gated and CHAT_CHECK not in self.skipped and observed.decoded:
                observed.checks.append(check_chat(f"{name}/{CHAT_CHECK}", server))
        if planned.is_soaked and any(check.result == "fail" for check in observed.checks):
            observed.checks.append(Check(f"{name}/soak", "not-run", "the server has failed already"))
        elif planned.is_soaked:
            limits = replace(self.limits, long_context_words=observed.long_context_words)
            with self.progress.lasting(f"soaking {name}", limits.soak_seconds):
                observed.checks += soak(name, server, limits, observed.decoded)
        return observed
