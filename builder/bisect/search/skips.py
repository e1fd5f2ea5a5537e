"""Guessing which steps can be tried. Those that cannot come in stretches, and branches inherit them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence

from builder.bisect.search.graph import Graph

_USUAL_STRETCH = 10
_IN_A_STRETCH = 0.02


def chance_to_run(graph: Graph, ran: Iterable[int], skipped: Sequence[int]) -> Callable[[int], float]:
    """It is the lower, the nearer a step is to a stretch of skips and the longer that stretch."""
    if not skipped:
        return lambda step: 1.0
    mainline = sum(1 << step for step in graph.mainline)

    def place_of(step: int) -> int:
        """A step of a branch stands where the branch left the first parents."""
        return (graph.contains[step] & mainline).bit_count()

    broken = set(map(place_of, skipped))
    known = sorted({-1, len(graph.mainline) + 1, *broken, *map(place_of, ran)})
    length = _stretch_lengths(known, broken)

    def chance(step: int) -> float:
        place = place_of(step)
        index = bisect_left(known, place)
        below = known[index - 1]
        above = known[index]
        if above == place:
            return _IN_A_STRETCH if place in broken else 1.0
        runs = 1.0
        for near, far in ((below, above), (above, below)):
            if near in broken:
                reach = length[near] / (length[near] + abs(place - near))
                runs *= 1 - reach * (1 if far in broken else abs(far - place) / abs(far - near))
        return runs

    return chance


def _stretch_lengths(known: Sequence[int], broken: set[int]) -> dict[int, int]:
    stretches: list[list[int]] = [[]]
    for place in known:
        if place in broken:
            stretches[-1].append(place)
        else:
            stretches.append([])
    return {place: own[-1] - own[0] + _USUAL_STRETCH for own in stretches for place in own}
