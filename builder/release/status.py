"""The one rule for releases: an image's reports, held against what the image says that it needs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from builder.image.requirements.record import ReleaseRequirements, quick_checks
from builder.image.requirements.servers import own_depth, server_id
from builder.image.requirements.settings import ALLOW_UNTUNED, GateSettings
from builder.recipe.manifest import GATED_DEPTH
from builder.release.accuracy import accuracy_status
from builder.release.runs import GateRun, passes_the_gate, run_of

# What the gate's first edition asked by default. It had no [accept], so it could not do without the flag.
_FIRST_LIMITS = {"long_context_words": 8000, "max_step_seconds": 0.25}


@dataclass(frozen=True)
class ReleaseStatus:
    missing: Mapping[str, str]  # for each needed check that no run has passed: why not
    failures: Mapping[str, str]  # for each unresolved one: what it was, and what would resolve it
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


def release_status(
    requirements: ReleaseRequirements,
    digest: str,
    reports: Iterable[Mapping[str, Any]],
    untrusted: Iterable[Mapping[str, Any]] = (),
    *,
    is_released: bool = False,
) -> ReleaseStatus:
    """The order of the reports changes nothing. Of the `untrusted` ones, only the failures count.

    The first dayzero released an image on any full pass, so such a release stays good; a new one takes the defaults.
    """
    reports = list(reports)
    untrusted = list(untrusted)
    smoke = _among(reports, "smoke", digest)
    runs = _runs_in_order(requirements, smoke, _among(untrusted, "smoke", digest))
    failures = _unresolved_failures(requirements, runs)
    passed = {check for run in runs if not _shortfalls(run, requirements) for check in run.passed}
    missing = {
        check: _why_missing(check, requirements, runs)
        for check in requirements.checks
        if check not in failures and check not in passed
    }
    accuracy = accuracy_status(
        requirements.accuracy, requirements.model, _among(reports, "eval", digest), _among(untrusted, "eval", digest)
    )
    missing |= accuracy.missing
    failures |= accuracy.failures
    if not requirements.gated_profiles:
        missing["a server"] = "the image has no profile for a GPU; add one to its recipe"
    elif (
        missing
        and requirements.is_derived
        and (note := _why_met_by_an_old_pass(requirements, digest, smoke, is_released))
    ):
        return ReleaseStatus({}, failures, note)
    return ReleaseStatus(missing, failures)


def _runs_in_order(
    requirements: ReleaseRequirements, trusted: Iterable[Mapping[str, Any]], untrusted: Iterable[Mapping[str, Any]]
) -> list[GateRun]:
    runs = [run_of(report, requirements) for report in trusted]
    runs += [replace(run_of(report, requirements), passed=frozenset()) for report in untrusted]
    return sorted(runs, key=lambda run: (run.times or (0, 0), run.id))


def _why_met_by_an_old_pass(
    requirements: ReleaseRequirements, digest: str, smoke: Sequence[Mapping[str, Any]], is_released: bool
) -> str | None:
    if any(_met_the_first_edition(report, requirements, digest) for report in smoke):
        return "it was built and gated by an earlier dayzero, which served one profile and ran no soak"
    if is_released and any(_is_first_edition_pass(report, digest) for report in smoke):
        return "it was built and released by an earlier dayzero, on one full pass with other than the default settings"
    return None


def _shortfalls(run: GateRun, requirements: ReleaseRequirements) -> list[str]:
    if run.gate_settings is None:
        return ["its report does not say what was run"]
    if run.gate_settings.limits.get("edition", 0) < requirements.edition:
        return ["an earlier dayzero made it"]
    return requirements.shortfalls_of(run.gate_settings)


def _why_missing(check: str, requirements: ReleaseRequirements, runs: Sequence[GateRun]) -> str:
    if weaker := [run for run in runs if check in run.passed]:
        return f"the run that passed does not qualify: {'; '.join(_shortfalls(weaker[-1], requirements))}"
    return "not run"


def _applies_to_image(check: str, requirements: ReleaseRequirements) -> bool:
    """A run with another manifest may have tried a profile that the image lacks, or code that its model never uses."""
    if check.count("/") == 2:
        return any(check.startswith(f"{profile.name}/") for profile in requirements.gated_profiles)
    return requirements.is_derived or check not in requirements.smoke_skip


def _checks_that_resolve(check: str, failed: GateRun, requirements: ReleaseRequirements) -> Sequence[str]:
    """The checks whose passes end this failure."""
    is_by_file = failed.gate_settings is not None and f"check {check}" in failed.gate_settings.setup
    if check.count("/") == 2 or is_by_file or check in quick_checks((), has_keys=True):
        return [check]
    if check == "quick":  # the process that runs them died
        return [each for each in requirements.checks if "/" not in each]
    return requirements.checks


def _resolves(later: GateRun, failed: GateRun, check: str, requirements: ReleaseRequirements) -> bool:
    if not (check in later.passed and later.gate_settings and later.is_later_than(failed)):
        return False
    qualifies = not _shortfalls(later, requirements)
    if failed.gate_settings is None:
        return qualifies
    if qualifies:
        return later.gate_settings.covers_check(check.rpartition("/")[2], failed.gate_settings)
    return not later.gate_settings.shortfalls(failed.gate_settings)


def _is_resolved(check: str, failed: GateRun, requirements: ReleaseRequirements, runs: Sequence[GateRun]) -> bool:
    return all(
        any(_resolves(later, failed, each, requirements) for later in runs)
        for each in _checks_that_resolve(check, failed, requirements)
    )


def _unresolved_failures(requirements: ReleaseRequirements, runs: Sequence[GateRun]) -> dict[str, str]:
    failures = {}
    for run in runs:
        for check, detail in run.failed.items():
            if _applies_to_image(check, requirements) and not _is_resolved(check, run, requirements, runs):
                failures[check] = f"{detail[:300]} (report {run.id}; {_how_to_resolve(check, run, requirements)})"
    return failures


def _how_to_resolve(check: str, failed: GateRun, requirements: ReleaseRequirements) -> str:
    if failed.times is None:
        return "it has no date; to resolve it, pass this check on a machine that can see the report"
    if failed.gate_settings and not requirements.gate_settings.covers_check(
        check.rpartition("/")[2], failed.gate_settings
    ):
        return "that run was stricter than the image asks, so only a pass at those limits resolves it"
    return "to resolve it, pass this check in a later run"


def _is_first_edition_pass(report: Mapping[str, Any], digest: str) -> bool:
    return "strength" not in report and passes_the_gate(dict(report), digest)


def _met_the_first_edition(report: Mapping[str, Any], requirements: ReleaseRequirements, digest: str) -> bool:
    """Whether it is a pass of the run that `smoke` made by default, in the dayzero that built such images.

    Of local weights that one recorded only the path, which is taken for the model.
    """
    run = run_of(report, requirements)
    profile = requirements.gated_profiles[0]
    served = run.gate_settings.setup.get("model", "") if run.gate_settings else ""
    wanted = GateSettings(
        {
            "gpu": requirements.gpu,
            "manifest": requirements.name,
            "model": served if served.startswith(("/", ".", "~")) else requirements.model,
        },
        _FIRST_LIMITS,
        excuses=frozenset([ALLOW_UNTUNED]),
    )
    depths = {GATED_DEPTH, max(own_depth(profile), GATED_DEPTH)} if own_depth(profile) else {0}
    return (
        _is_first_edition_pass(report, digest)
        and run.gate_settings is not None
        and not run.gate_settings.shortfalls(wanted)
        and all(f"{server_id(profile.name, depth)}/responds" in run.passed for depth in depths)
    )


def failures_after_a_pass(
    requirements: ReleaseRequirements, gate_settings: GateSettings, digest: str, reports: list[dict[str, Any]]
) -> list[str]:
    """The failures of the gate that would be left if a run with these settings passed every required check now."""
    runs = _runs_in_order(requirements, _among(reports, "smoke", digest), [])
    passing = GateRun("", frozenset(requirements.checks), {}, gate_settings, None, frozenset(run.id for run in runs))
    failures = _unresolved_failures(requirements, [*runs, passing])
    return [f"{check}: {why}" for check, why in failures.items()]
