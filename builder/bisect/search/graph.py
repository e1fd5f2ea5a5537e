"""The steps between two ends, and which of them each one contains. A set of steps is a bit mask."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from builder.support.errors import BadInput

MAX_STEPS = 20_000


@dataclass(frozen=True)
class Graph:
    """Steps are numbered oldest first. The last is the newer end; the older end is not one of them."""

    contains: Sequence[int]
    mainline: frozenset[int]  # the first parents of the last step

    @classmethod
    def of(cls, parents: Sequence[Sequence[int | None]]) -> "Graph":
        """From each step's parents, where None is one that the older end contains."""
        if len(parents) > MAX_STEPS:
            raise BadInput(
                f"{len(parents):,} changes lie between the ends; the limit is {MAX_STEPS:,}", hint="choose closer ends"
            )
        contains: list[int] = []
        for step, own in enumerate(parents):
            mask = 1 << step
            for parent in own:
                mask |= 0 if parent is None else contains[parent]
            contains.append(mask)
        mainline = [len(parents) - 1]
        while (first := next(iter(parents[mainline[-1]]), None)) is not None:
            mainline.append(first)
        return cls(contains, frozenset(mainline))

    @classmethod
    def chain(cls, length: int) -> "Graph":
        return cls.of([[step - 1] if step else [] for step in range(length)])

    @property
    def last(self) -> int:
        return len(self.contains) - 1


def members(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest
