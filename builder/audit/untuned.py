"""`moe-untuned` and `gemm-untuned`: the lookups of a dry run that find no tuned row."""

from collections.abc import Iterator

from builder.audit import shapes
from builder.audit.model import DRAFT_LAYER, MAIN_LAYERS, Audit
from builder.dryrun.findings import Finding
from builder.dryrun.lookups import GemmLookup, Lookups, disagreements, lookups_of
from builder.dryrun.runner import DryRunner
from builder.dryrun.simulator.events import AiterCalled, Error
from builder.recipe.sources.inputs import Inputs
from builder.support.shorten import first_names
from builder.tables.kinds import MOE, TRITON
from builder.tables.lookup import Bucket, Coverage, untuned_keys
from builder.tables.tuned_set import TunedSet, gemm_key

_SHOWN = 3


def _note_unseen_experts(audit: Audit) -> None:
    if (audit.checkpoint.number(*shapes.EXPERT_COUNT_KEYS) or 0) < 2:
        return
    for run in audit.runs:
        if run.largest_batch and not run.triton_configs and not any(call.is_moe for call in run.all(AiterCalled)):
            audit.server_of(run).is_whole = False
            audit.unchecked.append(
                f"{run.profile.name}: the MoE keys: the model has experts, and neither aiter's fused_moe "
                "nor sglang's Triton kernel was seen to be called"
            )


def audit_tables(audit: Audit, inputs: Inputs, runner: DryRunner, tuned: TunedSet, stock: bool) -> None:
    _note_unseen_experts(audit)
    if not tuned.ours.out_of_reach:
        audit.findings += _triton_findings(audit, tuned)
    audit.unchecked += tuned.ours.out_of_reach
    if not any(run.all(AiterCalled) for run in audit.runs):
        return
    lookups = lookups_of(audit.runs, tuned.moe.rules, runner)
    audit.unchecked += lookups.unchecked
    audit.keys_are_assumed = any(keys.is_assumed for keys in lookups.moe)
    audit.gemm_lookups = [lookup._replace(is_tuned=_has_a_row(lookup, tuned)) for lookup in lookups.gemms]
    if lookups.moe:
        _audit_moe(audit, lookups, tuned)
        if not stock:
            audit.notes += disagreements(inputs.manifest, lookups.moe, tuned.moe.rules)
    if not tuned.ours.out_of_reach:
        audit.findings += _gemm_findings(audit)


def _has_a_row(lookup: GemmLookup, tuned: TunedSet) -> bool:
    """aiter's own code saw only its own tables."""
    if (kind := tuned.gemm_kind(lookup.table)) is None:
        return lookup.is_tuned
    found = tuned.find(kind, gemm_key(kind, lookup.key))
    return found is not None and found.problem is None


def _refused_experts(audit: Audit) -> set[tuple[str, str]]:
    """The profiles and roles whose experts are of a type that the GPU lacks, so that no tuning would help."""
    return {
        (run.profile.name, error.role)
        for run in audit.runs
        for error in run.all(Error)
        if error.lacking_type and error.layer in (call.layer for call in run.all(AiterCalled) if call.is_moe)
    }


def _audit_moe(audit: Audit, lookups: Lookups, tuned: TunedSet) -> None:
    profiles = {run.profile.name: run.profile for run in audit.runs}
    audit.unchecked += tuned.ours.not_checked([MOE])
    seen = set()
    refused = _refused_experts(audit)
    for found in sorted(lookups.moe, key=lambda found: found.role == "draft"):
        buckets = tuple(Bucket(tokens, key, tuned.moe.table_of(key)) for tokens, key in found.keys.items())
        if (found.profile, buckets) in seen:
            continue
        seen.add((found.profile, buckets))
        part = DRAFT_LAYER if found.role == "draft" else MAIN_LAYERS
        layout = Coverage(profiles[found.profile], buckets)
        audit.coverage.append((part, layout))
        if (found.profile, found.role) in refused:
            continue
        audit.findings += shapes.untuned_findings(
            audit.checkpoint, [layout], part, tuned.ours.has_every_moe_row, audit.unchecked
        )
    audit.keys_to_tune = untuned_keys([layout for _, layout in audit.coverage], tuned.moe.rules)


def _triton_findings(audit: Audit, tuned: TunedSet) -> Iterator[Finding]:
    for run in audit.runs:
        missed = (event.file for event in run.triton_configs if not event.found)
        for file in dict.fromkeys(file for file in missed if not tuned.find(TRITON, (file, ""))):
            yield Finding(
                "moe-untuned",
                audit.checkpoint.file,
                max(map(audit.checkpoint.line_of, shapes.EXPERT_COUNT_KEYS)),
                f"{run.profile.name} ({run.profile.layout}): the experts run in Triton, and sglang has no {file}",
                "Triton takes its default tiles: slower, with no error",
                "run `dayzero tables tune` on the GPU",
                {"profile": run.profile.name, "part": MAIN_LAYERS, "tokens": [], "keys": [{"config": file}]},
                severity="slow",
            )


def _gemm_findings(audit: Audit) -> Iterator[Finding]:
    missed: dict[tuple[str, str], list[GemmLookup]] = {}
    for lookup in audit.gemm_lookups:
        if not lookup.is_tuned:
            missed.setdefault((lookup.profile, lookup.table), []).append(lookup)
    layouts = {run.profile.name: run.profile.layout for run in audit.runs}
    for (profile, table), lookups in missed.items():
        sizes = list(dict.fromkeys(f"{lookup.key.get('N')} x {lookup.key.get('K')}" for lookup in lookups))
        keys = {str(lookup.key): {"table": table, **lookup.key} for lookup in lookups}
        yield Finding(
            "gemm-untuned",
            audit.checkpoint.file,
            audit.checkpoint.line_of("hidden_size"),
            f"{profile} ({layouts[profile]}): {table} lacks rows for N x K = {first_names(sizes, _SHOWN)}",
            "aiter takes a default kernel for these batch sizes: slower, with no error",
            "try `dayzero tables find`, run `dayzero tables tune` on the GPU, or list the table under [[accept.untuned]]",
            {"profile": profile, "table": table, "keys": list(keys.values())},
            severity="slow",
        )
