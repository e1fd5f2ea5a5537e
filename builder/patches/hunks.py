"""Applying hunks to one file: every context line must match, and the place must be certain."""

from collections.abc import Sequence
from dataclasses import replace

from builder.patches.model import Hunk
from builder.patches.parser import split_lines

_SHOWN_LINES = 14


class HunkMismatch(Exception):
    def __init__(self, summary: str, evidence: Sequence[str] = ()) -> None:
        super().__init__(summary)
        self.details = [summary, *evidence]


def apply_hunks(data: bytes, hunks: Sequence[Hunk], *, patch_had_crlf: bool = False) -> bytes:
    lines = split_lines(data)
    if patch_had_crlf and lines and all(line.endswith(b"\r\n") for line in lines[:-1] or lines):
        hunks = [_with_crlf(hunk) for hunk in hunks]  # the file's own endings were lost with the patch's
    # Without any context (diff -U0) a line number is all that places a hunk.
    has_context = any(hunk.leading_context or hunk.trailing_context for hunk in hunks)
    result: list[bytes] = []
    done = drift = 0
    for number, hunk in enumerate(hunks, 1):
        stated = hunk.old_start - 1 if hunk.old else hunk.old_start
        places = _places(lines, hunk, done, stated + drift, has_context)
        if len(places) != 1:
            raise _explain(lines, hunk, number, stated + drift, places)
        result += [*lines[done : places[0]], *hunk.new]
        done = places[0] + len(hunk.old)
        drift = places[0] - stated
    return b"".join([*result, *lines[done:]])


def _with_crlf(hunk: Hunk) -> Hunk:
    def converted(lines: tuple[bytes, ...]) -> tuple[bytes, ...]:
        return tuple(line if line.endswith(b"\r\n") else line.replace(b"\n", b"\r\n") for line in lines)

    return replace(hunk, old=converted(hunk.old), new=converted(hunk.new))


def _places(lines: list[bytes], hunk: Hunk, earliest: int, expected: int, has_context: bool) -> list[int]:
    old = list(hunk.old)
    size = len(hunk.old)

    def fits(start: int) -> bool:
        if start < earliest or start + size > len(lines) or lines[start : start + size] != old:
            return False
        if hunk.old_start == 0:
            return not lines or not has_context
        # As in git: a side without context means that the hunk touches that end of the file.
        at_start = hunk.old_start == 1 and hunk.leading_context < max(hunk.trailing_context, 1)
        at_end = hunk.trailing_context == 0
        return not has_context or ((not at_start or start == 0) and (not at_end or start + size == len(lines)))

    if fits(expected):
        return [expected]
    if not has_context or not old:
        return []
    return [start for start, line in enumerate(lines) if line == old[0] and fits(start)]


def _show(lines: Sequence[bytes], others: Sequence[bytes]) -> list[str]:
    first_difference = next((i for i, line in enumerate(lines) if line not in others[i : i + 1]), 0)
    start = max(first_difference - 3, 0) if len(lines) > _SHOWN_LINES else 0
    shown = []
    for index, line in enumerate(lines[start : start + _SHOWN_LINES], start):
        text = line.decode(errors="replace").removesuffix("\n").replace("\r", "\\r")[:200]
        shown.append(f"  {' ' if line in others[index : index + 1] else '!'} {text}")
    return shown or ["    (nothing)"]


def _explain(lines: list[bytes], hunk: Hunk, number: int, expected: int, places: list[int]) -> HunkMismatch:
    name = f"hunk {number} ({hunk.header})"
    if places:
        where = ", ".join(str(place + 1) for place in places[:10])
        return HunkMismatch(f"{name} is not at its line, and fits at several others: {where}")
    import difflib

    match = difflib.SequenceMatcher(None, hunk.old, lines).find_longest_match()
    start = max(match.b - match.a if match.size > 1 else expected, 0)
    found = lines[start : start + len(hunk.old)]
    evidence = ["expected:", *_show(hunk.old, found), f"found at line {start + 1}:", *_show(found, hunk.old)]
    if hunk.new and b"".join(hunk.new) in b"".join(lines):
        evidence.append("the file already has this hunk's result")
    elif tuple(found) == hunk.old:
        evidence.append("the lines match, but the hunk needs them at the start or end of the file")
    return HunkMismatch(f"{name} does not match", evidence)
