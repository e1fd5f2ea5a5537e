"""Profiles from a launch command as people publish it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from builder.new.launches import launches_in
from builder.new.shell.script import Program, Reading
from builder.new.shell.state import NONE, Causes, Value
from builder.runners.server.benchmark_switches import CONSEQUENCE, faking_variables, is_faking_flag
from builder.runners.server.profile import Profile, Speculation
from builder.support.errors import BadInput
from builder.support.secrets import is_secret, secret_flag_in
from builder.support.shorten import first_lines

# Of sglang and of the libraries under it. Which GPUs a server gets is not the image's to say.
_SERVERS_VARIABLE = re.compile(
    r"(SGL(ANG)?|AITER|ROCM|RCCL|NCCL|HSA|HIP|HIPBLASLT|ROCBLAS|TENSILE|MIOPEN|CK|AMD|AMDGCN|MORI|FLYDSL|TILELANG|VLLM"
    r"|TORCH|TORCHINDUCTOR|PYTORCH|TRITON|SAFETENSORS|OMP|GPU(?=_(MAX|FORCE|ARCHS|ENABLE)))_(?!VISIBLE)\w+"
)
_SIZES = {
    "tp": ("--tp", "--tp-size", "--tensor-parallel-size"),
    "dp": ("--dp", "--dp-size", "--data-parallel-size"),
    "ep": ("--ep", "--ep-size", "--expert-parallel-size"),
}
_DEPTH = ("--speculative-num-steps", "--speculative-eagle-topk", "--speculative-num-draft-tokens")
_ALGORITHM = ("--speculative-algorithm", "--speculative-algo")
# The image's own entry point sets these.
_NOT_A_PROFILES = ("--model-path", "--model", "--host", "--port", "--served-model-name", "--tokenizer-path")
_SHOWN = 8


def _own_words(arguments: Sequence[Value], notes: list[str]) -> list[Value]:
    """Without the model, the address and a secret, whose values need not be known."""
    words: list[Value] = []
    for word in arguments:
        flag, sign, text = word.text.partition("=")
        words += [Value(flag), replace(word, text=text)] if sign and flag.startswith("--") else [word]
    if words and not words[0].text.startswith("-") and not words[0].unknown:  # `sglang serve MODEL`
        words.pop(0)
    kept = []
    remaining = iter(words)
    for word in remaining:
        is_a_secret = word.text.startswith("--") and secret_flag_in([word.text, "value"])
        if is_a_secret:
            notes.append(f"{word.text} is left out: an image must hold no secret")
        if is_a_secret or word.text in _NOT_A_PROFILES:
            next(remaining, None)
        else:
            kept.append(word)
    return kept


def _flag_groups(words: Sequence[Value], notes: list[str]) -> list[list[str]]:
    """Each flag with its values."""
    groups: list[list[str]] = []
    for word in words:
        if word.text.startswith("--") or not groups:
            groups.append([word.text])
        else:
            groups[-1].append(word.text)
    faking = [group for group in groups if is_faking_flag(group[0], " ".join(group[1:]))]
    secret = [group for group in groups if secret_flag_in(group)]
    notes += [f"{' '.join(group)} is left out: {CONSEQUENCE}" for group in faking]
    notes += [f"{group[0]} is left out: an image must hold no secret" for group in secret]
    return [group for group in groups if group not in (*faking, *secret)]


def _own_variables(launch: Program, given: Mapping[str, str], notes: list[str]) -> dict[str, Value]:
    own = {name: value for name, value in launch.environment.items() if _SERVERS_VARIABLE.fullmatch(name)}
    if others := sorted(launch.environment.keys() - own.keys() - given.keys()):
        notes.append(f"these variables are left out, since they are not the server's: {', '.join(others)}")
    for name in faking_variables({name: "1" if value.lacks else value.text for name, value in own.items()}):
        notes.append(f"{name} is left out: {CONSEQUENCE}")
        del own[name]
    for name in [name for name, value in own.items() if is_secret(name, value.text)]:
        notes.append(f"{name} is left out: an image must hold no secret")
        del own[name]
    return own


def _refusal(file: Path, causes: Causes) -> BadInput:
    """One for all that is lacking."""
    needed = sorted({cause.variable for cause in causes if not cause.place})
    lines = [
        f"{cause.place}: {cause.what}" + (f", in ${cause.variable}" if cause.variable else "")
        for cause in sorted(causes)
        if cause.place
    ]
    settable = [*needed, *sorted({cause.variable for cause in causes if cause.place and cause.variable})]
    advice = ["add " + " ".join(f"--set {name}=…" for name in settable)] if settable else []
    if any(cause.place and not cause.variable for cause in causes):
        advice.append("write out what those lines give, or remove them")
    faults = [f"needs a value for {', '.join(needed)}"] if needed else []
    if lines:
        faults.append("depends on what cannot be known without running it")
    details = first_lines(list(dict.fromkeys(lines)), _SHOWN)
    return BadInput(f"the launch in {file} {', and '.join(faults)}", details=details, hint=", and ".join(advice))


def _profile(name: str, groups: list[list[str]], env: Mapping[str, str], place: str) -> Profile:
    def take(*flags: str) -> str | None:
        found = [group for group in groups if group[0] in flags]
        groups[:] = [group for group in groups if group not in found]
        return " ".join(found[-1][1:]) if found else None

    def count(*flags: str) -> int:
        value = take(*flags)
        if value is not None and not re.fullmatch(r"[1-9]\d{0,3}", value):
            raise BadInput(f"{place}: {flags[-1]} is {value!r}", hint="it must be a whole number from 1 up")
        return int(value or 1)

    if bad := next((word for word in (*env.values(), *chain(*groups)) if re.search(r"[\x00-\x1f]", word)), None):
        raise BadInput(
            f"{place}: {bad[:40]!r} has a line break or a control code", hint="a profile's values go on one line"
        )
    tp, dp, ep = (count(*flags) for flags in _SIZES.values())
    given = {group[0] for group in groups}
    speculation = None
    if given.issuperset(_DEPTH) and not given.isdisjoint(_ALGORITHM):
        speculation = Speculation(count(_DEPTH[0]), count(_DEPTH[1]), count(_DEPTH[2]), take(*_ALGORITHM) or "EAGLE")
    return Profile(name, tp, dp, ep, speculation, tuple(word for group in groups for word in group), env)


def _what_else_it_does(reading: Reading, launches: Sequence[Program]) -> list[str]:
    notes = [f"{line}, is left out" for line in reading.left_out]
    others = dict(reading.background)
    for program in reading.programs:
        if re.search(r"-m sglang_router\b|^\S*sglang-router ", " ".join(word.text for word in program.arguments)):
            others[program.place] = "a router"
    for launch in launches:
        others.pop(launch.place, None)
    notes += [
        f"{place} also starts {what}, which is left out: a profile is one server" for place, what in others.items()
    ]
    if reading.taken_as_unset:
        notes.append(f"taken as unset, unless --set gives them: {', '.join(sorted(reading.taken_as_unset))}")
    return notes


def profiles_from_command(file: Path, notes: list[str], given: Mapping[str, str] | None = None) -> list[Profile]:
    """One for each different launch in the file. `given` are the variables that it starts with. Nothing in it is run."""
    given = given or {}
    launches, reading = launches_in(file, given)
    if not launches and reading.unread:
        raise _refusal(file, reading.unread)
    if not launches:
        details = [f"{reading.exit}: with these variables, it ends here"] if reading.exit else []
        hint = "it must get to `python3 -m sglang.launch_server` or `sglang serve`; --set gives it variables"
        raise BadInput(f"{file} comes to no launch command", details=details, hint=hint)
    own_notes: list[str] = []
    lacking = NONE
    parts = []
    for launch in launches:
        words = _own_words(launch.arguments, own_notes)
        env = _own_variables(launch, given, own_notes)
        lacking = lacking.union(launch.depends_on, *(value.lacks for value in (*words, *env.values())))
        parts.append((launch.place, words, {name: value.text for name, value in env.items()}))
    if lacking:
        raise _refusal(file, lacking)
    profiles: list[Profile] = []
    for place, words, variables in parts:
        name = f"published-{len(profiles) + 1}" if profiles else "published"
        profile = _profile(name, _flag_groups(words, own_notes), variables, place)
        if all(replace(earlier, name=name) != profile for earlier in profiles):
            profiles.append(profile)
    notes += dict.fromkeys([*own_notes, *_what_else_it_does(reading, launches)])
    return profiles
