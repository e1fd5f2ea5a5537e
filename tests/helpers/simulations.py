"""The search on made-up measurements, beside the two plain ways to bisect under noise."""

import random
import statistics

from builder.bisect.search.bayesian import Search
from builder.bisect.search.graph import Graph
from builder.bisect.search.noise import Exact, Metric, Tally, tally
from builder.bisect.search.rounds import compare_ends, locate
from builder.recipe.sources.history import History

COMMITS, ERROR = 256, 0.05
_CHAIN = Graph.chain(COMMITS)


class World:
    """A line of commits with one change; -1 is the good end."""

    def __init__(self, seed, drop=0.10, noise=0.05, failure_rates=None):
        self.rng, self.trials = random.Random(seed), 0
        self.culprit, self.drop, self.noise, self.rates = self.rng.randrange(COMMITS), drop, noise, failure_rates

    def measure(self, commit):
        self.trials += 1
        is_bad = commit >= self.culprit
        if self.rates:
            return float(self.rng.random() < self.rates[is_bad])
        return 2600 * (1 - self.drop * is_bad) * self.rng.gauss(1, self.noise)


def ours(world, noise=None, workers=1):
    """The commit that is blamed, or None."""
    noise, ends = noise or Metric(), ([], [])

    def measure_ends(sides):
        values = [world.measure(COMMITS - 1 if side else -1) for side in sides]
        for side, value in zip(sides, values, strict=True):
            ends[side].append(value)
        return values

    if compare_ends(noise, ERROR, workers, measure_ends) != "differ":
        return None
    search = Search(_CHAIN, noise, tally(noise, ends[0]), tally(noise, ends[1]), ERROR / 2)
    found = locate(
        search, workers, lambda steps: [world.measure(step) for step in steps] if world.trials < 400 else 1 / 0
    )
    return found.steps[0] if found.steps else None


def with_repeats(world, repeats):
    """Each commit's mean against the midpoint of the ends."""

    def level(commit):
        return statistics.fmean(world.measure(commit) for _ in range(repeats))

    good, bad = -1, COMMITS - 1
    high, low = level(good), level(bad)
    if low >= high:
        return None
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if level(middle) < (high + low) / 2 else (middle, bad)
    return bad


def search_history(history):
    """The commits that the search names in a git history, and its number of trials."""
    commits = History(str(history.repo.path), [], None).between(history.commits[0], history.commits[-1])
    places, tried = {commit.id: place for place, commit in enumerate(commits)}, []

    def measure(steps):
        tried.append(commit := commits[steps[0]].id)
        return [None if commit in history.unbuildable else float(commit in history.faulty)]

    graph = Graph.of([[places.get(parent) for parent in commit.parents] for commit in commits])
    found = locate(Search(graph, Exact(), Tally.of([0]), Tally.of([1]), ERROR), 1, measure)
    return {commits[step].id for step in found.steps}, len(tried)
