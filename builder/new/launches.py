"""The launches of sglang in a shell script, a `docker run` line or a Markdown page."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from builder.new.shell.script import Program, Reading, read_script
from builder.new.shell.state import PastALimit, Unknowable, Value, joined
from builder.support.errors import BadInput
from builder.support.files import MB, decode_text, read_limited

MAX_SIZE = MB
_FENCE = re.compile(r"\s*(```|~~~)\s*(\w*)")
_SHELLS = ("bash", "sh", "zsh")
_CONTAINERS = ("docker", "podman")
# They start the rest of their arguments.
_STARTERS = re.compile(
    r"python[\d.]*|sglang|setsid|nohup|exec|command|env|sudo|time|timeout|nice|stdbuf|numactl|taskset|uv|srun|docker|podman"
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


def _code_of_a_page(lines: Sequence[str]) -> Iterator[str]:
    """A line for each, so that the numbers stay."""
    language = None
    for line in lines:
        if fence := _FENCE.match(line):
            language = fence[2].lower() if language is None else None
        is_code = not fence and language in ("", "shell", "console", *_SHELLS)
        yield line.removeprefix("$ ") if is_code else ""


def script_in(file: Path) -> str:
    """As it was before a page or an editor added spaces and blank rows after its backslashes."""
    text = decode_text(read_limited(file, MAX_SIZE)).replace("\u00a0", " ")
    lines = re.split(r"\r\n|\r|\n", text)
    if not text.startswith("#!") and any(map(_FENCE.match, lines)):
        lines = list(_code_of_a_page(lines))
    text = re.sub(r"\\[ \t]+$", r"\\", "\n".join(lines), flags=re.MULTILINE)
    if not re.search(r"\\\n[ \t]*\S", text):
        text = re.sub(r"\\\n[ \t]*\n", "\\\\\n\\\\\n", text)
    return f"{text}\n"


def _end_of_the_launcher(texts: Sequence[str]) -> int | None:
    for place, text in enumerate(texts):
        following = texts[place + 1 : place + 2]
        is_module = text == "-m" and following == ["sglang.launch_server"]
        if is_module or (posixpath.basename(text) == "sglang" and following == ["serve"]):
            return place + 2
        if text == "-msglang.launch_server":
            return place + 1
    return None


def _behind(starters: Sequence[Value], program: Program) -> Program:
    """A container gets only the variables that it is handed."""
    texts = [each.text for each in starters]
    is_contained = any(posixpath.basename(text) in _CONTAINERS for text in texts)
    environment = {} if is_contained else dict(program.environment)
    depends_on = program.depends_on
    for before, word, after in zip(["", *texts], starters, [*texts[1:], ""], strict=False):
        is_the_image = is_contained and _STARTERS.fullmatch(posixpath.basename(after))
        may_set_a_variable = before in ("-e", "--env") or not (before.startswith("-") or is_the_image or after == "-m")
        if found := _ASSIGNMENT.fullmatch(re.sub(r"^(--env=|-e(?=\w+=))", "", word.text)):
            environment[found[1]] = replace(word, text=found[2])
        elif before in ("-e", "--env") and word.text in program.environment:
            environment[word.text] = program.environment[word.text]
        elif before in ("-u", "--unset") and not is_contained:
            environment.pop(word.text, None)
        elif word.unknown and not word.text and may_set_a_variable:
            depends_on |= word.unknown
        elif word.text.startswith("--env-file") or (word.text == "-i" and before == "env"):
            depends_on |= {Unknowable(program.place, f"{word.text}, which is not followed")}
    return program._replace(environment=environment, depends_on=depends_on)


def _launches_of(program: Program, file: Path) -> Iterator[Program]:
    arguments = program.arguments
    texts = [each.text for each in arguments]
    is_starter = bool(arguments[0].lacks or _STARTERS.fullmatch(posixpath.basename(texts[0])))
    if is_starter and (end := _end_of_the_launcher(texts)):
        yield _behind(arguments[:end], program)._replace(arguments=arguments[end:])
        return
    shell = next((place for place, text in enumerate(texts) if posixpath.basename(text) in _SHELLS), None)
    if shell is None or not (is_starter or shell == 0) or not re.fullmatch(r"-\w*c", "".join(texts[shell + 1 :][:1])):
        return
    outer = _behind(arguments[:shell], program)
    text = joined(arguments[shell + 2 :][:1])
    given = {name: value.text for name, value in outer.environment.items() if not value.lacks}
    for inner in read_script(file, text.text, given, script_in).programs:
        environment = {**outer.environment, **inner.environment}
        depends_on = outer.depends_on | inner.depends_on | text.lacks
        yield from _launches_of(Program(program.place, inner.arguments, environment, depends_on), file)


def _with_lost_backslashes(programs: Sequence[Program], *, is_a_script: bool) -> list[Program]:
    """Pages often lose them, and then each line of flags reads as a command. In a script, that is what bash does."""
    whole: list[Program] = []
    for program in programs:
        if whole and re.match("--[a-z]", program.arguments[0].text):
            cut = Unknowable(program.place, "flags that bash would not pass on; end the line before with a backslash")
            depends_on = whole[-1].depends_on | ({cut} if is_a_script else program.depends_on)
            whole[-1] = whole[-1]._replace(arguments=[*whole[-1].arguments, *program.arguments], depends_on=depends_on)
        else:
            whole.append(program)
    return whole


def launches_in(file: Path, given: Mapping[str, str]) -> tuple[list[Program], Reading]:
    """Each has only the server's own arguments, and its own environment."""
    try:
        reading = read_script(file, text := script_in(file), given, script_in)
        programs = _with_lost_backslashes(reading.programs, is_a_script=text.startswith("#!"))
        return [each for program in programs for each in _launches_of(program, file)], reading
    except (PastALimit, RecursionError) as error:
        cause = str(error) if isinstance(error, PastALimit) else "statements that are nested too deeply"
        raise BadInput(f"{file} has {cause}", hint="keep only the launch command and what it needs") from error
