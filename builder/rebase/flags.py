"""Carrying a profile's flags to another sglang, by what its own parser says of each."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from builder.dryrun.record import DryRun
from builder.dryrun.runner import DryRunner
from builder.runners.server.profile import Profile, profile_from

_FLAGS = r"--[\w-]+(?:[= ](?:<\w+>|(?!instead\b|and\b)\w[\w.-]*))?(?: --[\w-]+(?:[= ](?:<\w+>|(?!instead\b|and\b)\w[\w.-]*))?)*"
_ADVICE = re.compile(rf"use ({_FLAGS})(?: instead of ({_FLAGS}))?", re.IGNORECASE)
Option = list[str]  # a flag with its values


@dataclass
class CarriedFlags:
    profile: Profile
    review: list[str] = field(default_factory=list)
    not_carried: list[str] = field(default_factory=list)


def _options(words: Sequence[str]) -> list[Option]:
    options: list[Option] = []
    for word in words:
        if word.startswith("--") or not options:
            options.append([word])
        else:
            options[-1].append(word)
    return options


def _split(option: Option) -> Option:
    return [*option[0].split("=", 1), *option[1:]]


def _by_advice(options: list[Option], place: int, advice: str) -> list[Option] | None:
    """As in "use --attn-dp-size <N> instead of --dp-size <N> --enable-dp-attention"."""
    if re.search(r"no effect", advice):
        return options[:place] + options[place + 1 :]
    for found in _ADVICE.finditer(advice.replace(", and --", ", use --")):
        new = _options(found[1].split())
        if not found[2]:
            values = _split(options[place])[1:]
            is_renamed = len(new) == 1 and len(_split(new[0])) == 1
            if "<" not in found[1] and (is_renamed or not values):
                return [*options[:place], *([new[0] + values] if is_renamed else new), *options[place + 1 :]]
            continue
        given = {_split(option)[0]: _split(option) for option in options}
        old = list(map(_split, _options(found[2].split())))
        pairs = [(a, b) for form in old for a, b in zip(form, given.get(form[0], ()), strict=False)]
        if len(pairs) == sum(map(len, old)) and all(a == b or a[0] == "<" for a, b in pairs):
            rest = [option for option in options if _split(option)[0] not in (form[0] for form in old)]
            return rest + [[dict(pairs).get(word, word) for word in option] for option in new]
    return None


def _advice_for(flag: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """None where the flag can stay. A release often drops a flag whose new name only the one before it gave."""
    if flag in new["names"]:
        return str(new["retired"].get(flag, "")) or None
    if flag not in old["names"]:
        return None
    if flag in old["retired"]:
        return str(old["retired"][flag])
    alike = [
        name for name, target in new["names"].items() if target == old["names"][flag] and name not in new["retired"]
    ]
    return f"use {alike[0]}" if alike else "this sglang does not have it, and names no replacement"


def _refusal(run: DryRun) -> str | None:
    return next((str(error["message"]) for error in run.all("error") if error.get("by_parser")), None)


def _profile_with(profile: Profile, options: Sequence[Option]) -> Profile:
    words = [word for option in options for word in option]
    return profile_from(profile.name, {"args": words, "env": profile.env})


def _in_words(options: Sequence[Option], others: Sequence[Option]) -> str:
    return " ".join(word for option in options if option not in others for word in option)


def carry_flags(profile: Profile, before: DryRunner, after: DryRunner) -> CarriedFlags | None:
    """None if either parser could not be reached. A flag that cannot be carried stays, and is named."""
    old, new = (runner.run(None, Profile("default")).last("flags") for runner in (before, after))
    if not (old and new):
        return None
    options = _options(profile.server_args("model"))
    stuck: list[Option] = []
    result = CarriedFlags(profile)
    for option in list(options):
        flag = _split(option)[0]
        if option not in options or (advice := _advice_for(flag, old, new)) is None:
            continue
        changed = _by_advice(options, options.index(option), advice)
        added = {_split(each)[0] for each in changed or () if each not in options}
        if changed is not None and added <= new["names"].keys() - new["retired"].keys():
            now = _in_words(changed, options)
            result.review.append(
                f"{_in_words(options, changed)} " + (f"is now {now}" if now else "is dropped, since it had no effect")
            )
            options = changed
        elif flag not in new["names"] or flag in new["refused"]:
            stuck.append(option)
            result.not_carried.append(f"{' '.join(option)}: {advice}")
        else:
            result.review.append(f"{flag} still works, and sglang says: {advice}")
    result.profile = _profile_with(profile, options)
    if refusal := _refusal(after.run(None, _profile_with(profile, [o for o in options if o not in stuck]))):
        result.not_carried.append(refusal)
    return result


def changed_defaults(before: DryRunner, after: DryRunner, profile: Profile) -> Iterator[str]:
    old, new = (runner.run(None, Profile("default")).last("flags") for runner in (before, after))
    given = {new["names"].get(_split(option)[0]) for option in _options(profile.server_args(""))}
    for name, was in old["defaults"].items():
        if name not in given and new["defaults"].get(name) not in (None, was):
            yield f"the default of {name} changes from {was} to {new['defaults'][name]}"
