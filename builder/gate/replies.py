"""Reading a whole reply for the marks of a broken model. No baseline is needed, and none excuses them."""

import re
from collections.abc import Sequence

from builder.gate import prompts
from builder.runners.server.client import Reply

_CHARACTERS_A_TOKEN = 0.5  # an ordinary token has one or more
_STUTTER = re.compile(r"(.{1,16}?)\1{15,}", re.DOTALL)
_RULER = re.compile(r"[-=#*_ ]{1,120}")
_LONGEST_LOOP = 200
_LOOP_TURNS = 4
# A healthy model that decodes greedily does fall into a loop now and then: SmolLM2-135M in one reply of the eight.
_LOOPING_SHARE = 0.25


def _stutters(text: str) -> list[re.Match[str]]:
    return [found for found in _STUTTER.finditer(text) if not _RULER.fullmatch(found[0])]


def flaw_of(reply: Reply) -> str | None:
    """What no healthy reply to the gate's prompts has."""
    text = reply.text
    if len(text.strip()) < _CHARACTERS_A_TOKEN * reply.tokens:
        return f"empty: {reply.tokens} tokens gave {len(text.strip())} characters"
    for found in _stutters(text):
        if " " not in found[1].strip():  # a phrase that repeats is a loop
            return f"repetition: {found[1]!r} appears {len(found[0]) // len(found[1])} times from character {found.start()}"
    if (place := text.rstrip("\ufffd").find("\ufffd")) >= 0:  # the last token may be part of a character
        return f"broken characters at {place}: {text[max(place - 10, 0) : place + 10]!r}"
    return None


def loop_in(text: str) -> str | None:
    """A phrase that stands many times in a row, or the passage that the text's second half does nothing but repeat."""
    if stutters := _stutters(text):
        return stutters[0][1]
    tail = text[len(text) // 2 :]
    for length in range(1, min(_LONGEST_LOOP, len(tail) // _LOOP_TURNS) + 1):
        if tail[length:] == tail[:-length]:
            return tail[:length]
    return None


def flaws_in(asked: Sequence[str], replies: Sequence[Reply]) -> list[str]:
    """`asked` has the prompt of each reply."""
    flaws = [flaw for reply in replies if (flaw := flaw_of(reply))]
    if flaws:
        return [f"{len(flaws)} of {len(replies)} replies are broken; {flaws[0]}"]
    free = [reply for prompt, reply in zip(asked, replies, strict=True) if prompt not in prompts.LOOPING]
    loops = [loop for reply in free if (loop := loop_in(reply.text))]
    if len(loops) > _LOOPING_SHARE * len(free):
        return [f"repetition: {len(loops)} of {len(free)} replies end in a loop, such as {loops[0][:60]!r}"]
    return []
