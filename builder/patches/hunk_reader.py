"""Reading one hunk with unidiff, which also finds where it ends.

File headers stay with our parser: unidiff misreads quoted names, and keeps no binary content.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, takewhile

import unidiff

from builder.patches.model import Hunk

_NAMES = ("--- a\n", "+++ b\n")


class MalformedHunk(Exception):
    def __init__(self, cause: str, line: int) -> None:
        super().__init__(cause)
        self.line = line


class _FirstHunk(unidiff.PatchSet):
    """It is fed lines until it has a whole hunk."""

    def __init__(self, lines: Iterable[str]) -> None:
        super().__init__(takewhile(lambda _: not (self and self[0]), chain(_NAMES, lines)))


def read_hunk(lines: Sequence[bytes], start: int) -> tuple[Hunk, int]:
    """The hunk whose @@ line is at `start`, and the place of the line after it."""
    reached = start

    def onward() -> Iterator[str]:
        nonlocal reached
        while reached < len(lines) and not lines[reached].startswith(b"\r"):  # unidiff would take it for a blank line
            yield lines[reached].decode("latin-1")  # one character a byte, so any encoding comes back unchanged
            reached += 1

    try:
        hunk = _FirstHunk(onward())[0][0]
    except unidiff.UnidiffParseError as error:
        cause = f"is malformed: {error}" if "longer" in str(error) else "is shorter than its @@ line says"
        raise MalformedHunk(cause, reached) from error
    end = start + 1 + len(hunk)
    marked = [(line.line_type, line.value.encode("latin-1")) for line in hunk]
    while end < len(lines) and lines[end].startswith(b"\\"):  # "No newline at end of file", in any language
        marked.append(("\\", b""))
        end += 1
    body: list[tuple[str, bytes]] = []
    for mark, value in marked:
        if mark != "\\":
            body.append((mark, value))
        elif body:
            body[-1] = (body[-1][0], body[-1][1].removesuffix(b"\n"))
    marks = "".join(mark for mark, _ in body)
    found = Hunk(
        hunk.source_start,
        new_start=hunk.target_start,
        old=tuple(value for mark, value in body if mark != "+"),
        new=tuple(value for mark, value in body if mark != "-"),
        leading_context=len(marks) - len(marks.lstrip(" ")),
        trailing_context=len(marks) - len(marks.rstrip(" ")),
        header=f"@@ -{hunk.source_start},{hunk.source_length} +{hunk.target_start},{hunk.target_length} @@",
    )
    return found, end
