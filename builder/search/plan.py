"""The plan of a search: which candidates the dry run leaves, and which of those have untuned shapes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from builder.audit.entry import audit
from builder.audit.model import Audit
from builder.audit.shapes import EXPERT_COUNT_KEYS
from builder.dryrun.simulator.events import ServerStarted
from builder.measure.load import Workload
from builder.recipe.manifest import Manifest
from builder.recipe.sources.checkpoint import load_checkpoint
from builder.recipe.sources.opened_recipe import Recipe
from builder.runners.server.profile import Profile
from builder.search.candidates import CandidateProfile, ModelTraits
from builder.support.errors import Unavailable
from builder.tune.shapes import model_here

_SUBJECT = re.compile(r"^(candidate-\d+)(?: \([^)]*\))?")  # of a line of the audit's


@dataclass(frozen=True)
class PlannedCandidate:
    name: str
    profile: Profile
    left_out: str | None = None  # why it would not start, fit or answer rightly
    untuned: tuple[str, ...] = ()  # what the audit says of its shapes


@dataclass
class SearchPlan:
    candidates: list[PlannedCandidate]  # the present profile is the first
    not_checked: list[str] = field(default_factory=list)

    @property
    def to_try(self) -> list[PlannedCandidate]:
        return [each for each in self.candidates if not each.left_out]


def with_profiles(recipe: Recipe, profiles: Sequence[Profile]) -> Recipe:
    """What the manifest requires of its own profiles does not bind these."""
    named = {profile.name: profile for profile in profiles}
    manifest = replace(recipe.manifest, profiles=named, required_tokens={})
    return recipe._replace(inputs=recipe.inputs.with_manifest(manifest))


def traits_of(recipe: Recipe, present: Profile, model_path: str | None, not_checked: list[str]) -> ModelTraits:
    if present.on_cpu:
        return ModelTraits()
    version = recipe.inputs.tree("sglang").version
    has_size = version is not None and Version(version).major >= 1
    try:
        checkpoint = load_checkpoint(model_here(recipe.inputs, model_path), recipe.context)
    except Unavailable as error:
        not_checked.append(f"the model's experts and MTP layer are taken from the manifest: {error.message}")
        return ModelTraits(recipe.manifest.moe_shape is not None, False, has_size)
    return ModelTraits((checkpoint.number(*EXPERT_COUNT_KEYS) or 0) > 1, checkpoint.has_mtp, has_size)


def _why_uneven(profile: Profile, manifest: Manifest) -> str | None:
    shape = manifest.moe_shape
    if shape and (shape.inter_dim % (profile.tp // profile.ep) or shape.experts % profile.ep):
        return "it does not divide [moe.shape] evenly"
    return None


def _without_its_name(message: str, profile: Profile) -> str:
    return message.removeprefix(f"{profile.name} ({profile.layout})").lstrip(":, ")


def _why_not(profile: Profile, found: Audit, workload: Workload) -> str | None:
    for server in found.servers.get(profile.name, ()):
        for finding in sorted(server.findings, key=lambda finding: finding.kind != "memory"):
            if finding.severity == "error" and not found.accept.reason_for_finding(finding.kind, finding.text):
                return f"{finding.kind}: {_without_its_name(finding.message, profile)}"
    needed = workload.input_tokens + workload.output_tokens
    for run in found.runs:
        started = run.last(ServerStarted)
        if run.profile.name == profile.name and started and started.kv_tokens and started.kv_tokens < needed:
            return f"memory: its KV cache has room for {started.kv_tokens:,} tokens, and a request has {needed:,}"
    return None


def _untuned(profile: Profile, found: Audit) -> tuple[str, ...]:
    own = (
        each for each in found.findings if each.kind.endswith("-untuned") and each.facts.get("profile") == profile.name
    )
    return tuple(_without_its_name(finding.message, profile) for finding in own)


def plan_for(
    recipe: Recipe,
    candidates: Sequence[CandidateProfile],
    workload: Workload,
    model_path: str | None,
    python: str | Path | None,
) -> SearchPlan:
    """A dry run that cannot be had drops nothing: a candidate that does not start then shows that on the node."""
    planned = [PlannedCandidate(name, profile, _why_uneven(profile, recipe.manifest)) for name, profile in candidates]
    for_a_gpu = [each.profile for each in planned if not (each.left_out or each.profile.on_cpu)]
    if not for_a_gpu:
        return SearchPlan(planned)
    try:
        model = model_here(recipe.inputs, model_path)
        found = audit(with_profiles(recipe, for_a_gpu), model, python=python, own_depth=True)
    except Unavailable as error:
        return SearchPlan(planned, [f"the dry run: {error.message}"])
    names = {each.profile.name: each.name for each in planned}
    not_checked = [_SUBJECT.sub(lambda subject: names[subject[1]], line) for line in found.unchecked]
    planned = [
        replace(
            each,
            left_out=each.left_out or _why_not(each.profile, found, workload),
            untuned=_untuned(each.profile, found),
        )
        for each in planned
    ]
    return SearchPlan(planned, not_checked)
