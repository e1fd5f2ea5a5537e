"""What a search found."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from builder.runners.server.profile import GPUS_IN_A_NODE, Profile
from builder.search.candidates import Aim
from builder.search.plan import PlannedCandidate
from builder.search.rounds import TUNE, Conclusion, TrialResult
from builder.search.state import SEARCH_FORMAT, Figures
from builder.support.json_records import JsonRecord
from builder.support.statistics import Interval
from builder.support.verdicts import Verdict


@dataclass(frozen=True)
class CandidateResult(JsonRecord):
    name: str
    profile: Profile
    left_out: str | None  # by the dry run
    untuned: tuple[str, ...]
    failure: str | None  # on the node
    measurements: int
    tokens_per_second: float | None
    figures: Figures | None
    gpu_hours_a_million_tokens: float | None
    dollars_a_million_tokens: float | None

    @property
    def status(self) -> str:
        if self.left_out:
            return f"left out: {self.left_out}"
        if self.failure:
            return f"failed: {self.failure}"
        return f"untuned: {'; '.join(self.untuned)}" if self.untuned else ""


def candidate_result(
    planned: PlannedCandidate, results: Sequence[TrialResult], figures: Figures | None, price: float | None
) -> CandidateResult:
    own = [result for result in results if result.trial.candidate == planned.name]
    tunings = [place for place, result in enumerate(own) if result.trial.stage == TUNE]
    since_tuning = own[tunings[-1] :] if tunings else own
    scores = [score for result in since_tuning for score in result.scores] or [
        s for result in own for s in result.scores
    ]
    speed = statistics.geometric_mean(scores) if scores else None
    gpu_hours = planned.profile.gpus * 1e6 / speed / 3600 if speed and not planned.profile.on_cpu else None
    return CandidateResult(
        planned.name,
        planned.profile,
        planned.left_out,
        () if tunings else planned.untuned,
        next((result.failure for result in own if result.failure), None),
        len(scores),
        speed,
        figures,
        gpu_hours,
        gpu_hours * price / GPUS_IN_A_NODE if gpu_hours and price else None,
    )


@dataclass
class SearchResult(JsonRecord):
    manifest: str
    profile: str
    aim: Aim
    candidates: list[CandidateResult]  # the present profile is the first
    not_checked: list[str]
    verdict: Verdict = "pass"
    summary: str = ""
    leader: str | None = None
    winner: Profile | None = None  # under the present profile's name
    gain: Interval | None = None  # as a share, with its interval of 95% or more
    node_seconds: float = 0
    server_starts: int = 0
    image_digest: str | None = None
    notes: list[str] = field(default_factory=list)
    is_written: bool = False
    page: Path | None = None

    @property
    def unit(self) -> str:
        return "tok/s/node" if self.aim == "throughput" else "tok/s"

    def conclude(self, conclusion: Conclusion) -> None:
        present = self.candidates[0]
        self.leader = conclusion.leader
        if ratio := conclusion.gain:
            self.gain = Interval(ratio.value - 1, ratio.low - 1, ratio.high - 1)
        by = f"{self.gain.value:+.1%} ({self.gain.low:+.1%} to {self.gain.high:+.1%})" if self.gain else ""
        if conclusion.ran_out:
            self.verdict = "not-run"
            self.summary = "the budget ran out before a winner could be confirmed; a larger one goes on from here"
        elif conclusion.leader is None:
            self.verdict = "fail"
            self.summary = "no candidate starts and answers rightly"
        elif conclusion.is_winner and by:
            self.summary = f"{conclusion.leader} wins: {by} over the present {present.name}"
        elif conclusion.is_winner:
            self.summary = f"{conclusion.leader} wins, with no gain to measure: the present profile {present.status}"
        elif by:
            self.summary = (
                f"no clear gain: the leader, {conclusion.leader}, measures {by} against the present {present.name}"
            )
        else:
            self.summary = f"no gain: the present {present.name} leads"

    def to_json(self) -> dict[str, Any]:
        return {"format": SEARCH_FORMAT, "kind": "search", **super().to_json()}
