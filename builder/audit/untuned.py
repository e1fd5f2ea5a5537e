"""`moe-untuned` and `gemm-untuned`: the lookups of a dry run that find no tuned row."""

from collections.abc import Iterator
from dataclasses import replace

from builder.audit import shapes
from builder.audit.model import DRAFT_LAYER, MAIN_LAYERS, Audit
from builder.dryrun.faults import refusals_of
from builder.dryrun.findings import Finding
from builder.dryrun.lookups import GemmLookup, Lookups, lookups_of
from builder.dryrun.runner import DryRunner
from builder.sources.inputs import Inputs
from builder.tables.lookup import Bucket, Coverage, untuned_keys
from builder.tables.plan import Planned, planned_tables, runnable_aiter

_SHOWN = 3


def audit_tables(audit: Audit, inputs: Inputs, runner: DryRunner, stock: bool) -> None:
    audit.findings += _triton_findings(audit)
    if not any(run.all("aiter") or run.all("aiter-plan") for run in audit.runs):
        return
    planned = planned_tables(inputs.with_manifest(replace(inputs.manifest, moe_shape=None)), stock=stock)
    lookups = lookups_of(audit.runs, runnable_aiter(inputs, stock=stock), planned.baked.tuned.rules, runner)
    audit.unchecked += lookups.unchecked
    audit.keys_are_assumed = any(keys.is_assumed for keys in lookups.moe)
    audit.gemm_lookups = lookups.gemms
    if lookups.moe:
        _audit_moe(audit, lookups, planned)
    audit.findings += [*_gemm_findings(audit), *refusals_of(audit.runs, lookups)]


def _audit_moe(audit: Audit, lookups: Lookups, planned: Planned) -> None:
    tuned, profiles = planned.baked.tuned, {run.profile.name: run.profile for run in audit.runs}
    audit.unchecked += planned.unchecked
    seen = set()
    for found in sorted(lookups.moe, key=lambda found: found.role == "draft"):
        buckets = tuple(Bucket(tokens, key, tuned.table_of(key)) for tokens, key in found.keys.items())
        if (found.profile, buckets) in seen:
            continue
        seen.add((found.profile, buckets))
        part, layout = DRAFT_LAYER if found.role == "draft" else MAIN_LAYERS, Coverage(profiles[found.profile], buckets)
        audit.coverage.append((part, layout))
        audit.findings += shapes.untuned_findings(audit.checkpoint, [layout], part, is_certain=not planned.unchecked)
    audit.keys_to_tune = untuned_keys([layout for _, layout in audit.coverage], tuned.rules)


def _triton_findings(audit: Audit) -> Iterator[Finding]:
    for run in audit.runs:
        # Without the file for the down projection, sglang takes the other's settings.
        asked = [event for event in run.all("triton-moe") if not event["file"].endswith("_down.json")]
        for file in dict.fromkeys(event["file"] for event in asked if not event["found"]):
            yield Finding(
                "moe-untuned",
                audit.checkpoint.file,
                max(map(audit.checkpoint.line_of, shapes.EXPERT_COUNT_KEYS)),
                f"{run.profile.name} ({run.profile.layout}): the experts run in Triton, and sglang has no {file}",
                "Triton takes its default tiles: slower, with no error",
                "make the file with sglang's benchmark/kernels/fused_moe_triton on the GPU, and add it by a patch",
                {"profile": run.profile.name, "part": MAIN_LAYERS, "tokens": [], "keys": [{"config": file}]},
            )


def _gemm_findings(audit: Audit) -> Iterator[Finding]:
    missed: dict[tuple[str, str], list[GemmLookup]] = {}
    for lookup in audit.gemm_lookups:
        if not lookup.is_tuned:
            missed.setdefault((lookup.profile, lookup.table), []).append(lookup)
    layouts = {run.profile.name: run.profile.layout for run in audit.runs}
    for (profile, table), lookups in missed.items():
        sizes = list(dict.fromkeys(f"{lookup.key.get('N')} x {lookup.key.get('K')}" for lookup in lookups))
        more = f" and {len(sizes) - _SHOWN} more" if len(sizes) > _SHOWN else ""
        keys = {str(lookup.key): {"table": table, **lookup.key} for lookup in lookups}
        yield Finding(
            "gemm-untuned",
            audit.checkpoint.file,
            audit.checkpoint.line_of("hidden_size"),
            f"{profile} ({layouts[profile]}): {table} lacks rows for N x K = {', '.join(sizes[:_SHOWN])}{more}",
            "aiter takes a default kernel for these batch sizes: slower, with no error",
            "tune them with aiter's tuner on the GPU and add the rows by a patch, or list the table under [[accept.untuned]]",
            {"profile": profile, "table": table, "keys": list(keys.values())},
        )
