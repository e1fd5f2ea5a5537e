"""The steps between two sources or two bases: commits, releases or tags."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from packaging.version import Version

from builder.bisect.candidates.base_images import tags_from
from builder.bisect.candidates.candidate import BASE, Base, Candidate, Part, Slot, Swap, source_part
from builder.bisect.search.graph import Graph
from builder.recipe.manifest import Pin
from builder.recipe.sources.history import History
from builder.recipe.sources.index import list_releases
from builder.support.context import Context


@dataclass(frozen=True)
class Step:
    kind: str
    id: str
    title: str
    link: str | None
    swap: Swap


@dataclass(frozen=True)
class Line:
    older: Candidate
    newer: Candidate
    steps: Sequence[Step]  # the last one gives `newer`
    graph: Graph
    fixes: bool = False  # the older end is the bad one
    adds_up: bool = False  # a step's candidate has the swaps of all the steps up to it

    def at(self, step: int) -> Candidate:
        if step < 0 or step == self.graph.last:
            return self.older if step < 0 else self.newer
        return self.older.swapped(*(each.swap for each in self.steps[0 if self.adds_up else step : step + 1]))


def chain(
    older: Candidate, newer: Candidate, steps: Sequence[Step], *, fixes: bool = False, adds_up: bool = False
) -> Line:
    return Line(older, newer, steps, Graph.chain(len(steps)), fixes, adds_up)


def _source_step(kind: str, name: str, title: str, pin: Pin) -> Step:
    part = source_part(pin)
    return Step(kind, name, title, part.link, {Slot(pin.upstream.name): part})


def release_line(name: str, good: Candidate, bad: Candidate, context: Context) -> Line:
    fixes = Version(str(bad.pin(name).release)) < Version(str(good.pin(name).release))
    older, newer = (bad, good) if fixes else (good, bad)
    first = older.pin(name)
    last = newer.pin(name)
    listed = list_releases(first.upstream.distribution, context)
    between = [each for each in listed if Version(str(first.release)) < Version(each) < Version(str(last.release))]
    steps = [
        _source_step("release", release, f"{name} {release}", Pin(last.upstream, last.git, release=release))
        for release in [*between, str(last.release)]
    ]
    return chain(older, newer, steps, fixes=fixes)


def commit_step(commit: str, subject: str, like: Pin) -> Step:
    """A commit counts as the version of the older end, for patches that are limited to versions."""
    pin = Pin(like.upstream, like.git, commit, version=like.version or like.release)
    return _source_step("commit", commit, f"{like.upstream.name} {commit[:12]} {subject}".strip(), pin)


def commit_line(
    name: str, older: Candidate, newer: Candidate, ends: tuple[str, str], history: History, fixes: bool
) -> Line:
    commits = history.between(*ends)
    places = {commit.id: place for place, commit in enumerate(commits)}
    graph = Graph.of([[places.get(parent) for parent in commit.parents] for commit in commits])
    like = replace(older.pin(name), git=newer.pin(name).git)
    return Line(older, newer, [commit_step(commit.id, commit.subject, like) for commit in commits], graph, fixes)


def tag_line(good: Candidate, bad: Candidate, context: Context) -> Line:
    assert good.base and bad.base
    tags = tags_from(good.base.ref, bad.base.ref, context)
    fixes = tags[0][1].place > tags[-1][1].place
    steps = []
    for ref, tag in (tags[::-1] if fixes else tags)[1:]:
        swap = {BASE: Part(ref, ref, Base(ref, bad.base.package_paths, {}), ref)}
        steps.append(Step("image", ref, ref, ref, swap) if tag.date else Step("release", tag.release, ref, ref, swap))
    return chain(bad, good, steps, fixes=True) if fixes else chain(good, bad, steps)
