"""The audit of a model from dry runs of the recipe's profiles."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import msgspec

from builder.audit import shapes, untuned
from builder.audit.architectures import module_of
from builder.audit.kernels import KernelAudit, audit_kernels, confirmed, unset_keys
from builder.audit.model import Audit, missing_architecture, remembered
from builder.audit.quant import audit_quant, excludes_of
from builder.audit.reachability import ReachSettings, RunFacts, launch_of
from builder.audit.sampling import ignored_sampling
from builder.dryrun.analysis import analyse_run
from builder.dryrun.findings import Finding
from builder.dryrun.gpus import GPU_MODELS
from builder.dryrun.model_files import ModelFiles
from builder.dryrun.record import DryRun
from builder.dryrun.runner import DryRunner
from builder.dryrun.simulator.events import (
    AiterCalled,
    AttentionBackendBuilt,
    JitKernelLoaded,
    ModelBuilt,
    SwitchesRead,
)
from builder.proofs.model_probe import Layer, Model
from builder.proofs.toolchain import find_toolchain
from builder.recipe.sources.inputs import Inputs
from builder.runners.server.profile import Profile


def dry_audit(
    model: ModelFiles, inputs: Inputs, runner: DryRunner, profiles: Sequence[Profile], *, stock: bool = False
) -> Audit:
    checkpoint = model.checkpoint
    audit = Audit(checkpoint, runner.source, shapes.for_model(profiles, checkpoint), method="dry-run")
    excludes_of(checkpoint)  # a malformed list is the user's to fix, before any time is spent
    if module_of(runner.source, checkpoint.architecture) is None:
        audit.findings.append(missing_architecture(checkpoint, runner.source, inputs, audit.unchecked))
        audit.unchecked.append("all the rest: this sglang has no code for the model")
        return audit
    audit.runs = runner.run_all(model, audit.profiles or [Profile("default")])
    for run in audit.runs:
        analysis = analyse_run(run, model, runner)
        audit.findings += [*analysis.findings, *ignored_sampling(run, inputs.manifest, analysis.unchecked)]
        audit.unchecked += analysis.unchecked
        audit.notes += analysis.notes
    audit.unchecked = list(dict.fromkeys(audit.unchecked))
    if not model.tensors:
        audit.unchecked.append(f"loading the weights: {model.why_no_tensors}")
    _audit_kernels(audit, inputs)
    if checkpoint.quantization:
        audit.findings += {finding.message: finding for finding in _quant_findings(audit)}.values()
    if not GPU_MODELS[inputs.manifest.gpu].has_fp4:
        _remark_on_fp4(audit, GPU_MODELS[inputs.manifest.gpu].model)
    untuned.audit_tables(audit, inputs, runner, stock)
    return audit


def _remark_on_fp4(audit: Audit, card: str) -> None:
    for run in audit.runs:
        layers = [layer for built in run.all(ModelBuilt) for layer in built.layers]
        schemes = ", ".join(sorted({layer.scheme for layer in layers if "fp4" in layer.scheme.lower()}))
        about = f"{run.profile.name}: an {card} cannot multiply in FP4"
        if any("float4" in str(call.values) for call in run.all(AiterCalled) if call.has_table):
            audit.notes.append(f"{about}, and yet this sglang hands aiter the FP4 weights as they are stored")
            audit.unchecked.append(f"{run.profile.name}: whether aiter has a kernel for FP4 weights on an {card}")
        elif schemes:
            audit.notes.append(f"{about}: sglang runs those layers as {schemes}, without aiter's FP4 kernels")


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


def _audit_kernels(audit: Audit, inputs: Inputs) -> None:
    runs = audit.runs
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
    audit.findings += audit.kernels.reachable
    audit.unchecked += audit.kernels.unchecked
    audit.notes += [
        f"possibly reached, by a code path that the dry run did not take: {kernel.message}"
        for kernel in audit.kernels.possible
    ]
    if audit.kernels.reachable and toolchain is None:
        audit.unchecked.append("the compiler's confirmation: none is set up; `dayzero prove` sets one up")
