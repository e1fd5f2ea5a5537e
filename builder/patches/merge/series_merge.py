"""Carrying a series from the source that it was made for to another, patch by patch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from builder.patches.merge.commit_merge import CommitMerger, Conflict, MergedCommit
from builder.patches.merge.outcome import FileReport, PatchOutcome
from builder.patches.merge.text_merge import merged_cleanly
from builder.patches.merge.upstream_changes import UpstreamChanges
from builder.patches.model import Patch
from builder.patches.patched_tree import AppliedCommit, AppliedPatch, Changes, DoesNotApply, PatchedTree
from builder.patches.proof_files import Proof, ProofResult, ProofRunner
from builder.patches.refresh import gives, refreshed
from builder.patches.series import Series
from builder.patches.work_repo import WorkRepo
from builder.recipe.sources.tree import SourceTree
from builder.support.context import Context
from builder.support.errors import DayzeroError
from builder.support.files import content_key, sha256

_STEP = "step-"
_NAMED_FILES = 3


@dataclass(frozen=True)
class ConflictStop:
    """Where a work tree waits for a person."""

    patch: str
    step: str  # names this commit on this tree, to file the resolution under
    parent: str
    conflicts: tuple[str, ...]


@dataclass
class CarriedSeries:
    outcomes: list[PatchOutcome]
    result: PatchedTree  # the new source with every patch that was carried
    stop: ConflictStop | None = None

    @property
    def is_clean(self) -> bool:
        return all(outcome.state not in ("conflict", "blocked") for outcome in self.outcomes)


@dataclass(frozen=True)
class CarryJob:
    series: Series
    gpu: str
    old: SourceTree
    new: PatchedTree
    prover: ProofRunner | None = None
    resolutions: Mapping[str, Changes] = field(default_factory=dict)
    refused: Mapping[str, str] = field(default_factory=dict)  # patches that merge and are known to be wrong, with why
    # Only the outcomes are wanted. Later patches are tried on all that merges of an earlier one, and none is written.
    is_survey: bool = False


class _Step(NamedTuple):
    """One commit of a patch, as it was carried."""

    name: str
    commit: AppliedCommit
    old: PatchedTree
    before: PatchedTree
    merged: MergedCommit
    is_by_hand: bool = False


def _some(paths: Sequence[str], of: int) -> str:
    return ", ".join(paths) if len(paths) <= _NAMED_FILES else f"{len(paths)} of its {of} files"


def _file_states(verdicts: Mapping[str, str], conflicts: Mapping[str, Conflict]) -> tuple[FileReport, ...]:
    files: list[FileReport] = []
    for path, state in sorted(verdicts.items()):
        if path in conflicts:
            files.append({"path": path, "state": "conflict", "why": conflicts[path].why})
        else:
            files.append({"path": path, "state": state})
    return tuple(files)


def _without_effect(outcome: PatchOutcome, verdicts: Mapping[str, str], by_hand: bool) -> PatchOutcome:
    """The outcome of a patch whose merge changes nothing."""
    if by_hand:
        return replace(outcome, state="upstream", evidence="it was dropped by hand", review=())
    if outcome.review:
        evidence = "upstream seems to have the same change in other words; if so, drop it with --skip"
        to_review = tuple(path for path, verdict in verdicts.items() if verdict == "review")
        return replace(outcome, evidence=evidence, conflicts=to_review)
    outcome = replace(outcome, state="upstream", evidence="merging it changes nothing: upstream has the same change")
    if outcome.absent:
        note = f"its hunks for {', '.join(outcome.absent)} could not be compared with upstream"
        return replace(outcome, review=(note,))
    return outcome


class _Carrier:
    def __init__(self, job: CarryJob, context: Context, work_tree: Path | None) -> None:
        self._job = job
        self._context = context
        self._work_tree = work_tree
        self._old = PatchedTree(replace(job.old, package_only=job.old.package_only or job.new.tree.package_only))
        self._plan = [self._on_old_source(patch) for patch in job.series.patches]
        self._merger = CommitMerger(UpstreamChanges(self._old.tree, job.new.tree, self._old.changes, context), context)
        self._current = job.new
        self._stuck: dict[str, str] = {}  # each file that lacks a part of a patch, with that patch
        self._steps: list[_Step] = []

    def run(self) -> CarriedSeries:
        outcomes = []
        for patch, (old, applied) in zip(self._job.series.patches, self._plan, strict=True):
            before = self._current
            self._steps = []
            outcomes.append(outcome := self._carry(patch, old, applied))
            if outcome.state not in ("conflict", "blocked"):
                continue
            if self._work_tree:
                return CarriedSeries(outcomes, before, self._stop_at(outcome, self._work_tree) if self._steps else None)
            left_out = outcome.conflicts if self._job.is_survey else [each["path"] for each in outcome.files]
            self._stuck = dict.fromkeys(left_out, patch.name) | self._stuck
            if not self._job.is_survey:
                self._current = before
        return CarriedSeries(outcomes, self._current)

    def _stop_at(self, outcome: PatchOutcome, folder: Path) -> ConflictStop:
        from builder.patches.merge.work_tree import make_work_tree

        step = self._steps[-1]
        parent = make_work_tree(folder, step.old, step.commit, step.before, step.merged, self._context)
        return ConflictStop(outcome.patch.name, step.name, parent, outcome.conflicts)

    def _on_old_source(self, patch: Patch) -> tuple[PatchedTree, AppliedPatch | DoesNotApply | None]:
        before = self._old
        job = self._job
        if job.series.why_not(patch, job.gpu, job.old.version):
            return before, None
        try:
            self._old = before.with_patch(patch)
        except DoesNotApply as error:
            return before, error
        return before, self._old.applied[-1]

    def _carry(self, patch: Patch, old: PatchedTree, applied: AppliedPatch | DoesNotApply | None) -> PatchOutcome:
        job = self._job
        before = self._current
        if reason := job.series.why_not(patch, job.gpu, before.tree.version):
            return PatchOutcome(patch, "not-applicable", reason)
        proof = job.prover.proof_of(patch, before.tree.upstream.name) if job.prover else None
        found = self._prove(proof, before)
        # A proof that passes everywhere shows nothing, so it must have failed where the patch was made.
        if found and found.verdict == "pass" and (then := self._prove(proof, old)) and then.verdict == "fail":
            evidence = f"its proof fails on {job.old.label} and passes here without it: {found.evidence}"
            return PatchOutcome(patch, "upstream", evidence, before=found, after=found)
        if isinstance(applied, AppliedPatch):
            outcome = replace(self._merge(patch, applied, old), before=found)
        else:
            outcome = replace(self._apply_as_text(patch, applied), before=found)
        if outcome.state == "conflict" and found and found.verdict == "not-run":
            advice = "its proof, which could not run here, would tell if upstream has fixed it: see `dayzero prove`"
            return replace(outcome, evidence=f"{outcome.evidence}; {advice}")
        if outcome.state not in ("applies", "rebased", "upstream"):
            return outcome
        if why := job.refused.get(patch.name):
            return replace(outcome, state="conflict", evidence=why)
        return self._with_proof(outcome, proof)

    def _with_proof(self, outcome: PatchOutcome, proof: Proof | None) -> PatchOutcome:
        """A patch that merges is still in conflict if its proof then fails."""
        outcome = replace(outcome, after=self._prove(proof, self._current))
        if outcome.after and outcome.after.verdict == "fail":
            if blocker := next((self._stuck[f["path"]] for f in outcome.files if f["path"] in self._stuck), None):
                return replace(outcome, state="blocked", evidence=f"it builds on {blocker}, which is not carried")
            return replace(
                outcome, state="conflict", evidence=f"it merges, but its proof fails: {outcome.after.evidence}"
            )
        if outcome.before and outcome.before.verdict == "pass" and outcome.state != "upstream":
            return replace(outcome, review=(*outcome.review, "its proof passes without it, but was never seen to fail"))
        return outcome

    def _prove(self, proof: Proof | None, source: PatchedTree) -> ProofResult | None:
        if proof is None or self._job.prover is None:
            return None
        with self._context.progress.task(f"running {proof.path.name} on {source.tree.label}"):
            return self._job.prover.run(proof, source)

    def _apply_as_text(self, patch: Patch, failure: DoesNotApply | None) -> PatchOutcome:
        """A patch that does not fit the old source has no merge base: it applies as it is, or not at all."""
        try:
            result = self._current.with_patch(patch)
        except DoesNotApply as error:
            if _is_contained(patch, self._current):
                return PatchOutcome(patch, "upstream", "upstream has every line of its result")
            advice = f"it does not apply to {self._job.old.label} either; say with --from what it was made for"
            conflicts = (error.details[0].partition(": ")[0],)
            return PatchOutcome(patch, "conflict", advice if failure else error.details[0], conflicts=conflicts)
        self._current = result
        return _as_it_is(result.applied[-1])

    def _resolution(self, patch: Patch, index: int) -> tuple[str, Changes | None]:
        """The step's name, and what a person made of it."""
        resolutions = self._job.resolutions
        states = self._current.changes.items()
        if not (resolutions or self._work_tree):
            return "", None
        name = _STEP + content_key(sha256(patch.text), index, {p: s and (sha256(s.data), s.mode) for p, s in states})
        if name not in resolutions and not all(step.startswith(_STEP) for step in resolutions):
            return name, resolutions.get(self._first_name(patch, index))
        return name, resolutions.get(name)

    def _first_name(self, patch: Patch, index: int) -> str:
        """The first release named a step by git's tree, and its rebases may still be waiting."""
        from builder.patches.merge.work_tree import commit_of

        with self._context.cache.scratch() as folder:
            repo = WorkRepo.create(folder)
            commit = commit_of(repo, self._current, self._old.tree.package_only, self._context)
            return content_key(sha256(patch.text), index, repo.git.rev_parse(f"{commit}^{{tree}}"))

    def _take_steps(self, applied: AppliedPatch, old: PatchedTree) -> None:
        for index, commit in enumerate(applied.commits):
            name, resolved = self._resolution(applied.patch, index)
            if resolved is None:
                merged = self._merger.merge(commit, old, self._current, self._stuck)
            else:
                merged = self._merger.with_resolution(commit, old, self._current, resolved)
            self._steps.append(_Step(name, commit, old, self._current, merged, resolved is not None))
            if merged.conflicts and not self._job.is_survey:
                return
            old = old.changed(commit.changes)
            self._current = self._current.changed(merged.with_what_merges())

    def _blocker(self, path: str, conflict: Conflict) -> str | None:
        """The patch that is not carried, if the lines in conflict are that patch's."""
        if path not in self._stuck:
            return None
        (base, _, own) = conflict.sides.data
        stock = self._old.tree.read(conflict.origin)
        return None if stock and merged_cleanly(base, stock.data, own) is not None else self._stuck[path]

    def _merge(self, patch: Patch, applied: AppliedPatch, old: PatchedTree) -> PatchOutcome:
        before = self._current
        if not any(commit.changes for commit in applied.commits):
            return _as_it_is(applied)
        self._take_steps(applied, old)
        conflicts: dict[str, Conflict] = {}
        verdicts: dict[str, str] = {}
        review: list[str] = []
        for step in self._steps:
            conflicts |= step.merged.conflicts
            verdicts |= step.merged.files
            review += step.merged.review
        files = _file_states(verdicts, conflicts)
        outcome = PatchOutcome(patch, "conflict", "", tuple(review), absent=tuple(applied.absent), files=files)
        by_hand = any(step.is_by_hand for step in self._steps)
        if (conflicts or review) and not by_hand and _is_contained(patch, before):
            self._current = before
            return PatchOutcome(patch, "upstream", "upstream has every line of its result")
        if conflicts:
            return self._with_conflicts(outcome, conflicts)
        if all(before.read(path) == self._current.read(path) for path in verdicts):
            return _without_effect(outcome, verdicts, by_hand)
        if gives(before, patch, self._current):
            return replace(outcome, state="applies")
        if by_hand:
            evidence = "resolved by hand"
        else:
            evidence = "merged, and marked for review" if review else "merged cleanly"
        new_patch = None if self._job.is_survey else self._refreshed(patch, before)
        return replace(outcome, state="rebased", evidence=evidence, new_patch=new_patch)

    def _with_conflicts(self, outcome: PatchOutcome, conflicts: Mapping[str, Conflict]) -> PatchOutcome:
        outcome = replace(outcome, conflicts=tuple(sorted(conflicts)))
        blockers = [self._blocker(path, conflict) for path, conflict in conflicts.items()]
        if all(blockers):
            return replace(outcome, state="blocked", evidence=f"it builds on {blockers[0]}, which is not carried")
        is_plain = all("same lines" in each.why for each in conflicts.values())
        start = "upstream changed the same lines of" if is_plain else "it does not merge into"
        return replace(outcome, evidence=f"{start} {_some(outcome.conflicts, len(outcome.files))}")

    def _refreshed(self, patch: Patch, before: PatchedTree) -> Patch:
        with self._context.cache.scratch() as folder:
            repo = WorkRepo.create(folder)
            steps = []
            for step in self._steps:
                if changes := step.merged.changes:
                    start = {path: step.before.read(path) for path in changes}
                    parent, head = repo.add_commits("", [(start, "", None, None), (changes, "", None, None)])
                    steps.append((step.commit, parent, head))
                elif step.commit.absent:
                    (empty,) = repo.add_commits("", [({}, "", None, None)])
                    steps.append((step.commit, empty, empty))
            try:
                return refreshed(repo, patch, steps, before, self._current)
            finally:
                repo.close()


