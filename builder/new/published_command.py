"""Profiles from a launch command as people publish it: in a shell script, a `docker run` line or a Markdown page."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from builder.runners.server.benchmark_switches import CONSEQUENCE, faking_variables, is_faking_flag
from builder.runners.server.profile import Profile, Speculation
from builder.support.errors import BadInput
from builder.support.files import MB, decode_text, read_limited
from builder.support.secrets import is_secret, secret_flag_in

MAX_SIZE = MB
MAX_WORDS = 2000
_LAUNCH = re.compile(r"(?:-m\s*sglang\.launch_server|\bsglang\s+serve)(?!\S)")
_ARRAY = re.compile(r"\b(\w+)(\+?)=\(([^()]*)\)")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_EXPANSION = re.compile(r"\$(?:(\w+)|\{(\w+)(?:\[@\])?(?::?[-=]([^{}]*))?\})")
_ENDS_THE_COMMAND = re.compile(r"\d?[<>].*|[|&;]+.*")
_SERVERS_VARIABLE = re.compile(r"(SGL(ANG)?|AITER|ROCM|RCCL|NCCL|HSA|HIP|TORCH|TRITON|PYTORCH|GPU|MORI)_(?!VISIBLE)\w+")
_SIZES = {
    "tp": ("--tp", "--tp-size", "--tensor-parallel-size"),
    "dp": ("--dp", "--dp-size", "--data-parallel-size"),
    "ep": ("--ep", "--ep-size", "--expert-parallel-size"),
}
_DEPTH = ("--speculative-num-steps", "--speculative-eagle-topk", "--speculative-num-draft-tokens")
_ALGORITHM = ("--speculative-algorithm", "--speculative-algo")
# The image's own entry point sets these.
_NOT_A_PROFILES = ("--model-path", "--model", "--host", "--port", "--served-model-name", "--tokenizer-path")


@dataclass
class _Script:
    file: Path
    values: dict[str, list[str]]
    exported: list[str]

    def expanded(self, word: str) -> list[str]:
        """What is not set stays as it is written."""
        if (whole := _EXPANSION.fullmatch(word)) and (name := whole[1] or whole[2]) in self.values:
            return self.values[name]

        def value(found: re.Match[str]) -> str:
            name = found[1] or found[2]
            if name in self.values:
                return " ".join(self.values[name])
            return found[0] if found[3] is None else found[3]

        return [_EXPANSION.sub(value, word)]

    def words_of(self, text: str) -> list[str]:
        words = [part for word in shlex.split(text, comments=True) for part in self.expanded(word)]
        if sum(map(len, words)) > MAX_SIZE or len(words) > MAX_WORDS:
            raise BadInput(f"{self.file} has a line of over {MAX_WORDS} words", hint="keep only the launch command")
        return words

    def note(self, words: list[str]) -> None:
        for word in words:
            if assignment := _ASSIGNMENT.fullmatch(word.removeprefix("--env=")):
                self.values[assignment[1]] = [assignment[2]]
                self.exported.append(assignment[1])


def _lines(text: str) -> list[str]:
    text = re.sub(r"\\[ \t]*\n(?:[ \t]*\n)*", " ", "\n".join(text.splitlines()).replace("\u00a0", " "))
    text = _ARRAY.sub(lambda array: " ".join(re.sub(r"(^|\s)#.*", "", line) for line in array[0].split("\n")), text)
    text = re.sub(r"\n\s*(?=--[a-z])", " ", text)  # pages often lose the backslashes
    return [line.strip() for line in text.split("\n") if not line.lstrip().startswith("#")]


def _flag_groups(words: list[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    for word in words:
        if _ENDS_THE_COMMAND.fullmatch(word):
            break
        if word.startswith("--"):
            groups.append(word.split("=", 1))
        elif groups and word:
            groups[-1].append(word)
    return groups


def _flags_to_keep(words: list[str], notes: list[str]) -> list[list[str]]:
    """Each with its values."""
    kept = []
    for group in _flag_groups(words):
        if group[0] in _NOT_A_PROFILES:
            continue
        if secret_flag_in(group):
            notes.append(f"{group[0]} is left out: an image must hold no secret")
        elif is_faking_flag(group[0], " ".join(group[1:])):
            notes.append(f"{' '.join(group)} is left out: {CONSEQUENCE}")
        else:
            kept.append(group)
    return kept


def _variables_to_keep(script: _Script, notes: list[str]) -> dict[str, str]:
    env = {key: " ".join(script.values[key]) for key in script.exported if _SERVERS_VARIABLE.fullmatch(key)}
    env = {key: value for key, value in env.items() if not is_secret(key, value)}
    for name in faking_variables(env):
        notes.append(f"{name} is left out: {CONSEQUENCE}")
        del env[name]
    return env


def _profile(name: str, words: list[str], script: _Script, notes: list[str]) -> Profile:
    groups = _flags_to_keep(words, notes)
    env = _variables_to_keep(script, notes)
    values = [*env.values(), *(word for group in groups for word in group)]
    if unset := sorted({word for word in values if re.search("[$`]", word)}):
        raise BadInput(
            f"{script.file} does not give a value to {', '.join(unset)}",
            hint="write the values in, or set them at the top of the file, like TP=8",
        )

    def take(*flags: str) -> str | None:
        found = [group for group in groups if group[0] in flags]
        groups[:] = [group for group in groups if group not in found]
        return " ".join(found[-1][1:]) if found else None

    def count(*flags: str) -> int:
        value = take(*flags)
        if value is not None and not re.fullmatch(r"[1-9]\d{0,3}", value):
            raise BadInput(f"{script.file}: {flags[-1]} is {value!r}", hint="it must be a whole number from 1 up")
        return int(value or 1)

    tp, dp, ep = (count(*flags) for flags in _SIZES.values())
    given = {group[0] for group in groups}
    speculation = None
    if given.issuperset(_DEPTH) and not given.isdisjoint(_ALGORITHM):
        speculation = Speculation(count(_DEPTH[0]), count(_DEPTH[1]), count(_DEPTH[2]), take(*_ALGORITHM) or "EAGLE")
    return Profile(name, tp, dp, ep, speculation, tuple(word for group in groups for word in group), env)


def profiles_from_command(file: Path, notes: list[str]) -> list[Profile]:
    """One for each launch in the file. Nothing in it is run, so both ways of an `if` count."""
    script = _Script(file, {}, [])
    profiles: list[Profile] = []
    for line in _lines(decode_text(read_limited(file, MAX_SIZE))):
        array = _ARRAY.search(line)
        launch = _LAUNCH.search(line)
        try:
            if launch:
                line = array[3] if array else line.strip("`")
                before, after = _LAUNCH.split(line, maxsplit=1)
                own = _Script(file, dict(script.values), list(script.exported))
                own.note(own.words_of(before))
                name = f"published-{len(profiles) + 1}" if profiles else "published"
                profiles.append(_profile(name, own.words_of(after), own, notes))
            elif array:
                script.values[array[1]] = script.values.get(array[1], []) * bool(array[2]) + script.words_of(array[3])
            elif re.match(r"(export\s+)?\w+=", line):
                script.note(script.words_of(line))
        except ValueError as error:
            if launch:
                raise BadInput(
                    f"{file}: the launch command cannot be read: {error}",
                    hint="keep only the command, and close its quotes",
                ) from error
    if not profiles:
        raise BadInput(
            f"{file} holds no launch command", hint="it needs `python3 -m sglang.launch_server` or `sglang serve`"
        )
    return profiles
