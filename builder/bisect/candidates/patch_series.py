"""A candidate's patches on its source. Each is carried from the end that it came from, by the ordinary rebase."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

from builder.bisect.candidates.candidate import Candidate, Part, Slot
from builder.bisect.candidates.recipe_slots import OwnPatch
from builder.patches.merge.outcome import PatchOutcome
from builder.patches.merge.series_merge import CarryJob, series_on
from builder.patches.model import Patch
from builder.patches.patched_tree import PatchedTree
from builder.patches.series import Series
from builder.proofs.runner import Prover
from builder.recipe.sources.tree import SourceTree
from builder.support.context import Context
from builder.support.errors import CheckFailed


@dataclass
class CarriedSource:
    tree: PatchedTree
    patches: list[Patch] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _merged_order(good: Sequence[Slot], bad: Sequence[Slot]) -> list[Slot]:
    order = list(bad)
    for index, slot in enumerate(good):
        if slot not in order:
            order.insert(order.index(good[index - 1]) + 1 if index else 0, slot)
    return order


def _origin(tree: SourceTree, part: Part) -> SourceTree:
    own: OwnPatch = part.value
    trees = [inputs.tree(own.upstream) for inputs in own.made_for]
    return next((each for each in trees if each.root == tree.root), trees[0])


class SeriesCarrier:
    def __init__(self, good: Candidate, bad: Candidate, gpu: str, prover: Prover | None, context: Context) -> None:
        self._ends = (good, bad)
        self._gpu = gpu
        self._prover = prover
        self._context = context
        self._good, self._bad = ([slot for slot in end.parts if slot.component == "patches"] for end in (good, bad))

    def patches_of(self, candidate: Candidate, upstream: str) -> dict[Slot, Part]:
        is_good = not candidate.swap_to(self._ends[0], "patches")
        order = self._good if is_good else _merged_order(self._good, self._bad)
        parts = {slot: candidate.parts[slot] for slot in order if slot in candidate.parts}
        return {slot: part for slot, part in parts.items() if part.value.upstream == upstream}

    def carry(self, candidate: Candidate, tree: SourceTree) -> CarriedSource:
        """A patch that conflicts was rebased or dropped by hand between the ends, so the other end's way is tried."""
        upstream = tree.upstream.name
        notes: list[str] = []
        switched: set[Slot] = set()
        while True:
            parts = self.patches_of(candidate, upstream)
            result, conflict = self._carry_all(parts, tree)
            if conflict is None:
                return replace(result, notes=[*notes, *result.notes])
            slot = next(slot for slot, part in parts.items() if part.value.patch is conflict.patch)
            others = [end.parts.get(slot) for end in self._ends if end.parts.get(slot) != parts[slot]]
            if slot in switched or not others:
                raise CheckFailed(
                    f"{conflict.patch.name} does not carry to {upstream} {tree.label}: {conflict.evidence}"
                )
            switched.add(slot)
            candidate = candidate.swapped({slot: others[0]})
            then = "the other end's version is used" if others[0] else "it is left out, as at the other end"
            notes.append(f"{conflict.patch.name} conflicts, so {then}")

    def _carry_all(self, parts: Mapping[Slot, Part], tree: SourceTree) -> tuple[CarriedSource, PatchOutcome | None]:
        result = CarriedSource(PatchedTree(tree))
        for old, run in groupby(parts.values(), partial(_origin, tree)):
            patches = tuple(part.value.patch for part in run)
            series = Series(patches[0].path.parent, patches)
            # Patches may be limited to versions, and a bare commit has none.
            current = replace(result.tree, tree=replace(tree, version=result.tree.tree.version or old.version))
            carried = series_on(CarryJob(series, self._gpu, old, current, self._prover), self._context)
            result.tree = carried.result
            for outcome in carried.outcomes:
                if outcome.state in ("conflict", "blocked"):
                    return result, outcome
                if outcome.is_kept:
                    result.patches.append(outcome.new_patch or outcome.patch)
                elif outcome.state == "upstream":
                    result.notes.append(f"{outcome.patch.name} is retired, since upstream has it")
        return result, None