def _as_it_is(applied: AppliedPatch) -> PatchOutcome:
    if applied.absent and not any(commit.changes for commit in applied.commits):
        evidence = "this source has none of its files; try --source git"
        return PatchOutcome(applied.patch, "unknown", evidence, absent=tuple(applied.absent))
    return PatchOutcome(applied.patch, "applies", absent=tuple(applied.absent))


def _is_contained(patch: Patch, tree: PatchedTree) -> bool:
    """Whether the patch can be taken back out of the tree, hunk for hunk."""
    changes = [change for commit in patch.commits for change in commit.changes]
    if not all(change.hunks and change.new_path and not change.new_mode for change in changes):
        return False
    backwards = [
        replace(
            commit,
            changes=tuple(
                replace(
                    change,
                    old_path=change.new_path,
                    new_path=change.old_path,
                    hunks=tuple(hunk.reversed() for hunk in change.hunks),
                )
                for change in commit.changes
            ),
        )
        for commit in reversed(patch.commits)
    ]
    try:
        return any(
            commit.changes for commit in tree.with_patch(replace(patch, commits=tuple(backwards))).applied[-1].commits
        )
    except DayzeroError:
        return False


def carry(job: CarryJob, context: Context, work_tree: Path | None = None) -> CarriedSeries:
    """With a `work_tree`, stop at the first conflict and leave it there. Without, go on and report every patch."""
    if not job.series.patches:
        return CarriedSeries([], job.new)
    return _Carrier(job, context, work_tree).run()


def series_on(job: CarryJob, context: Context, *, always_prove: bool = False) -> CarriedSeries:
    """The series on the job's new source: applied, if that is what it was made for, and otherwise carried there.

    Carrying asks the job's prover what upstream has fixed. Applying has no such question, and proves only if told to.
    """
    if job.old.root != job.new.tree.root:
        return carry(job, context)
    chosen = job.series.chosen(job.gpu, job.new.tree.version)
    result = job.new.with_patches(chosen)
    proofs = {each.patch: each for each in job.prover.prove(result)} if job.prover and always_prove else {}
    outcomes = [PatchOutcome(patch, "applies") for patch in chosen]
    proven = [replace(o, before=p.before, after=p.after) if (p := proofs.get(o.patch.name)) else o for o in outcomes]
    return CarriedSeries(proven, result)
