"""The nearest right word for a wrong one."""

from collections.abc import Iterable


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    import difflib

    options = sorted(choices)
    by_folded = {option.lower(): option for option in options}
    if close := difflib.get_close_matches(word.lower(), by_folded, n=1):
        return f"did you mean {by_folded[close[0]]!r}?"
    return f"use one of: {', '.join(options)}" if options else "there are none to choose from"
