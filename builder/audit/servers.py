"""The dry runs of each server that the gate will start, and the compiles of their Triton kernels."""

from collections.abc import Sequence
from dataclasses import replace

from builder.audit.model import Audit
from builder.audit.outcomes import ServerOutcome
from builder.audit.sampling import ignored_sampling
from builder.dryrun.analysis import DryRunAnalysis, analyse_compiles, analyse_run, fault_in
from builder.dryrun.model_files import ModelFiles
from builder.dryrun.record import DryRun
from builder.dryrun.runner import DryRunner
from builder.dryrun.simulator.events import KernelCompiled
from builder.image.requirements.servers import at_depth, gate_servers_for, own_depth
from builder.runners.server.profile import Profile
from builder.support.errors import Unavailable


def at_the_gates_other_depths(profiles: Sequence[Profile], runner: DryRunner) -> list[Profile]:
    return [
        at_depth(profile, server.depth)
        for profile in profiles
        for server in gate_servers_for(profile, runner.manifest.accept)
        if server.depth != own_depth(profile)
    ]


def _add(audit: Audit, run: DryRun, analysis: DryRunAnalysis) -> None:
    """What a profile's own depth has shown is not said again for another."""
    name = run.profile.name
    depth = own_depth(run.profile)
    servers = audit.servers[name]
    server = audit.server_of(run)
    known = {fault_in(finding) for each in servers for finding in each.findings}
    server.findings += analysis.findings
    server.is_whole &= not analysis.unchecked
    at = "" if server is servers[0] else f" at depth {depth}"
    audit.findings += [
        replace(
            finding, message=finding.message.replace(name, f"{name}{at}", 1), facts={**finding.facts, "depth": depth}
        )
        for finding in analysis.findings
        if fault_in(finding) not in known
    ]
    audit.unchecked += [
        line.replace(name, f"{name}{at}", 1) for line in analysis.unchecked if line not in audit.unchecked
    ]
    audit.notes += [note for note in analysis.notes if not at and note not in audit.notes]


def run_servers(
    audit: Audit, model: ModelFiles, runner: DryRunner, own: Sequence[Profile], others: Sequence[Profile]
) -> None:
    runs = runner.run_all(model, [*own, *others])
    audit.runs = runs[: len(own)]
    audit.runs_at_other_depths = runs[len(own) :]
    for run in runs:
        audit.servers.setdefault(run.profile.name, []).append(ServerOutcome(own_depth(run.profile)))
        analysis = analyse_run(run, model, runner)
        analysis.findings += ignored_sampling(run, runner.manifest, analysis.unchecked)
        _add(audit, run, analysis)


def compile_kernels(audit: Audit, model: ModelFiles, runner: DryRunner) -> None:
    runs = [run for run in (*audit.runs, *audit.runs_at_other_depths) if run.largest_batch]
    try:
        compiles = runner.run_all(model, [run.profile for run in runs], compiles=True)
    except Unavailable as error:
        for run in runs:
            _add(audit, run, DryRunAnalysis(unchecked=[f"the compiles of Triton's kernels: {error.message}"]))
        return
    for plain, run in zip(runs, compiles, strict=True):
        _add(audit, run, analyse_compiles(run, plain, runner))
    audit.compiled = list(dict.fromkeys(kernel for run in compiles for kernel in run.all(KernelCompiled)))
