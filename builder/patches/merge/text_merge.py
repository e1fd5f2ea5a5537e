"""git's three-way merge of one text, with its conflicts as data."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from builder.recipe.sources.repos import git_in

_MARKER_SIZE = 41
_CONFLICT = re.compile(
    rb"^<{%d}[^\n]*\n(.*?)^\|{%d}[^\n]*\n(.*?)^={%d}\r?\n(.*?)^>{%d}[^\n]*\n" % ((_MARKER_SIZE,) * 4),
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class ConflictHunk:
    upstream: bytes
    base: bytes
    patch: bytes


@cache
def _algorithm() -> list[str]:
    """That of `git rebase`, where merge-file has it."""
    return ["--diff-algorithm=histogram"] if git_in(Path(tempfile.gettempdir())).version_info >= (2, 44) else []


def merge_texts(base: bytes, upstream: bytes, patch: bytes) -> list[bytes | ConflictHunk] | None:
    """Merged stretches with the clashes between them; None for what git will not merge as text."""
    with tempfile.TemporaryDirectory() as name:
        for file, data in {"upstream": upstream, "base": base, "patch": patch}.items():
            Path(name, file).write_bytes(data)
        options = ["-p", "--diff3", f"--marker-size={_MARKER_SIZE}", "upstream", "base", "patch"]
        status, output, _ = git_in(Path(name)).merge_file(
            *_algorithm(),
            *options,
            with_extended_output=True,
            with_exceptions=False,
            stdout_as_string=False,
            strip_newline_in_stdout=False,
        )
    if not 0 <= status < 128:
        return None
    pieces = _CONFLICT.split(output)
    parts: list[bytes | ConflictHunk] = [pieces[0]]
    for index in range(1, len(pieces), 4):
        parts += [ConflictHunk(*pieces[index : index + 3]), pieces[index + 3]]
    return parts


def merged_cleanly(base: bytes, upstream: bytes, patch: bytes) -> bytes | None:
    parts = merge_texts(base, upstream, patch)
    return parts[0] if parts and len(parts) == 1 and isinstance(parts[0], bytes) else None


def with_markers(parts: Sequence[bytes | ConflictHunk]) -> bytes:
    form = b"<<<<<<< upstream\n%s||||||| what the patch was made on\n%s=======\n%s>>>>>>> the patch\n"
    return b"".join(
        form % (part.upstream, part.base, part.patch) if isinstance(part, ConflictHunk) else part for part in parts
    )
