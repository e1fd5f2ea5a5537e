"""Carrying a series from the source that it was made for to another, patch by patch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from builder.errors import DayzeroError
from builder.patching.model import Patch
from builder.patching.patched_tree import AppliedCommit, AppliedPatch, Changes, DoesNotApply, PatchedTree
from builder.patching.series import Series
from builder.proofs.model import Proof, Result
from builder.proofs.runner import Prover
from builder.rebase.commit_merge import pick
from builder.rebase.refresh import gives, refreshed
from builder.rebase.workrepo import WorkRepo
from builder.sources.tree import SourceTree
from builder.support.context import Context
from builder.support.files import content_key, sha256

State = Literal["applies", "rebased", "upstream", "conflict", "blocked", "not-applicable"]


@dataclass(frozen=True)
class PatchOutcome:
    patch: Patch
    state: State
    evidence: str = ""
    review: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    before: Result | None = None
    after: Result | None = None
    new_patch: Patch | None = None  # for `rebased`

    def to_json(self) -> dict[str, Any]:
        lists = {name: list(getattr(self, name)) for name in ("review", "conflicts", "absent")}
        proof = (
            {"before": self.before.verdict, "after": self.after.verdict if self.after else "not-run"}
            if self.before
            else None
        )
        return {"name": self.patch.name, "state": self.state, "evidence": self.evidence, **lists, "proof": proof}


@dataclass(frozen=True)
class Stop:
    """Where a work tree waits for a person."""

    patch: str
    step: str  # names this commit on this tree, to file the resolution under
    parent: str
    conflicts: tuple[str, ...]


@dataclass
class Carried:
    outcomes: list[PatchOutcome]
    result: PatchedTree  # the new source with every patch that was carried
    stop: Stop | None = None

    @property
    def is_clean(self) -> bool:
        return all(outcome.state not in ("conflict", "blocked") for outcome in self.outcomes)


@dataclass(frozen=True)
class CarryJob:
    series: Series
    gpu: str
    old: SourceTree
    new: PatchedTree
    prover: Prover | None = None
    resolutions: Mapping[str, Changes] = field(default_factory=dict)


class _Carrier:
    def __init__(self, job: CarryJob, folder: Path, context: Context, stop_at_conflict: bool) -> None:
        self._job, self._context, self._stops = job, context, stop_at_conflict
        self._package_only = job.old.package_only or job.new.tree.package_only
        self._old = PatchedTree(replace(job.old, package_only=self._package_only))
        self._current = job.new
        self._repo = WorkRepo.create(folder)
        self._stuck: dict[str, str] = {}  # each path of a patch that was not carried, with that patch
        self._stop: Stop | None = None

    def run(self) -> Carried:
        job, repo = self._job, self._repo
        plan = [self._on_old_source(patch) for patch in job.series.patches]
        commits = [commit for _, applied in plan if isinstance(applied, AppliedPatch) for commit in applied.commits]
        chain = iter(
            repo.add_commits(repo.add_tree(job.old, self._package_only, self._context), map(_for_git, commits))
        )
        start = repo.add_tree(job.new.tree, self._package_only, self._context)
        repo.check_out(
            [
                start,
                *repo.add_commits(start, [(job.new.changes, "Earlier patches", None, None)] if job.new.changes else []),
            ][-1]
        )
        outcomes = []
        try:
            for patch, (old, applied) in zip(job.series.patches, plan, strict=True):
                picks = [next(chain) for _ in applied.commits] if isinstance(applied, AppliedPatch) else []
                outcome = self._carry(patch, old, applied, picks)
                outcomes.append(outcome)
                if outcome.state in ("conflict", "blocked"):
                    if self._stops:
                        break
                    self._stuck |= dict.fromkeys(applied.paths if isinstance(applied, AppliedPatch) else (), patch.name)
        finally:
            repo.close()
        return Carried(outcomes, self._current, self._stop)

    def _on_old_source(self, patch: Patch) -> tuple[PatchedTree, AppliedPatch | DoesNotApply | None]:
        before, job = self._old, self._job
        if job.series.why_not(patch, job.gpu, job.old.version):
            return before, None
        try:
            self._old = before.with_patch(patch)
        except DoesNotApply as error:
            return before, error
        return before, self._old.applied[-1]

    def _carry(
        self, patch: Patch, old: PatchedTree, applied: AppliedPatch | DoesNotApply | None, picks: list[str]
    ) -> PatchOutcome:
        job, before = self._job, self._current
        if reason := job.series.why_not(patch, job.gpu, before.tree.version):
            return PatchOutcome(patch, "not-applicable", reason)
        proof = job.prover.proof_of(patch, before.tree.upstream.name) if job.prover else None
        found = self._prove(proof, before)
        # A proof that passes everywhere shows nothing, so it must have failed where the patch was made.
        if found and found.verdict == "pass" and (then := self._prove(proof, old)) and then.verdict == "fail":
            return PatchOutcome(
                patch,
                "upstream",
                f"its proof fails on {job.old.label} and passes here without it: {found.evidence}",
                before=found,
                after=found,
            )

        head = str(self._repo.git.rev_parse("HEAD"))
        outcome = (
            self._merge(patch, applied, picks, old)
            if isinstance(applied, AppliedPatch)
            else self._apply_as_text(patch, applied)
        )
        outcome = replace(outcome, before=found)
        if outcome.state in ("applies", "rebased", "upstream") and (after := self._prove(proof, self._current)):
            outcome = replace(outcome, after=after)
            if after.verdict == "fail":
                outcome = replace(
                    outcome, state="conflict", evidence=f"it merges, but its proof fails: {after.evidence}"
                )
                if self._stops and self._stop:
                    self._repo.git.reset("--soft", self._stop.parent)
            elif found and found.verdict == "pass" and outcome.state != "upstream":
                outcome = replace(
                    outcome, review=(*outcome.review, "its proof passes without it, but was never seen to fail")
                )
        if outcome.state != "conflict":
            self._stop = None
            return outcome
        self._current = before
        if not self._stops:
            self._repo.check_out(head)
        blockers = [
            self._stuck[path]
            for path in (applied.paths if isinstance(applied, AppliedPatch) else ())
            if path in self._stuck
        ]
        return (
            replace(outcome, state="blocked", evidence=f"it builds on {blockers[0]}, which is not carried")
            if blockers
            else outcome
        )

    def _prove(self, proof: Proof | None, source: PatchedTree) -> Result | None:
        if proof is None or self._job.prover is None:
            return None
        with self._context.progress.task(f"running {proof.path.name} on {source.tree.label}"):
            return self._job.prover.run(proof, source)

    def _commit(self, applied: AppliedCommit, changes: Changes) -> None:
        self._repo.check_out(
            self._repo.add_commits(
                str(self._repo.git.rev_parse("HEAD")), [_for_git(replace(applied, changes=changes))]
            )[0]
        )

    def _apply_as_text(self, patch: Patch, failure: DoesNotApply | None) -> PatchOutcome:
        """A patch that does not fit the old source has no merge base: it applies as it is, or not at all."""
        try:
            result = self._current.with_patch(patch)
        except DoesNotApply as error:
            if _is_contained(patch, self._current):
                return PatchOutcome(patch, "upstream", "upstream has every line of its result")
            advice = f"it does not apply to {self._job.old.label} either; say with --from what it was made for"
            return PatchOutcome(
                patch,
                "conflict",
                advice if failure else error.details[0],
                conflicts=(error.details[0].partition(": ")[0],),
            )
        for commit in result.applied[-1].commits:
            self._commit(commit, commit.changes)
        self._current = result
        return PatchOutcome(patch, "applies", absent=tuple(result.applied[-1].absent))

    def _merge(self, patch: Patch, applied: AppliedPatch, picks: list[str], old: PatchedTree) -> PatchOutcome:
        repo, before = self._repo, self._current
        start = parent = str(repo.git.rev_parse("HEAD"))
        steps, review = [], []
        absent, by_hand = tuple(applied.absent), False
        for index, (commit, commit_id) in enumerate(zip(applied.commits, picks, strict=True)):
            step = content_key(sha256(patch.text), index, repo.git.rev_parse("HEAD^{tree}"))
            self._stop = Stop(patch.name, step, parent, ())
            changes = self._job.resolutions.get(step)
            if changes is not None:
                self._commit(commit, changes)
                by_hand = True
            else:
                picked = pick(repo, commit_id, old)
                if picked.conflicts:
                    self._stop = replace(self._stop, conflicts=tuple(picked.conflicts))
                    if not _is_contained(patch, before):
                        return PatchOutcome(
                            patch,
                            "conflict",
                            f"upstream changed the same lines of {', '.join(picked.conflicts)}",
                            conflicts=tuple(picked.conflicts),
                        )
                    repo.check_out(start)
                    self._current = before
                    return PatchOutcome(patch, "upstream", "upstream has every line of its result")
                changes = picked.changes
                review += picked.review
            head = str(repo.git.rev_parse("HEAD"))
            if changes or commit.absent:
                steps.append((commit, parent, head))
            old, self._current, parent = old.changed(commit.changes), self._current.changed(changes), head

        has_effect = any(before.read(path) != state for path, state in self._current.changes.items())
        if not has_effect and any(commit.changes for commit in applied.commits):
            if absent and not by_hand:
                review.append(f"its hunks for {', '.join(absent)} could not be compared with upstream")
            evidence = (
                "it was dropped by hand" if by_hand else "merging it changes nothing: upstream has the same change"
            )
            return PatchOutcome(patch, "upstream", evidence, tuple(review), absent=absent)
        if gives(before, patch, self._current):
            return PatchOutcome(patch, "applies", review=tuple(review), absent=absent)
        evidence = "resolved by hand" if by_hand else "merged, and marked for review" if review else "merged cleanly"
        new_patch = refreshed(repo, patch, steps, before, self._current)
        return PatchOutcome(patch, "rebased", evidence, tuple(review), absent=absent, new_patch=new_patch)


def _for_git(applied: AppliedCommit) -> tuple[Changes, str, str | None, str | None]:
    return applied.changes, applied.commit.message, applied.commit.author, applied.commit.date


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


def carry(job: CarryJob, context: Context, work_tree: Path | None = None) -> Carried:
    """With a `work_tree`, stop at the first conflict and leave it there. Without, go on and report every patch."""
    if not job.series.patches:
        return Carried([], job.new)
    if work_tree:
        return _Carrier(job, work_tree, context, stop_at_conflict=True).run()
    with context.cache.scratch() as folder:
        return _Carrier(job, folder, context, stop_at_conflict=False).run()


def series_on(job: CarryJob, context: Context, *, always_prove: bool = False) -> Carried:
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
    return Carried(proven, result)
