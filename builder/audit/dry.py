"""The audit of a model from dry runs of the recipe's profiles."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from builder.audit import servers, shapes, untuned
from builder.audit.architectures import module_of
from builder.audit.kernels import KernelAudit, audit_kernels, confirmed, unset_keys
from builder.audit.model import Audit, missing_architecture, remembered
from builder.audit.quant import audit_quant, excludes_of
from builder.audit.reachability import ReachSettings, RunFacts, launch_of
from builder.dryrun.aiter_commits import with_fitting_commits
from builder.dryrun.findings import Finding
from builder.dryrun.hosts import DryRunHost
from builder.dryrun.model_files import ModelFiles
from builder.dryrun.recipe_runner import runner_for
from builder.dryrun.record import DryRun
from builder.dryrun.simulator.events import (
    AttentionBackendBuilt,
    JitKernelLoaded,
    ModelBuilt,
    SwitchesRead,
)
from builder.patches.patched_tree import PatchedTree
from builder.proofs.model_probe import Layer, Model
from builder.proofs.toolchain import find_toolchain
from builder.recipe.sources.inputs import Inputs
from builder.runners.server.profile import Profile
from builder.tables.tuned_set import TunedSet


class AuditOptions(NamedTuple):
    stock: bool = False  # without the recipe's packages, files, tables and patches to aiter
    at_each_depth: bool = False  # that the gate will serve
    compiles: bool = False


def dry_audit(
    model: ModelFiles,
    inputs: Inputs,
    source: PatchedTree,
    place: DryRunHost,
    profiles: Sequence[Profile],
    options: AuditOptions | None = None,
) -> Audit:
    options = options or AuditOptions()
    checkpoint = model.checkpoint
    excludes_of(checkpoint)  # a malformed list is the user's to fix, before any time is spent
    left_out: list[str] = []
    tuned = TunedSet(inputs, source, stock=options.stock)
    runner = runner_for(inputs, source, place, left_out, tuned, stock=options.stock)
    audit = Audit(checkpoint, runner.source, shapes.for_model(profiles, checkpoint), method="dry-run")
    if module_of(runner.source, checkpoint.architecture) is None:
        audit.findings.append(missing_architecture(checkpoint, runner.source, inputs, audit.unchecked))
        audit.unchecked.append("all the rest: this sglang has no code for the model")
        return audit
    own = audit.profiles or [Profile("default")]
    others = servers.at_the_gates_other_depths(own, runner) if options.at_each_depth else []
    servers.run_servers(audit, model, runner, own, others)
    if options.compiles:
        servers.compile_kernels(audit, model, runner)
    audit.findings = list(with_fitting_commits(audit.findings, inputs))
    if not model.tensors:
        audit.unchecked.append(f"loading the weights: {model.why_no_tensors}")
    _audit_kernels(audit, inputs)
    misnamed = {finding.message: finding for finding in _quant_findings(audit)} if checkpoint.quantization else {}
    audit.findings += misnamed.values()
    untuned.audit_tables(audit, inputs, runner, tuned, options.stock)
    if left_out or tuned.ours.out_of_reach or (misnamed and not model.tensors):  # any of these may stop a server
        for server in chain.from_iterable(audit.servers.values()):
            server.is_whole = False
    audit.unchecked = list(dict.fromkeys([*audit.unchecked, *left_out]))
    audit.put_errors_first()
    return audit


def model_of(built: ModelBuilt) -> Model:
    layers = {
        layer.name: Layer(layer.name, layer.kind, quantised=layer.is_quantised, scheme=layer.scheme)
        for layer in built.layers
    }
    fused = {name: parts for name, parts in built.fused_projections.items() if isinstance(parts, list)}
    shared = max((layer.fused_shared_experts for layer in built.layers), default=0)
    file = built.module.partition(".")[2].replace(".", "/") + ".py"
    return Model(built.architecture, file, layers, fused, shared)


def _quant_findings(audit: Audit) -> Iterator[Finding]:
    built = {role: event for run in reversed(audit.runs) for role, event in run.by_role(ModelBuilt).items()}
    for role, event in built.items():
        yield from audit_quant(audit.checkpoint, model_of(event), role == "draft")


def _agreed(mappings: list[dict[str, Any]]) -> dict[str, bool]:
    """The switches that every profile which has them sets alike."""
    values: dict[str, set[Any]] = {}
    for mapping in mappings:
        for name, value in mapping.items():
            values.setdefault(name, set()).add(value)
    return {name: value for name, (value, *others) in values.items() if not others and isinstance(value, bool)}


def _observed(runs: Sequence[DryRun]) -> RunFacts:
    seen = [event for run in runs if (event := run.last(SwitchesRead))]
    built = {name for event in seen for name in event.built}
    return RunFacts(
        _agreed([event.switches for event in seen]),
        _agreed([dict(run.settings) for run in runs]),
        sorted({name for event in seen for name in event.not_built} - built),
    )


def _weighed(finding: Finding, audit: Audit, runs: Sequence[DryRun]) -> Finding:
    """A kernel that cannot compile stops each server that calls it with no fallback."""
    stopping = replace(finding, stops="start", consequence="its JIT compile fails on ROCm, and the server stops")
    result = replace(
        finding,
        severity="slow",
        consequence="its JIT compile fails on ROCm: the server falls back silently, and may try again at every step",
    )
    for run in runs:
        calls = [call for call in run.all(JitKernelLoaded) if not call.has_fallback and not call.site.guessed]
        launches = [launch_of(file, call.wrappers, call.site.trail) for call in calls for file in call.files]
        if any(re.fullmatch(launch.pattern, finding.facts["kernel"]) for launch in launches):
            result = stopping
            audit.server_of(run).findings.append(stopping)
    return result


def _audit_kernels(audit: Audit, inputs: Inputs) -> None:
    runs = [*audit.runs, *audit.runs_at_other_depths]
    source = audit.source
    gpu = inputs.manifest.gpu
    context = inputs.context
    classes = {(module, name) for run in runs for event in run.all(ModelBuilt) for module, name in event.classes}
    classes |= {(event.module, event.name) for run in runs for event in run.all(AttentionBackendBuilt)}
    if not classes:
        return
    steps = max(run.settings.get("speculative_num_steps") or 0 for run in runs)
    words = " ".join(word for run in runs for word in run.profile.args)
    calls = [call for run in runs for call in run.all(JitKernelLoaded) if not call.site.guessed]
    called = [launch_of(file, call.wrappers, call.site.trail) for call in calls for file in call.files]
    toolchain = find_toolchain(context.cache)
    observed = _observed(runs)

    def work() -> dict[str, Any]:
        settings = ReachSettings(steps, unset_keys(source, audit.checkpoint.language), words, observed)
        with context.progress.task("following the model's code to its kernels"):
            found = audit_kernels(source, gpu, sorted(classes), (), settings, called)
        return asdict(confirmed(found, source, gpu, toolchain, context) if toolchain else found)

    about = [sorted(classes), steps, words, audit.checkpoint.text, asdict(observed), list(map(asdict, called))]
    question = ["called kernels", about, toolchain and toolchain.description]
    stored = remembered(inputs, source, question, work, lambda found: not found["unchecked"])
    audit.kernels = msgspec.convert(stored, KernelAudit)
    audit.findings += [_weighed(finding, audit, runs) for finding in audit.kernels.reachable]
    audit.unchecked += audit.kernels.unchecked
    audit.notes += [
        f"possibly reached, by a code path that the dry run did not take: {kernel.message}"
        for kernel in audit.kernels.possible
    ]
    if audit.kernels.reachable and toolchain is None:
        audit.unchecked.append("the compiler's confirmation: none is set up; `dayzero prove` sets one up")
