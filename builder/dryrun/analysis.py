"""Reading a dry run: what is the recipe's or the model's fault, and what is only a limit of the simulator."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from builder.dryrun.findings import Finding
from builder.dryrun.gpus import GIB, GPU_MODELS
from builder.dryrun.launch import launch_findings, launch_notes
from builder.dryrun.loading import skipped_weights
from builder.dryrun.lookups import Lookups
from builder.dryrun.model_files import ModelFiles
from builder.dryrun.record import DryRun
from builder.dryrun.runner import DryRunner
from builder.dryrun.simulator.events import Error, JobFinished, LimitReached, UnknownModelType

# Before any layer runs, sglang has only real values, so its refusal is one that the node would meet too.
_BEFORE_ANY_PASS = ("flags", "build", "prepare", "start-up")
_OF_OUR_MAKING = re.compile(r"skip.tokenizer.init|dummy|<unknown>|\bport\b.*(in use|not available)|torchao", re.I)
_ABOUT_MEMORY = re.compile(r"not enough .*memory|no GPU memory|out of memory|mem.fraction.static", re.IGNORECASE)
_ABOUT_A_TENSOR = re.compile(r"^KeyError|shape|size|dimension", re.IGNORECASE)
_STAGES = {
    "set-up": "setting up",
    "import": "importing sglang",
    "flags": "resolving the flags",
    "build": "building the {role} model",
    "load": "loading the {role} model's weights",
    "prepare": "preparing the {role} model's weights",
    "start-up": "starting the server",
    "forward": "running the {role} model",
}


@dataclass
class DryRunAnalysis:
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _kind_of(error: Error) -> str | None:
    """None where the fault may be ours."""
    message = error.message
    stage = error.stage
    if error.by_parser:
        return "launch-args"
    if error.site.guessed or error.follows_another or _OF_OUR_MAKING.search(message):
        return None
    if error.kind == "cuda-only-import":
        return "cuda-only-import" if error.site.file else None
    if error.kind == "broken-code":
        return "start-up"
    if stage == "load":
        is_sglangs = error.kind != "ours" or message.startswith("RuntimeError")
        return "start-up" if is_sglangs and _ABOUT_A_TENSOR.search(message) else None
    if error.kind != "refusal" or stage not in _BEFORE_ANY_PASS:
        return None
    if stage == "flags":
        return "launch-args" if re.search(r"(?<![\w-])--[a-z]", message) else "start-up"
    return "memory" if _ABOUT_MEMORY.search(message) else "start-up"


def _finding(kind: str, error: Error, run: DryRun, runner: DryRunner) -> Finding:
    profile = run.profile
    doing = _STAGES[error.stage].format(role=error.role)
    facts = {"profile": profile.name, "stage": error.stage, "role": error.role}
    words = error.message + (f" (at {error.tensor})" if error.tensor else "")
    consequence = "the server stops at its first batch" if error.stage == "forward" else "the server does not start"
    file = error.site.file
    line = error.site.line
    if kind == "cuda-only-import":
        words = f"it imports {error.module}, which ROCm lacks"
        facts["module"] = str(error.module)
        remedy = "look for a flag or variable that turns this path off, or patch it, or pin a later sglang"
    elif kind == "memory":
        words += f" (the weights take {run.weight_bytes / GIB:.0f} GiB of each GPU)"
        remedy = "raise tp or --mem-fraction-static, or serve a smaller format"
    elif kind == "launch-args":
        file = str(runner.manifest.path)
        line = 1
        remedy = f"correct the args of the profile {profile.name}"
    else:
        remedy = "change the profile's flags as sglang says, or patch it, or pin a later sglang"
    message = f"{profile.name} ({profile.layout}), {doing}: {words}"
    return Finding(kind, file, line, message, consequence, remedy, facts)


def refusals_of(runs: Sequence[DryRun], lookups: Lookups) -> Iterator[Finding]:
    """The first call of each profile that aiter's own code refuses."""
    for run in runs:
        for name, call, words in [refusal for refusal in lookups.refusals if refusal.profile == run.profile.name][:1]:
            yield Finding(
                "start-up",
                call.site.file,
                call.site.line,
                f"{name} ({run.profile.layout}): aiter refuses the attention backend's {call.function}: {words}",
                "the server stops at its start or its first batch",
                "choose another tp or --attention-backend, or pin a later sglang and aiter",
                {"profile": name, "stage": "start-up", "role": call.role},
            )


def _too_large(run: DryRun, runner: DryRunner) -> Iterator[Finding]:
    card = GPU_MODELS[runner.manifest.gpu]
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
        Finding("start-up", checkpoint.file, line, message, "the server does not start", remedy, facts)
    )


def _why_unchecked(error: Error) -> str:
    doing = _STAGES[error.stage].format(role=error.role)
    what = f"the rest of {error.layer}" if error.layer else f"what follows {doing}"
    where = f" at {error.site.file}:{error.site.line}" if error.site.file else ""
    return f"{what}: the simulator does not support what comes next{where}: {error.message[:200]}"


def _is_known(finding: Finding, findings: Sequence[Finding]) -> bool:
    places = [(each.kind, each.file, each.line) for each in findings if each.facts.get("stage")]
    return (finding.kind, finding.file, finding.line) in places


def analyse_run(run: DryRun, model: ModelFiles | None, runner: DryRunner) -> DryRunAnalysis:
    analysis = DryRunAnalysis()
    name = run.profile.name
    too_large = list(_too_large(run, runner))
    analysis.findings += [*launch_findings(run, runner, analysis.unchecked), *too_large]
    analysis.notes += launch_notes(run, runner)
    if model and (unknown := run.last(UnknownModelType)):
        _unknown_type(unknown, run, model, analysis)
    stops: dict[tuple[str, int], str] = {}
    for error in run.all(Error):
        kind = _kind_of(error)
        if kind is None:
            if not error.follows_another:
                stops.setdefault((error.site.file, error.site.line), _why_unchecked(error))
        elif not (kind == "memory" and too_large):
            finding = _finding(kind, error, run, runner)
            if not _is_known(finding, analysis.findings):
                analysis.findings.append(finding)
    causes = [*stops.values(), *(f"the rest: {limit.message}" for limit in run.all(LimitReached))]
    if not causes and not run.all(JobFinished):
        causes.append("what follows the fault that stops the server")
    analysis.unchecked += [f"{name}: {cause}" for cause in causes]
    if model:
        analysis.findings += skipped_weights(run, model, analysis.notes)
    return analysis
