"""How a series stands against other upstreams. Nothing is changed."""

from dataclasses import replace

from builder.patches.merge.outcome import PatchReport
from builder.patches.merge.resolutions import ResolutionStore
from builder.patches.merge.series_merge import CarryJob, carry, series_on
from builder.patches.patched_tree import PatchedTree
from builder.patches.proof_files import ProofOutcome, ProofResult
from builder.patches.series import load_series
from builder.proofs.runner import Prover
from builder.recipe.sources.inputs import Inputs
from builder.support.context import Context
from builder.support.files import code_hash, content_key, sha256


def job_for(old: Inputs, new: Inputs, name: str, prover: Prover | None) -> CarryJob | None:
    """None where the upstream has no patches, so that its source need not be fetched."""
    series = load_series(old.manifest.series[name])
    if series.patches:
        return CarryJob(series, old.manifest.gpu, old.tree(name), PatchedTree(new.tree(name)), prover)
    return None


def _key(job: CarryJob, context: Context) -> str | None:
    if not (job.old.identity and job.new.identity) or job.resolutions or job.refused:
        return None
    name = job.old.upstream.name
    prover = job.prover
    patches = [
        (
            patch.name,
            sha256(patch.text),
            patch.strip,
            prover and (proof := prover.proof_of(patch, name)) and prover.fingerprint(proof),
        )
        for patch in job.series.patches
    ]
    versions = (job.old.label, job.old.version, job.new.tree.version)
    return content_key(
        code_hash("rebase", "patches", "patches/merge"),
        job.old.identity,
        job.new.identity,
        versions,
        job.gpu,
        patches,
        sorted(job.series.skipped),
        ResolutionStore(context.cache).identity,
    )


def status_of(job: CarryJob, context: Context) -> list[PatchReport]:
    key = _key(job, context)
    if key and (known := context.cache.recall("status", key)) is not None:
        return list(known)
    outcomes = carry(replace(job, is_survey=True), context).outcomes
    report = [outcome.report(job.new.tree) for outcome in outcomes]
    if key and all(result.verdict != "not-run" for o in outcomes for result in (o.before, o.after) if result):
        context.cache.remember("status", key, report)
    return report


def prove_on(job: CarryJob, prover: Prover, context: Context) -> list[ProofOutcome]:
    """Each proof without and with its patch, on a source that the series may first have to be carried to."""
    name = job.old.upstream.name
    return [
        ProofOutcome(
            outcome.patch.name,
            name,
            outcome.before,
            outcome.after or ProofResult("not-run", f"the patch is not carried: {outcome.evidence}"),
        )
        for outcome in series_on(replace(job, prover=prover), context, always_prove=True).outcomes
        if outcome.before
    ]
