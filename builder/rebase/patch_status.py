"""`dayzero patch status` and `dayzero prove`. Neither changes anything."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from builder.patches.proof_files import Proven
from builder.patches.series_inputs import at_packages, at_ref, packages_with_patches, series_inputs
from builder.proofs.runner import prover_for
from builder.rebase.status import job_for, prove_on, status_of
from builder.recipe.sources.index import list_releases
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.opened_recipe import Recipe
from builder.recipe.upstreams import UPSTREAMS
from builder.support.errors import BadInput
from builder.support.verdicts import Verdict


@dataclass(frozen=True)
class PatchStatus:
    reports: dict[str, list[dict[str, Any]]]  # for each source that was tried, how each patch stands
    notes: list[str]
    verdict: Verdict

    @property
    def patches(self) -> list[dict[str, Any]]:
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
    refs = {
        name: [words] if isinstance(words, str) else words for name, words in (("sglang", sglang), ("aiter", aiter))
    }
    names = [name for name in refs if refs[name]] or (["sglang"] if patches or made_for else list(refs))
    old = series_inputs(recipe, names[0], patches, made_for)
    prover = prover_for(old) if proofs else None
    is_plain = not (sglang or aiter or patches or made_for)
    others = packages_with_patches(old) if packages or is_plain else []
    names = [] if packages and is_plain else names
    reports: dict[str, list[dict[str, Any]]] = {}
    notes = []
    for name in names:
        for ref in _expand(refs[name], name, old) or [""]:
            new = at_ref(old, name, ref) if ref else recipe.inputs
            if job := job_for(old, new, name, prover):
                label = ref or new.manifest.pins[name].label
                reports[f"{name} {label}"] = [{**entry, "ref": label} for entry in status_of(job, recipe.context)]
                notes += [f"{file} is left out: the series file does not list it" for file in job.series.unlisted]
    moved = at_packages(old, packages)
    for name in others:
        if job := job_for(old, moved, name, prover):
            label = job.new.tree.label
            reports[f"{name} {label}"] = [{**entry, "ref": label} for entry in status_of(job, recipe.context)]
    entries = [entry for report in reports.values() for entry in report]
    # A matrix is a survey, and old or future releases are expected to conflict.
    is_matrix = len({entry["ref"] for entry in entries}) > len(names) + len(others)
    has_failed = not is_matrix and any(entry["state"] in ("conflict", "blocked") for entry in entries)
    is_unknown = not is_matrix and any(entry["state"] == "unknown" for entry in entries)
    return PatchStatus(
        reports, list(dict.fromkeys(notes)), "fail" if has_failed else "not-run" if is_unknown else "pass"
    )


@dataclass(frozen=True)
class ProofResults:
    proofs: list[Proven]
    without_proof: list[str]

    @property
    def verdict(self) -> Verdict:
        if any(proof.after.verdict == "fail" for proof in self.proofs):
            return "fail"
        verdicts = {result.verdict for proof in self.proofs for result in (proof.before, proof.after)}
        return "not-run" if "not-run" in verdicts else "pass"

    def to_json(self) -> dict[str, Any]:
        return {"proofs": [proof.to_json() for proof in self.proofs], "without_proof": self.without_proof}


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
