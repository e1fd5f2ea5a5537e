"""The dry runs of one recipe, before and after its move."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from builder.audit.dry import dry_audit
from builder.audit.model import Audit
from builder.dryrun.analysis import analyse_run
from builder.dryrun.model_files import model_files
from builder.dryrun.recipe_runner import runner_for
from builder.dryrun.runner import DryRunner, choose_interpreter
from builder.patches.merge.series_merge import CarriedSeries
from builder.patches.patched_tree import PatchedTree
from builder.patches.series_inputs import patched_source
from builder.rebase.behaviour import differences
from builder.rebase.flags import carry_flags, changed_defaults
from builder.rebase.imports import broken_imports
from builder.recipe.sources.checkpoint import load_checkpoint
from builder.recipe.sources.inputs import Inputs
from builder.runners.server.profile import Profile
from builder.support.errors import CheckFailed, Unavailable
from builder.tune.shapes import model_here

_PARSER = "srt/server_args.py"


@dataclass
class BehaviourChanges:
    profiles: dict[str, dict[str, Any]] = field(default_factory=dict)  # the keys to rewrite in each
    refused_flags: list[str] = field(default_factory=list)
    review: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)


class BeforeAndAfter:
    def __init__(self, old: Inputs, new: Inputs, model_path: str | None, not_checked: list[str]) -> None:
        self._old = old
        self._new = new
        self._model_path = model_path
        self._not_checked = not_checked

    def _runner(self, inputs: Inputs, source: PatchedTree) -> DryRunner:
        if not source.read(f"{source.tree.upstream.package}/{_PARSER}"):
            raise Unavailable(f"sglang {source.tree.label} has no {_PARSER}")
        place = choose_interpreter(source, inputs.context)
        return runner_for(inputs, source, place, self._not_checked)

    @cached_property
    def _before(self) -> DryRunner:
        try:
            return self._runner(self._old, patched_source(self._old, "sglang"))
        except CheckFailed as error:
            raise Unavailable(error.message) from error

    def refusals(self, carried: CarriedSeries) -> Mapping[str, str]:
        try:
            with self._new.context.progress.task("importing the patched files"):
                return broken_imports(carried, self._before, self._runner(self._new, carried.result))
        except Unavailable as error:
            self._not_checked.append(f"whether the patched files import: {error.message}")
            return {}

    def _flags(self, after: DryRunner, found: BehaviourChanges) -> dict[str, Profile]:
        profiles = {}
        for name, profile in self._new.manifest.profiles.items():
            with self._new.context.progress.task(f"trying the flags of {name}"):
                carried = carry_flags(profile, self._before, after)
            if carried is None:
                raise Unavailable("the dry run did not get as far as sglang's parser")
            profiles[name] = carried.profile
            found.review += [f"{name}: {line}" for line in carried.review]
            found.review += [
                f"{name}: not carried, so its server will not start: {line}" for line in carried.not_carried
            ]
            found.refused_flags += [f"{name}: {line}" for line in carried.not_carried]
            keys = {
                key: value
                for key in ("tp", "dp", "ep", "args")
                if (value := getattr(carried.profile, key)) != getattr(profile, key)
            }
            if keys:
                found.profiles[name] = keys
        return profiles

    def _with_the_model(self, source: PatchedTree, profiles: Mapping[str, Profile]) -> list[str]:
        context = self._new.context
        model = model_files(load_checkpoint(model_here(self._new, self._model_path), context), context)
        moved = self._new.with_manifest(replace(self._new.manifest, profiles=profiles))

        def audited(inputs: Inputs, sglang: PatchedTree) -> Audit:
            on_gpus = [each for each in inputs.manifest.profiles.values() if not each.on_cpu]
            return dry_audit(model, inputs, sglang, choose_interpreter(sglang, context), on_gpus)

        old = audited(self._old, self._before.source)
        new = audited(moved, source)
        self._not_checked += new.unchecked
        return list(differences(old, new))

    def _without_it(self, after: DryRunner, profiles: Mapping[str, Profile]) -> list[str]:
        lines = [line for profile in profiles.values() for line in changed_defaults(self._before, after, profile)]
        for profile in profiles.values():
            analysis = analyse_run(after.run(None, profile), None, after)
            lines += [finding.message for finding in analysis.findings if {"variable", "needs"} & finding.facts.keys()]
        if not after.runs_aiter:
            self._not_checked.append(f"whether this sglang and its aiter fit: {after.libraries.why_no_aiter}")
        return list(dict.fromkeys(lines))

    def changes(self, source: PatchedTree) -> BehaviourChanges:
        found = BehaviourChanges()
        try:
            profiles = self._flags(after := self._runner(self._new, source), found)
        except Unavailable as error:
            self._not_checked.append(f"the flags, and what will behave differently: {error.message}")
            return BehaviourChanges()
        try:
            found.lines = self._with_the_model(source, profiles)
        except Unavailable as error:
            self._not_checked.append(
                f"backends, keys and kernels, which need the model (see --model-path): {error.message}"
            )
            found.lines = self._without_it(after, profiles)
        return found
