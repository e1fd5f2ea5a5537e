"""One search along one line, with real trials."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from builder.bisect.candidates.candidate import Candidate
from builder.bisect.candidates.steps_between import Line, Step
from builder.bisect.search.bayesian import OLDER_END, ChangeLocation, Search
from builder.bisect.search.noise import Noise, tally
from builder.bisect.search.rounds import locate
from builder.bisect.trials.scheduler import OutOfTrials, Trials
from builder.support.progress import Progress
from builder.support.shorten import counted


@dataclass(frozen=True)
class LineResult:
    """A line and what was measured along it, for the plot."""

    line: Line
    values: dict[int, list[float]]
    located: ChangeLocation


@dataclass(frozen=True)
class Culprit:
    steps: Sequence[Step]  # one; several that could not be told apart; or none, if the difference did not hold up
    is_settled: bool
    confidence: float
    fixes: bool
    good: Candidate  # the nearest that were tried on either side
    bad: Candidate
    searched: LineResult
    component: str = ""
    inside: tuple[Step, ...] = ()  # the release or image that holds it

    @property
    def is_single(self) -> bool:
        return self.is_settled and len(self.steps) == 1

    def within(self, outer: "Culprit") -> "Culprit":
        named = [
            step for step in outer.steps if step.kind != "component" and self.steps and step.id != self.steps[0].id
        ]
        inside = (*outer.inside, *named, *self.inside)
        return replace(self, confidence=self.confidence * outer.confidence, inside=inside)


@dataclass
class LineSearch:
    trials: Trials
    noise: Noise
    error: float
    progress: Progress
    notes: list[str] = field(default_factory=list)

    def narrow(self, what: str, line: Line, *, is_last: bool) -> Culprit:
        """Half the allowed error goes to the last search, and an eighth to each that leads to it."""
        last = line.graph.last
        values = {OLDER_END: self.trials.values(line.older), last: self.trials.values(line.newer)}
        good, bad = (tally(self.noise, values[end]) for end in ((last, OLDER_END) if line.fixes else (OLDER_END, last)))
        search = Search(line.graph, self.noise, good, bad, self.error / (2 if is_last else 8), line.fixes)

        def measure(steps: Sequence[int]) -> list[float | None]:
            left = search.trials_left()
            status = f"{what} ({last + 1}): about {counted(left, 'trial')} left"
            labels = [line.steps[step].title if step >= 0 else "the older end" for step in steps]
            measured = self.trials.run([line.at(step) for step in steps], labels, status)
            for step, value in zip(steps, measured, strict=True):
                values.setdefault(step, []).extend([] if value is None else [value])
            return measured

        try:
            located = locate(search, self.trials.workers, measure) if last else ChangeLocation((0,), 1.0, True)
        except OutOfTrials:
            located = search.result()
        if self.noise.is_exact and search.has_contradictions():
            self.notes.append(f"among the {what} the test changes more than once; if it is flaky, pass --flaky")
        older, newer = _neighbours(line, located.steps, [step for step, own in values.items() if own and step >= 0])
        sides = (newer, older) if line.fixes else (older, newer)
        steps = [line.steps[step] for step in located.steps]
        searched = LineResult(line, values, located)
        return Culprit(steps, located.is_settled, located.confidence, line.fixes, sides[0], sides[1], searched)


def _neighbours(line: Line, suspects: Sequence[int], tried: Sequence[int]) -> tuple[Candidate, Candidate]:
    contains = line.graph.contains
    mask = sum(1 << step for step in suspects)
    after = min((step for step in tried if mask and contains[step] & mask == mask), default=line.graph.last)
    before = (step for step in tried if mask and not contains[step] & mask and contains[after] >> step & 1)
    return line.at(max(before, default=OLDER_END)), line.at(after)
