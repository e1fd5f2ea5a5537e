"""Which commits of aiter have what sglang asks for."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache, cached_property

import msgspec

from builder.dryrun.findings import Finding
from builder.dryrun.simulator.declarations import Declarations
from builder.dryrun.simulator.events import Need
from builder.recipe.sources.history import DatedCommit, History
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.remotes import reachable_source, resolve_ref
from builder.recipe.upstreams import AITER
from builder.support.errors import Unavailable
from builder.support.files import code_hash, content_key


class FittingCommits(msgspec.Struct, frozen=True):
    newest: DatedCommit  # of aiter's default branch
    first: DatedCommit | None = None
    last: DatedCommit | None = None

    @property
    def advice(self) -> str:
        if self.first is None or self.last is None:
            return (
                f"none was found that fits, up to aiter {self.newest}: pin an earlier sglang, or patch one of the two"
            )
        until = f"the newest, {self.last}" if self.last == self.newest else str(self.last)
        return f"pin an aiter that fits, with a base that holds it: from {self.first} to {until}"


def _ever_further(start: int, count: int) -> Iterator[int]:
    yield count - 1
    for power in range(count.bit_length()):
        yield from (place for place in (start + (1 << power), start - (1 << power)) if 0 <= place < count)


def fitting_range(count: int, start: int, fits: Callable[[int], bool]) -> tuple[int, int] | None:
    """The ends of a run of commits that fit. `start` is the place of one that does not."""
    inside = next(filter(fits, _ever_further(start, count)), None)
    if inside is None:
        return None
    lowest = start + 1 if start < inside else 0
    end = start if inside < start else count
    first = bisect_left(range(count), True, lowest, inside, key=fits)
    after = bisect_left(range(count), True, inside, end, key=lambda place: not fits(place))
    return first, after - 1


class _Search:
    def __init__(self, inputs: Inputs) -> None:
        locked = inputs.lock.sources.get("aiter")
        self._pinned = locked.commit if locked else None
        self._url = inputs.manifest.pins["aiter"].git or AITER.git
        self._context = inputs.context

    @cached_property
    def _source(self) -> str:
        return reachable_source(self._url, self._pinned or "HEAD", self._context)

    @cached_property
    def _newest(self) -> str:
        return resolve_ref(self._source, "HEAD", self._context)

    def _search(self, need: Need) -> FittingCommits:
        history = History(self._source, list(filter(None, (self._newest, self._pinned))), self._context)
        commits = history.first_parents(self._newest)
        fork = history.fork_point(self._pinned or self._newest, self._newest)
        start = next((place for place, commit in enumerate(commits) if commit.id == fork), len(commits) - 1)

        @cache
        def fits(place: int) -> bool:
            blobs = history.python_files(commits[place].id, AITER.package)
            declarations = Declarations(
                lambda path: history.blob(blobs[path]) if path in blobs else None,
                lambda folder: any(path.startswith(f"{folder}/") for path in blobs),
            )
            return declarations.objection_to(need) is None

        # The pin may be a branch or be patched, and then the commit that it starts from can fit.
        ends = fitting_range(len(commits), start if not fits(start) else -1, fits)
        return FittingCommits(commits[-1], *(commits[place] for place in ends or ()))

    def commits_for(self, need: Need) -> FittingCommits:
        store = self._context.cache
        key = content_key(code_hash("dryrun", "dryrun/simulator"), self._pinned, self._newest, asdict(need))
        if (known := store.recall("aiter-commits", key)) is None:
            with self._context.progress.task(f"looking for an aiter that has {need.name or need.module}"):
                known = msgspec.to_builtins(self._search(need))
            store.remember("aiter-commits", key, known)
        return msgspec.convert(known, FittingCommits)


def with_fitting_commits(findings: Sequence[Finding], inputs: Inputs) -> Iterator[Finding]:
    search = _Search(inputs)
    obstacle = None
    for finding in findings:
        need = Need(**finding.facts["needs"]) if "needs" in finding.facts else None
        if need is None or need.module.partition(".")[0] != "aiter":
            yield finding
            continue
        try:
            fitting = None if obstacle else search.commits_for(need)
        except Unavailable as error:
            fitting = None
            obstacle = error.message
        if fitting is None:
            yield replace(finding, remedy=f"{finding.remedy}; aiter's history was not searched: {obstacle}")
            continue
        ends = {"first": fitting.first.id, "last": fitting.last.id} if fitting.first and fitting.last else None
        yield replace(finding, remedy=fitting.advice, facts={**finding.facts, "aiter_commits": ends})
