"""The patterns of `case`, `[[ ]]` and `${NAME#pattern}`."""

import fnmatch
import glob
import re
from collections.abc import Sequence
from typing import NamedTuple

from builder.new.shell.state import Value

_MAX_SUBJECT = 1000  # each of its cuts is tried


class Piece(NamedTuple):
    """Of a word."""

    value: Value
    is_quoted: bool
    is_split: bool = False  # at spaces, as an expansion without quotes is
    starts_a_word: bool = False  # as each element of "${ARRAY[@]}" but the first does


def as_glob(pieces: Sequence[Piece]) -> str | None:
    """None for one that only bash can match."""
    if any(re.search(r"[?*+@!]\(|\[:", piece.value.text) for piece in pieces if not piece.is_quoted):
        return None
    parts = (glob.escape(each.value.text) if each.is_quoted else each.value.text.replace("[^", "[!") for each in pieces)
    return "".join(parts)


def edited(text: str, sign: str, pattern: str, replacement: str) -> str | None:
    """`${text SIGN pattern}`, for #, ##, %, %%, / and //."""
    if len(text) > _MAX_SUBJECT:
        return None
    cuts = range(len(text) + 1)
    if sign in ("#", "##"):
        ends = [cut for cut in cuts if fnmatch.fnmatchcase(text[:cut], pattern)] or [0]
        return text[ends[0 if sign == "#" else -1] :]
    if sign in ("%", "%%"):
        starts = [cut for cut in cuts if fnmatch.fnmatchcase(text[cut:], pattern)] or [len(text)]
        return text[: starts[-1 if sign == "%" else 0]]
    if glob.has_magic(pattern) or "&" in replacement:
        return None
    return text.replace(pattern, replacement, 1 if sign == "/" else -1) if pattern else text
