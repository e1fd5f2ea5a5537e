"""From two ends to the changes that matter: first the components, then inside each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from builder.bisect.candidates.base_images import BaseContents, commit_of, on_one_line
from builder.bisect.candidates.candidate import COMPONENTS, FROM_SOURCE, METHOD, Candidate, Slot, Swap, source_part
from builder.bisect.candidates.steps_between import Step, chain, commit_line, commit_step, release_line, tag_line
from builder.bisect.line_search import Culprit, LineSearch
from builder.recipe.sources.history import History
from builder.recipe.upstreams import UPSTREAMS
from builder.support.context import Context
from builder.support.errors import BadInput, Unavailable

_KINDS = {"packages": "package", "patches": "patch", "tables": "row", "settings": "setting"}


@dataclass(frozen=True)
class CulpritSearch:
    line_search: LineSearch
    base_contents: BaseContents
    context: Context
    into_commits: bool  # go on from a release or an image to its commits
    notes: list[str]

    def blame(self, good: Candidate, bad: Candidate) -> list[Culprit]:
        """Several culprits cause the fault only together."""
        swaps = {component: swap for component in COMPONENTS if (swap := good.swap_to(bad, component))}
        steps = [Step("component", name, _describe(name, good, swap), None, swap) for name, swap in swaps.items()]
        found = self._needed("components", good, bad, steps, is_last=False)
        return [inner for each in found for inner in (self._inside(each) if each.is_single else [each])]

    def _needed(self, what: str, good: Candidate, bad: Candidate, steps: list[Step], is_last: bool) -> list[Culprit]:
        """Add the changes in order until the fault shows; then see whether the last one is enough by itself."""
        found: list[Culprit] = []
        start = good
        while True:
            culprit = self._first(what, start, bad, steps, is_last)
            found.append(culprit)
            if not culprit.is_single or culprit.steps[0] is steps[0]:
                return found
            step = culprit.steps[0]
            start = start.swapped(step.swap)
            bad = culprit.bad
            steps = steps[: steps.index(step)]
            alone = Step("alone", step.id, f"{step.title}, alone", None, good.swap_to_all(start))
            rest = Step("rest", "", "with the changes before it", None, {})
            check = self.line_search.narrow(
                "whether it is enough alone", chain(good, bad, [alone, rest]), is_last=False
            )
            found[-1] = replace(culprit, confidence=culprit.confidence * check.confidence)
            if not check.is_single:
                self.notes.append(f"{step.title} could not be tried without the changes before it")
            if list(check.steps) != [rest]:
                return found

    def _first(self, what: str, good: Candidate, bad: Candidate, steps: list[Step], is_last: bool) -> Culprit:
        """Changes that cannot be built in one order get a second chance in the other, which then stays in `steps`."""
        culprit = self.line_search.narrow(what, chain(good, bad, steps, adds_up=True), is_last=is_last)
        if culprit.is_settled and len(culprit.steps) > 1:
            start = steps.index(culprit.steps[0])
            backwards = culprit.steps[::-1]
            steps[start : start + len(backwards)] = backwards
            again = self.line_search.narrow(
                what, chain(culprit.good, culprit.bad, backwards, adds_up=True), is_last=is_last
            )
            culprit = replace(again, confidence=again.confidence * culprit.confidence)
        return culprit

    def _inside(self, outer: Culprit) -> list[Culprit]:
        component = outer.steps[0].id
        good = outer.good
        bad = outer.bad
        if component in UPSTREAMS:
            found = self._in_upstream(component, outer)
        elif component == "base":
            found = self._in_base(outer)
        else:
            steps = [_slot_step(slot, good, bad) for slot in good.swap_to(bad, component)]
            found = [each.within(outer) for each in self._needed(f"changes to the {component}", good, bad, steps, True)]
        return [replace(each, component=each.component or component) for each in found]

    def _in_upstream(self, name: str, outer: Culprit) -> list[Culprit]:
        pins = outer.good.pin(name), outer.bad.pin(name)
        if not all(pin.is_remote for pin in pins):
            self.notes.append(f"a {name} folder or image has no history to search; pin commits to go further")
            return [outer]
        if not all(pin.release for pin in pins):
            return [self._controlled(self._among_commits(name, outer))]
        line = release_line(name, outer.good, outer.bad, self.context)
        release = self.line_search.narrow(f"{name} releases", line, is_last=not self.into_commits).within(outer)
        if self.into_commits and release.is_single:
            try:
                pinned = replace(
                    release, good=self._at_commit(name, release.good), bad=self._at_commit(name, release.bad)
                )
            except (Unavailable, BadInput) as error:
                self.notes.append(f"the commits of {release.steps[0].title} were not searched: {error.message}")
            else:
                release = self._among_commits(name, pinned)
        return [self._controlled(release)]

    def _at_commit(self, name: str, candidate: Candidate) -> Candidate:
        """The same release, with its tag resolved."""
        pin = candidate.pin(name)
        return candidate.swapped({Slot(name): source_part(replace(pin, commit=commit_of(pin, self.context)))})

    def _among_commits(self, name: str, outer: Culprit) -> Culprit:
        good = outer.good
        bad = outer.bad
        good_commit, bad_commit = (str(commit_of(each.pin(name), self.context)) for each in (good, bad))
        if good_commit == bad_commit:
            self.notes.append(f"both ends are {name} commit {good_commit[:12]}: its wheel and its repository differ")
            return outer
        history = History(bad.pin(name).git, [good_commit, bad_commit], self.context)
        fork = history.fork_point(good_commit, bad_commit)
        fixes = False
        if fork == bad_commit:
            fixes = True
        elif fork != good_commit:  # as between two release branches: the good end may hold a fix of its own
            at_fork = commit_step(fork, "(where the ends part)", good.pin(name))
            side = self.line_search.narrow(
                "sides of the fork", chain(good, bad, [at_fork, outer.steps[0]]), is_last=False
            )
            outer = replace(outer, confidence=outer.confidence * side.confidence)
            if side.is_single:
                good = side.good
                bad = side.bad
                fixes = side.steps[0] is at_fork
            else:
                self.notes.append(
                    f"the two histories diverge at {fork[:12]}, which could not be tried; it is taken to be good"
                )
        older, newer, tip = (bad, good, good_commit) if fixes else (good, bad, bad_commit)
        line = commit_line(name, older, newer, (fork, tip), history, fixes)
        return self.line_search.narrow(f"{name} commits", line, is_last=True).within(outer)

    def _in_base(self, outer: Culprit) -> list[Culprit]:
        good = outer.good
        bad = outer.bad
        assert good.base and bad.base
        if on_one_line(good.base.ref, bad.base.ref):
            line = tag_line(good, bad, self.context)
        else:
            line = chain(good, bad, [Step("image", bad.base.ref, outer.steps[0].title, bad.base.ref, {})])
        image = self.line_search.narrow("images", line, is_last=not self.into_commits).within(outer)
        if self.into_commits and image.is_single and (ends := self._sources_apart(image)):
            # A base that is left to blame is the image itself, now with its sources ruled out.
            inner = self.blame(*ends)
            if any(each.is_single and each.component in UPSTREAMS for each in inner):
                return [each.within(image) for each in inner]
            self.notes.append(_why_not_deeper(inner))
        return [image]

    def _sources_apart(self, image: Culprit) -> tuple[Candidate, Candidate] | None:
        """The two images again, with the sources that they hold as components of their own."""
        ends = [image.good, image.bad]
        differ = False
        for name in (name for name in UPSTREAMS if all(end.pin(name).from_base for end in ends)):
            try:
                pins = [pin for end in ends if end.base and (pin := self.base_contents.held(end.base, end.pin(name)))]
                commits = [str(commit_of(pin, self.context)) for pin in pins]
                if len(set(commits)) == 2:
                    History(pins[1].git, commits, self.context).fork_point(*commits)
            except (Unavailable, BadInput) as error:
                self.notes.append(f"the {name} commits between the two images were not searched: {error.message}")
                continue
            if len(pins) < 2:
                self.notes.append(f"the images do not say which {name} commit they hold")
            elif commits[0] != commits[1]:
                swaps = [
                    {Slot(name): source_part(replace(pin, commit=c))} for pin, c in zip(pins, commits, strict=True)
                ]
                ends = [end.swapped(swap) for end, swap in zip(ends, swaps, strict=True)]
                differ = True
        for end, same in zip(ends, (image.good, image.bad), strict=True):
            self.line_search.trials.count_as(end, same)
        return (ends[0], ends[1]) if differ else None

    def _controlled(self, culprit: Culprit) -> Culprit:
        """Where a layer gave way to a source build at the culprit, the way of building may be the cause."""
        methods = [self.line_search.trials.method_of(each) for each in (culprit.good, culprit.bad)]
        if not culprit.is_single or sorted(methods) != ["layer", "source"]:
            return culprit
        layer_is_good = methods[0] == "layer"
        control = (culprit.good if layer_is_good else culprit.bad).swapped({METHOD: FROM_SOURCE})
        method = Step("method", "source", "building from source, instead of as a layer on the base", None, {})
        first, second = (method, culprit.steps[0]) if layer_is_good else (culprit.steps[0], method)
        steps = [replace(first, swap=culprit.good.swap_to_all(control)), second]
        found = self.line_search.narrow("ways of building", chain(culprit.good, culprit.bad, steps), is_last=False)
        if not found.is_single:
            self.notes.append("one side of the culprit is a layer and the other a source build, which may be the cause")
            return culprit
        if found.steps[0].kind == "method":
            return replace(found, component="method")
        return replace(culprit, good=found.good, bad=found.bad, confidence=culprit.confidence * found.confidence)


def _why_not_deeper(inner: Sequence[Culprit]) -> str:
    if all(each.is_single and each.component == "base" for each in inner):
        return "neither the image's sglang nor its aiter is to blame: it is something else in the image"
    suspects = [step.title for each in inner for step in each.steps]
    if suspects:
        return f"inside the image, no one commit could be named; the suspects run from {suspects[0]} to {suspects[-1]}"
    return "inside the image, no difference showed again"


def _describe(component: str, good: Candidate, swap: Swap) -> str:
    if component in _KINDS:
        return f"the {component} ({len(swap)} changed)"
    slot = Slot(component)
    after = swap[slot]
    return f"{component} {after and after.label} in place of {good.parts[slot].label}"


def _slot_step(slot: Slot, good: Candidate, bad: Candidate) -> Step:
    before = good.parts.get(slot)
    after = bad.parts.get(slot)
    part = after or before
    if after is None:
        verb = "removing"
    elif before:
        verb = "changing"
    else:
        verb = "adding"
    assert part
    name = part.label if slot.component == "patches" else slot.name
    return Step(_KINDS[slot.component], name, f"{verb} {part.label}", part.link, {slot: after})
