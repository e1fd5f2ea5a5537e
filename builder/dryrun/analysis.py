"""Reading a dry run: what is the recipe's or the model's fault, and what was not checked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from builder.dryrun.error_findings import finding_kind, finding_of, why_unchecked
from builder.dryrun.findings import Finding
from builder.dryrun.launch import launch_findings, launch_notes
from builder.dryrun.loading import skipped_weights
from builder.dryrun.model_files import ModelFiles
from builder.dryrun.record import DryRun
from builder.dryrun.runner import DryRunner
from builder.dryrun.simulator.events import (
    Error,
    ImportCaught,
    JobFinished,
    LimitReached,
    ModelBuilt,
    NotChecked,
    PassRun,
    RequestServed,
    ServerStarted,
    UnknownModelType,
    WeightsLoaded,
)
from builder.recipe.gpu_models import GIB
from builder.support.shorten import first_names

_SHOWN = 6


@dataclass
class DryRunAnalysis:
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _too_large(run: DryRun, runner: DryRunner) -> Iterator[Finding]:
    card = runner.manifest.gpu_model
    profile = run.profile
    if run.weight_bytes > card.memory:
        yield Finding(
            "memory",
            str(runner.manifest.path),
            1,
            f"{profile.name} ({profile.layout}): the weights take {run.weight_bytes / GIB:.0f} GiB of each GPU, "
            f"and an {card.model} has {card.memory // GIB}",
            "the server runs out of memory while it loads",
            "raise tp, or serve a smaller format",
            {"profile": profile.name, "weight_bytes": run.weight_bytes},
            stops="start",
        )


def _too_long(run: DryRun, runner: DryRunner) -> Iterator[Finding]:
    """The simulated cache is if anything too large, since no activations take from it."""
    profile = run.profile
    started = run.last(ServerStarted)
    asked = run.settings.get("context_length")
    if asked and started and started.kv_tokens and started.kv_tokens * (run.settings.get("dcp_size") or 1) < asked:
        yield Finding(
            "memory",
            str(runner.manifest.path),
            1,
            f"{profile.name} ({profile.layout}): --context-length is {asked:,}, and on an "
            f"{runner.manifest.gpu_model.model} the KV cache has room for {started.kv_tokens:,} tokens",
            "the server starts, and refuses a request that is longer than its cache",
            "raise tp or --mem-fraction-static, use an FP8 cache, or lower --context-length",
            {"profile": profile.name, "context_length": asked, "kv_tokens": started.kv_tokens},
        )


def _unknown_type(event: UnknownModelType, run: DryRun, model: ModelFiles, analysis: DryRunAnalysis) -> None:
    checkpoint = model.checkpoint
    trusts = "--trust-remote-code" in run.profile.args
    if model.has_untrusted_code and trusts:
        analysis.unchecked.append(
            f"the config class of {event.model_type}: it is the model's own code, which runs only with "
            "--trust-remote-code, so a generic config class was used"
        )
        return
    remedy = "add --trust-remote-code to the profile" if model.has_untrusted_code else "pin a later sglang"
    message = f"{run.profile.name} ({run.profile.layout}), resolving the flags: {event.message}"
    line = checkpoint.line_of(event.model_type)
    facts = {"profile": run.profile.name, "stage": "flags"}
    analysis.findings.append(
        Finding("start-up", checkpoint.file, line, message, "the server does not start", remedy, facts, stops="start")
    )


def fault_in(finding: Finding) -> tuple[object, ...]:
    """The same for two findings of one profile that have one cause."""
    if need := finding.facts.get("needs"):
        return need["module"], need["name"]
    if "kernel" in finding.facts:
        return finding.kind, finding.facts["kernel"]
    if "stage" in finding.facts and finding.kind != "launch-args":
        return finding.kind, finding.file, finding.line
    return finding.kind, finding.message if finding.kind != "memory" else None


def _read_errors(errors: Sequence[Error], run: DryRun, runner: DryRunner) -> DryRunAnalysis:
    """Each fault, and each place where the simulator gave up, once."""
    findings: dict[tuple[object, ...], Finding] = {}
    stops: dict[tuple[str, int, str | None], str] = {}
    for error in errors:
        if kind := finding_kind(error):
            finding = finding_of(kind, error, run, str(runner.manifest.path))
            findings.setdefault(fault_in(finding), finding)
        elif not error.follows_another:
            stops.setdefault((error.site.file, error.site.line, error.kernel), why_unchecked(error))
    for finding in findings.values():
        stops.pop((finding.file, finding.line, finding.facts.get("kernel")), None)
    limits = [f"the rest: {limit.message}" for limit in run.all(LimitReached)]
    return DryRunAnalysis(list(findings.values()), [*stops.values(), *limits])


def _unseen(run: DryRun, model: ModelFiles) -> Iterator[str]:
    """In a run that ended well, what left no trace: sglang no longer goes by the place where we watch it."""
    if not run.has_started:
        return
    roles = (
        ["target", "draft"] if run.profile.speculation and run.profile.speculation.algorithm != "NGRAM" else ["target"]
    )
    for role in roles:
        if role not in run.by_role(ModelBuilt):
            yield f"the {role} model: the server started, and no such model was seen to be built"
        elif role not in {event.role for event in run.all(PassRun)}:
            yield f"the {role} model's passes: none was seen"
    if model.tensors and not run.all(WeightsLoaded) and not any(error.stage == "load" for error in run.all(Error)):
        yield "loading the weights: the model's load_weights was not called"
    served = {event.name for event in run.all(RequestServed)}
    yield from (f"the {name} request: the scheduler did not finish it" for name in run.requests if name not in served)


def _caught_imports(run: DryRun) -> list[str]:
    needs = [event.need for event in run.all(ImportCaught)]
    names = list(dict.fromkeys(f"{need.module}.{need.name}".rstrip(".") for need in needs))
    return [f"sglang looks for these, and goes on without them: {first_names(names, _SHOWN)}"] if names else []


def analyse_run(run: DryRun, model: ModelFiles | None, runner: DryRunner) -> DryRunAnalysis:
    errors = _read_errors(run.all(Error), run, runner)
    analysis = DryRunAnalysis(notes=[*launch_notes(run, runner), *_caught_imports(run)])
    too_large = list(_too_large(run, runner))
    analysis.findings += [*launch_findings(run, runner, analysis.unchecked), *too_large, *_too_long(run, runner)]
    if model and (unknown := run.last(UnknownModelType)):
        _unknown_type(unknown, run, model, analysis)
    analysis.findings += [finding for finding in errors.findings if not (finding.kind == "memory" and too_large)]
    causes = [*errors.unchecked, *(event.message for event in run.all(NotChecked))]
    if not run.all(JobFinished):
        causes = causes if errors.unchecked else [*causes, "what follows the fault that stops the server"]
    elif model:
        causes += _unseen(run, model)
    analysis.unchecked += [f"{run.profile.name}: {cause}" for cause in causes]
    if model:
        analysis.findings += skipped_weights(run, model, analysis.notes)
    if model and not runner.runs_aiter:
        analysis.unchecked.append(f"aiter's names, calls and limits: {runner.libraries.why_no_aiter}")
    return analysis


def analyse_compiles(run: DryRun, plain: DryRun, runner: DryRunner) -> DryRunAnalysis:
    """Of a run with the real Triton. `plain` is the one without, which has shown the other faults."""
    known = {(error.site.file, error.site.line) for error in plain.all(Error)}
    errors = [error for error in run.all(Error) if error.kernel or (error.site.file, error.site.line) not in known]
    # This Triton may not be the image's, so only what it says of a kernel counts.
    analysis = _read_errors([error if error.kernel else replace(error, kind="ours") for error in errors], run, runner)
    causes = [*analysis.unchecked, *(event.message for event in run.all(NotChecked) if event not in plain.events)]
    analysis.unchecked = [f"{run.profile.name}, with the real Triton: {cause}" for cause in causes]
    return analysis
