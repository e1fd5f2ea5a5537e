"""Switches with which sglang fakes part of its work for a benchmark. Published launch scripts often set them."""

import re
from collections.abc import Mapping, Sequence

from builder.runners.server.profile import Profile
from builder.support.errors import BadInput

# They fake which drafts are accepted, or which experts a token is sent to, and so the reply's tokens.
_VARIABLE = re.compile(r"SGLANG_(\w+_)?SIMULATE_\w+")
_OFF = re.compile(r"|0|0\.0*|-[\d.]+|false|no|n|off", re.IGNORECASE)
_FLAGS = {
    "--load-format": "dummy",
    "--speculative-draft-load-format": "dummy",
    "--disaggregation-transfer-backend": "fake",
    "--ep-dispatch-algorithm": "fake",
}
CONSEQUENCE = "sglang then fakes part of its work, so its replies are wrong and its speed is not real"


def faking_variables(env: Mapping[str, str]) -> list[str]:
    return [name for name, value in env.items() if _VARIABLE.fullmatch(name) and not _OFF.fullmatch(value.strip())]


def is_faking_flag(flag: str, value: str | None) -> bool:
    return flag in _FLAGS and value == _FLAGS[flag]


def switches_in(profile: Profile) -> list[str]:
    flags = [f"{flag} {_FLAGS[flag]}" for flag in _FLAGS if is_faking_flag(flag, profile.value_of(flag))]
    return [*faking_variables(profile.env), *flags]


def refuse_switches(switches: Sequence[str], where: str, hint: str = "remove it") -> None:
    if switches:
        raise BadInput(f"{where} sets {', '.join(switches)}: {CONSEQUENCE}", hint=hint)
