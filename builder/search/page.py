"""search.html: throughput against latency for each candidate, with the frontier."""

from collections.abc import Sequence

from builder.search.result import CandidateResult, SearchResult
from builder.support.chart import BLUE, GREY, ORANGE, Chart, Point, PointSeries, ticks
from builder.support.pages import render
from builder.support.shorten import human_time


def frontier(points: Sequence[Point]) -> list[Point]:
    """Of latency and throughput: those that no other beats in both, by rising latency."""
    best: list[Point] = []
    for point in sorted(points, key=lambda point: (point[0], -point[1])):
        if not best or point[1] > best[-1][1]:
            best.append(point)
    return best


def _point_of(candidate: CandidateResult, result: SearchResult) -> Point | None:
    """A single stream's speed is its time between tokens already, so there the other latency is shown."""
    if candidate.failure or not (candidate.figures and candidate.tokens_per_second):
        return None
    seconds = candidate.figures.seconds_a_token if result.aim == "throughput" else candidate.figures.ttft
    return None if seconds is None else (1000 * seconds, candidate.tokens_per_second)


def _chart(result: SearchResult, points: dict[int, Point]) -> Chart:
    latencies = ticks(0, max(x for x, _ in points.values()) * 1.05)
    won = result.leader if result.winner else None
    colours = {n: ORANGE if result.candidates[n - 1].name == won else BLUE if n == 1 else GREY for n in points}
    is_loaded = result.aim == "throughput"
    return Chart(
        f"Output {result.unit}" + (", at the limit on latency" if is_loaded else ""),
        x_end=latencies[-1],
        levels=ticks(0, max(y for _, y in points.values()) * 1.05),
        width=920,
        left=56,
        below=44,
        plot_height=380,
        caption="ms between a request's tokens" if is_loaded else "ms to the first token, p95",
        labels=[(x, f"{x:g}") for x in latencies],
        lines=[PointSeries(frontier(list(points.values())), "#2e7d32")],
        dots=[PointSeries([point], colours[number]) for number, point in points.items()],
        names=[(point, str(number)) for number, point in points.items()],
    )


def search_page(result: SearchResult) -> str:
    numbered = list(enumerate(result.candidates, 1))
    points = {number: point for number, each in numbered if (point := _point_of(each, result))}
    on_the_frontier = frontier(list(points.values()))
    return render(
        "search/templates/search.html",
        headline=f"{result.manifest}: the search for {result.profile}",
        result=result,
        chart=_chart(result, points) if points else None,
        rows=sorted(numbered, key=lambda row: (bool(row[1].failure), -(row[1].tokens_per_second or 0))),
        frontier=[number for number, point in points.items() if point in on_the_frontier],
        node_time=human_time(result.node_seconds),
        colours={"winner": ORANGE, "present": BLUE},
    )
