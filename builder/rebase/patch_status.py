"""`dayzero patch status` and `dayzero prove`. Neither changes anything."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from builder.dryrun.proving import prover_for
from builder.patches.merge.outcome import PatchReport
from builder.patches.merge.series_merge import CarryJob
from builder.patches.proof_files import ProofOutcome
from builder.patches.series_inputs import at_packages, at_ref, packages_with_patches, series_inputs
from builder.proofs.runner import Prover
from builder.rebase.status import job_for, prove_on, status_of
from builder.recipe.sources.index import list_releases
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.opened_recipe import Recipe
from builder.recipe.upstreams import UPSTREAMS
from builder.support.context import Context
from builder.support.errors import BadInput
from builder.support.json_records import JsonRecord
from builder.support.verdicts import Verdict


@dataclass(frozen=True)
class PatchStatus:
    reports: dict[str, list[PatchReport]]  # for each source that was tried, how each patch stands
    notes: list[str]
    verdict: Verdict

    @property
    def patches(self) -> list[PatchReport]:
        return [entry for report in self.reports.values() for entry in report]

    def to_json(self) -> dict[str, Any]:
        matrix = {label: {entry["name"]: entry["state"] for entry in report} for label, report in self.reports.items()}
        return {"patches": self.patches, "matrix": matrix}


def _expand(words: Sequence[str], name: str, inputs: Inputs) -> list[str]:
    refs = []
    for word in words:
        if word[:1] not in ("<", ">", "=", "!", "~") or word.startswith("~/"):
            refs += [word] if os.path.exists(word) else word.split(",")
            continue
        try:
            releases = list(SpecifierSet(word).filter(list_releases(UPSTREAMS[name].distribution, inputs.context)))
        except InvalidSpecifier as error:
            raise BadInput(f"{word!r} is not a range of releases", hint="write it like '>=0.5.9,<0.6'") from error
        if not releases:
            raise BadInput(f"no release of {name} is in the range {word}", hint="widen it")
        refs += releases
    return refs


def _as_list(words: str | Sequence[str]) -> Sequence[str]:
    return [words] if isinstance(words, str) else words


def _jobs_at_refs(
    recipe: Recipe, old: Inputs, name: str, words: Sequence[str], prover: Prover | None
) -> Iterator[tuple[str, CarryJob]]:
    """Each with the label of its source. With no ref, that is the pin."""
    for ref in _expand(words, name, old) or [""]:
        new = at_ref(old, name, ref) if ref else recipe.inputs
        if job := job_for(old, new, name, prover):
            yield ref or new.manifest.pins[name].label, job


def _status_of_jobs(jobs: Sequence[tuple[str, CarryJob]], series_count: int, context: Context) -> PatchStatus:
    reports: dict[str, list[PatchReport]] = {}
    for label, job in jobs:
        name = job.new.tree.upstream.name
        reports[f"{name} {label}"] = [{**entry, "ref": label} for entry in status_of(job, context)]
    unlisted = dict.fromkeys(file for _, job in jobs for file in job.series.unlisted)
    notes = [f"{file} is left out: the series file does not list it" for file in unlisted]
    entries = [entry for report in reports.values() for entry in report]
    return PatchStatus(reports, notes, _verdict_of(entries, series_count))


def _verdict_of(entries: Sequence[PatchReport], series_count: int) -> Verdict:
    # In a matrix of several refs, old or future releases are expected to conflict.
    if len({entry["ref"] for entry in entries}) > series_count:
        return "pass"
    states = {entry["state"] for entry in entries}
    if states & {"conflict", "blocked"}:
        return "fail"
    return "not-run" if "unknown" in states else "pass"


def patch_status(
    recipe: Recipe,
    *,
    sglang: Sequence[str] = (),
    aiter: Sequence[str] = (),
    patches: str | Path | None = None,
    made_for: str | None = None,
    proofs: bool = True,
    packages: Sequence[str] = (),
) -> PatchStatus:
    """How each patch stands against the pins, or against these refs and ranges of releases."""
    refs = {"sglang": _as_list(sglang), "aiter": _as_list(aiter)}
    names = [name for name in refs if refs[name]]
    if not names and (patches or made_for):
        names = ["sglang"]
    old = series_inputs(recipe, names[0] if names else "sglang", patches, made_for)
    prover = prover_for(old) if proofs else None
    patched_packages = packages_with_patches(old) if packages or not names else []
    if not (names or packages):
        names = list(refs)

    jobs = [each for name in names for each in _jobs_at_refs(recipe, old, name, refs[name], prover)]
    moved = at_packages(old, packages)
    for name in patched_packages:
        if job := job_for(old, moved, name, prover):
            jobs.append((job.new.tree.label, job))
    return _status_of_jobs(jobs, len(names) + len(patched_packages), recipe.context)


@dataclass(frozen=True)
class ProofResults(JsonRecord):
    proofs: list[ProofOutcome]
    without_proof: list[str]

    @property
    def verdict(self) -> Verdict:
        if any(proof.after.verdict == "fail" for proof in self.proofs):
            return "fail"
        verdicts = {result.verdict for proof in self.proofs for result in (proof.before, proof.after)}
        return "not-run" if "not-run" in verdicts else "pass"


def prove(
    recipe: Recipe, *, sglang: str | None = None, aiter: str | None = None, patches: str | Path | None = None
) -> ProofResults:
    """Run each patch's proof without and with it."""
    old = series_inputs(recipe, "sglang", patches, None)
    prover = prover_for(old)
    result = ProofResults([], [])
    for name, ref in (("sglang", sglang), ("aiter", aiter), *((name, None) for name in packages_with_patches(old))):
        if job := job_for(old, at_ref(old, name, ref), name, prover):
            result.proofs.extend(prove_on(job, prover, recipe.context))
            result.without_proof.extend(patch.name for patch in job.series.patches if not prover.proof_of(patch, name))
    return result
