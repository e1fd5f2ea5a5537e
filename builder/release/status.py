"""The one rule for releases: an image's reports, held against what the image says that it needs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from builder.image.requirements.requirements import Need, quick_checks
from builder.image.requirements.servers import own_depth, server_id
from builder.image.requirements.settings import ALLOW_UNTUNED, Strength
from builder.recipe.manifest import GATED_DEPTH
from builder.release.accuracy import accuracy_standing
from builder.release.runs import Run, passes_the_gate, run_of

# What the gate's first edition asked by default. It had no [accept], so it could not do without the flag.
_FIRST_LIMITS = {"long_context_words": 8000, "max_step_seconds": 0.25}


@dataclass(frozen=True)
class Standing:
    missing: Mapping[str, str]  # for each needed check that no run has passed: why not
    failures: Mapping[str, str]  # for each failure that stands: what it was, and what would end it
    note: str = ""

    @property
    def is_met(self) -> bool:
        return not (self.missing or self.failures)

    def lines(self) -> list[str]:
        grouped: dict[tuple[str, str], list[str]] = {}
        for check, why in self.missing.items():
            server, _, kind = check.rpartition("/")
            grouped.setdefault((server, why), []).append(kind)
        missing = [
            f"missing: {server + '/' if server else ''}{', '.join(kinds)}: {why}"
            for (server, why), kinds in grouped.items()
        ]
        return [*(f"failed: {check}: {why}" for check, why in self.failures.items()), *missing]

    def to_json(self) -> dict[str, Any]:
        return {"ready": self.is_met, "missing": list(self.missing), "failures": list(self.failures)}


def _among(reports: Iterable[Mapping[str, Any]], kind: str, digest: str) -> list[Mapping[str, Any]]:
    return [each for each in reports if each.get("kind") == kind and each.get("image_digest") == digest]


def standing_of(
    need: Need,
    digest: str,
    reports: Iterable[Mapping[str, Any]],
    untrusted: Iterable[Mapping[str, Any]] = (),
    *,
    is_released: bool = False,
) -> Standing:
    """The order of the reports changes nothing. Of the `untrusted` ones, only the failures count.

    The first dayzero released an image on any full pass, so such a release stays good; a new one takes the defaults.
    """
    reports = list(reports)
    untrusted = list(untrusted)
    smoke = _among(reports, "smoke", digest)
    runs = _runs_in_order(need, smoke, _among(untrusted, "smoke", digest))
    failures = _unresolved_failures(need, runs)
    passed = {check for run in runs if not _shortfalls(run, need) for check in run.passed}
    missing = {
        check: _why_missing(check, need, runs) for check in need.checks if check not in failures and check not in passed
    }
    accuracy = accuracy_standing(
        need.accuracy, need.model, _among(reports, "eval", digest), _among(untrusted, "eval", digest)
    )
    missing |= accuracy.missing
    failures |= accuracy.failures
    if not need.gated_profiles:
        missing["a server"] = "the image has no profile for a GPU; add one to its recipe"
    elif missing and need.is_derived and (note := _why_met_by_an_old_pass(need, digest, smoke, is_released)):
        return Standing({}, failures, note)
    return Standing(missing, failures)


def _runs_in_order(
    need: Need, trusted: Iterable[Mapping[str, Any]], untrusted: Iterable[Mapping[str, Any]]
) -> list[Run]:
    runs = [run_of(report, need) for report in trusted]
    runs += [replace(run_of(report, need), passed=frozenset()) for report in untrusted]
    return sorted(runs, key=lambda run: (run.times or (0, 0), run.id))


def _why_met_by_an_old_pass(
    need: Need, digest: str, smoke: Sequence[Mapping[str, Any]], is_released: bool
) -> str | None:
    if any(_met_the_first_edition(report, need, digest) for report in smoke):
        return "it was built and gated by an earlier dayzero, which served one profile and ran no soak"
    if is_released and any(_is_first_edition_pass(report, digest) for report in smoke):
        return "it was built and released by an earlier dayzero, on one full pass with other than the default settings"
    return None


def _shortfalls(run: Run, need: Need) -> list[str]:
    if run.strength is None:
        return ["its report does not say what was run"]
    if run.strength.limits.get("edition", 0) < need.edition:
        return ["an earlier dayzero made it"]
    return need.shortfalls_of(run.strength)


def _why_missing(check: str, need: Need, runs: Sequence[Run]) -> str:
    if weaker := [run for run in runs if check in run.passed]:
        return f"the run that passed does not count: {'; '.join(_shortfalls(weaker[-1], need))}"
    return "not run"


def _applies_to_image(check: str, need: Need) -> bool:
    """A run with another manifest may have tried a profile that the image lacks, or code that its model never uses."""
    if check.count("/") == 2:
        return any(check.startswith(f"{profile.name}/") for profile in need.gated_profiles)
    return need.is_derived or check not in need.smoke_skip


def _checks_that_resolve(check: str, failed: Run, need: Need) -> Sequence[str]:
    """The checks whose passes end this failure."""
    is_by_file = failed.strength is not None and f"check {check}" in failed.strength.setup
    if check.count("/") == 2 or is_by_file or check in quick_checks((), has_keys=True):
        return [check]
    if check == "quick":  # the process that runs them died
        return [each for each in need.checks if "/" not in each]
    return need.checks


def _resolves(later: Run, failed: Run, check: str, need: Need) -> bool:
    if not (check in later.passed and later.strength and later.is_later_than(failed)):
        return False
    qualifies = not _shortfalls(later, need)
    if failed.strength is None:
        return qualifies
    if qualifies:
        return later.strength.covers_check(check.rpartition("/")[2], failed.strength)
    return not later.strength.shortfalls(failed.strength)


def _is_resolved(check: str, failed: Run, need: Need, runs: Sequence[Run]) -> bool:
    return all(
        any(_resolves(later, failed, each, need) for later in runs)
        for each in _checks_that_resolve(check, failed, need)
    )


def _unresolved_failures(need: Need, runs: Sequence[Run]) -> dict[str, str]:
    failures = {}
    for run in runs:
        for check, detail in run.failed.items():
            if _applies_to_image(check, need) and not _is_resolved(check, run, need, runs):
                failures[check] = f"{detail[:300]} (report {run.id}; {_how_to_resolve(check, run, need)})"
    return failures


def _how_to_resolve(check: str, failed: Run, need: Need) -> str:
    if failed.times is None:
        return "it has no date, so it stands until this check passes in a run that can see the report"
    if failed.strength and not need.strength.covers_check(check.rpartition("/")[2], failed.strength):
        return "that run was stricter than the image asks, so it stands until this check passes as strictly"
    return "it stands until this check passes in a later run"


def _is_first_edition_pass(report: Mapping[str, Any], digest: str) -> bool:
    return "strength" not in report and passes_the_gate(dict(report), digest)


def _met_the_first_edition(report: Mapping[str, Any], need: Need, digest: str) -> bool:
    """Whether it is a pass of the run that `smoke` made by default, in the dayzero that built such images.

    Of local weights that one recorded only the path, which is taken for the model.
    """
    run = run_of(report, need)
    profile = need.gated_profiles[0]
    served = run.strength.setup.get("model", "") if run.strength else ""
    wanted = Strength(
        {"gpu": need.gpu, "manifest": need.name, "model": served if served.startswith(("/", ".", "~")) else need.model},
        _FIRST_LIMITS,
        excuses=frozenset([ALLOW_UNTUNED]),
    )
    depths = {GATED_DEPTH, max(own_depth(profile), GATED_DEPTH)} if own_depth(profile) else {0}
    return (
        _is_first_edition_pass(report, digest)
        and run.strength is not None
        and not run.strength.shortfalls(wanted)
        and all(f"{server_id(profile.name, depth)}/responds" in run.passed for depth in depths)
    )


def failures_after_a_pass(need: Need, strength: Strength, digest: str, reports: list[dict[str, Any]]) -> list[str]:
    """The failures of the gate that would be left if a run with these settings passed every required check now."""
    runs = _runs_in_order(need, _among(reports, "smoke", digest), [])
    passing = Run("", frozenset(need.checks), {}, strength, None, frozenset(run.id for run in runs))
    failures = _unresolved_failures(need, [*runs, passing])
    return [f"{check}: {why}" for check, why in failures.items()]
