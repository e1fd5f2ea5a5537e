"""What became of a patch on another source."""

from dataclasses import dataclass
from typing import Literal, TypedDict

from builder.patches.model import Patch
from builder.patches.proof_files import ProofResult
from builder.recipe.sources.tree import SourceTree
from builder.support.verdicts import Verdict

State = Literal["applies", "rebased", "upstream", "conflict", "blocked", "not-applicable", "unknown"]


class _FileAndState(TypedDict):
    path: str
    state: str


class FileReport(_FileAndState, total=False):
    why: str  # for a conflict


class ProofReport(TypedDict):
    before: Verdict
    after: Verdict


class _PatchReport(TypedDict):
    name: str
    upstream: str
    ref: str
    state: State
    evidence: str
    review: list[str]
    conflicts: list[str]
    absent: list[str]
    files: list[FileReport]
    proof: ProofReport | None


class PatchReport(_PatchReport, total=False):
    """An entry of `patches` in the JSON of `patch status` and `rebase`."""

    manifest: str  # in a rebase


@dataclass(frozen=True)
class PatchOutcome:
    patch: Patch
    state: State
    evidence: str = ""
    review: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    before: ProofResult | None = None
    after: ProofResult | None = None
    new_patch: Patch | None = None  # for `rebased`
    files: tuple[FileReport, ...] = ()

    @property
    def is_kept(self) -> bool:
        """Whether the series on the new source has it."""
        return self.state in ("applies", "rebased", "unknown")

    def report(self, source: SourceTree) -> PatchReport:
        proof = None
        if self.before:
            proof = ProofReport(before=self.before.verdict, after=self.after.verdict if self.after else "not-run")
        return PatchReport(
            name=self.patch.name,
            upstream=source.upstream.name,
            ref=source.label,
            state=self.state,
            evidence=self.evidence,
            review=list(self.review),
            conflicts=list(self.conflicts),
            absent=list(self.absent),
            files=list(self.files),
            proof=proof,
        )
