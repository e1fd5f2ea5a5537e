"""Carrying a profile's flags to another sglang, by what its own parser says of each."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from builder.dryrun.runner import DryRunner
from builder.dryrun.simulator.events import FlagsListed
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


def _instead_of(options: list[Option], new: list[Option], old: list[Option]) -> list[Option] | None:
    """None unless the options hold all the old ones. A value such as <N> is carried over."""
    given = {_split(option)[0]: _split(option) for option in options}
    values = {}
    for form in map(_split, old):
        words = given.get(form[0], [])
        if len(words) < len(form):
            return None
        for expected, word in zip(form, words, strict=False):
            if expected != word and not expected.startswith("<"):
                return None
            values[expected] = word
    old_flags = {_split(form)[0] for form in old}
    rest = [option for option in options if _split(option)[0] not in old_flags]
    return rest + [[values.get(word, word) for word in option] for option in new]


def _in_its_place(options: list[Option], place: int, new: list[Option]) -> list[Option] | None:
    """None if it is not clear where the old option's values go."""
    values = _split(options[place])[1:]
    if any("<" in word for option in new for word in option):
        return None
    if len(new) == 1 and len(_split(new[0])) == 1:
        new = [new[0] + values]
    elif values:
        return None
    return [*options[:place], *new, *options[place + 1 :]]


def _by_advice(options: list[Option], place: int, advice: str) -> list[Option] | None:
    """As in "use --attn-dp-size <N> instead of --dp-size <N> --enable-dp-attention"."""
    if "no effect" in advice:
        return options[:place] + options[place + 1 :]
    for found in _ADVICE.finditer(advice.replace(", and --", ", use --")):
        new = _options(found[1].split())
        if found[2]:
            changed = _instead_of(options, new, _options(found[2].split()))
        else:
            changed = _in_its_place(options, place, new)
        if changed is not None:
            return changed
    return None


def _advice_for(flag: str, old: FlagsListed, new: FlagsListed) -> str | None:
    """None where the flag can stay. A release often drops a flag whose new name only the one before it gave."""
    if flag in new.names:
        return new.retired.get(flag) or None
    if flag not in old.names:
        return None
    if flag in old.retired:
        return old.retired[flag]
    alike = [name for name, target in new.names.items() if target == old.names[flag] and name not in new.retired]
    return f"use {alike[0]}" if alike else "this sglang does not have it, and names no replacement"


def _flags_of(runner: DryRunner) -> FlagsListed | None:
    return runner.run(None, Profile("default")).last(FlagsListed)


def _profile_with(profile: Profile, options: Sequence[Option]) -> Profile:
    words = [word for option in options for word in option]
    return profile_from(profile.name, {"args": words, "env": profile.env})


def _in_words(options: Sequence[Option], others: Sequence[Option]) -> str:
    return " ".join(word for option in options if option not in others for word in option)


def carry_flags(profile: Profile, before: DryRunner, after: DryRunner) -> CarriedFlags | None:
    """None if either parser could not be reached. A flag that cannot be carried stays, and is named."""
    old = _flags_of(before)
    new = _flags_of(after)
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
        if changed is not None and added <= new.names.keys() - new.retired.keys():
            now = _in_words(changed, options)
            result.review.append(
                f"{_in_words(options, changed)} " + (f"is now {now}" if now else "is dropped, since it had no effect")
            )
            options = changed
        elif flag not in new.names or flag in new.refused:
            stuck.append(option)
            result.not_carried.append(f"{' '.join(option)}: {advice}")
        else:
            result.review.append(f"{flag} still works, and sglang says: {advice}")
    result.profile = _profile_with(profile, options)
    without_stuck = _profile_with(profile, [option for option in options if option not in stuck])
    if refusal := after.run(None, without_stuck).refusal_of_the_flags:
        result.not_carried.append(refusal)
    return result


def changed_defaults(before: DryRunner, after: DryRunner, profile: Profile) -> Iterator[str]:
    old = _flags_of(before)
    new = _flags_of(after)
    if not (old and new):
        return
    given = {new.names.get(_split(option)[0]) for option in _options(profile.server_args(""))}
    for name, was in old.defaults.items():
        if name not in given and new.defaults.get(name) not in (None, was):
            yield f"the default of {name} changes from {was} to {new.defaults[name]}"
