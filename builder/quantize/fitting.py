"""Making a checkpoint's exclude list fit sglang's lookups, by dry runs on the stock release and on the recipe's."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from builder.audit.architectures import module_of
from builder.audit.dry import model_of
from builder.audit.model import patched_sglang
from builder.audit.quant import audit_quant, is_stored_quantised, stored_names
from builder.audit.shapes import for_model
from builder.dryrun.analysis import analyse_run
from builder.dryrun.model_files import ModelFiles
from builder.dryrun.own_contents import own_contents
from builder.dryrun.record import DryRun
from builder.dryrun.runner import DryRunner, choose_interpreter
from builder.dryrun.simulator.events import Error, ModelBuilt, WeightsLoaded
from builder.patches.patched_tree import PatchedTree
from builder.quantize.plan import group_of
from builder.recipe.manifest import Manifest
from builder.recipe.sources.checkpoint import Checkpoint
from builder.recipe.sources.inputs import Inputs
from builder.runners.server.profile import Profile, Speculation
from builder.support.json_records import JsonRecord
from builder.support.verdicts import Verdict

_MAX_ROUNDS = 8
_WHILE_LOADING = ("build", "load", "prepare")
# Given the names to add and the layers to leave unquantised, the checkpoint as it would then be.
Draft = Callable[[set[str], set[str]], ModelFiles]


@dataclass(frozen=True)
class LoadCheck(JsonRecord):
    sglang: str
    result: Verdict
    details: list[str] = field(default_factory=list)


@dataclass
class ExcludeChanges:
    aliases: set[str] = field(default_factory=set)  # the names under which sglang looks unquantised layers up
    built_plain: set[str] = field(default_factory=set)
    checks: list[LoadCheck] = field(default_factory=list)  # the last is the recipe's, and decides


def _profile_for(manifest: Manifest, checkpoint: Checkpoint) -> Profile:
    """One that loads the draft too. The recipe may be another model's, so its TP is lowered to fit the heads."""
    on_gpu = [profile for profile in manifest.profiles.values() if not profile.on_cpu]
    profile = min(on_gpu, key=lambda each: each.speculation is None, default=Profile("default", tp=8))
    heads = [checkpoint.number(key) or profile.tp for key in ("num_attention_heads", "num_key_value_heads")]
    tp = math.gcd(profile.tp, heads[0])
    tp = tp if tp % heads[1] == 0 else math.gcd(tp, heads[1])
    if tp != profile.tp:
        profile = replace(profile, tp=tp, dp=1, ep=1)
    return for_model([replace(profile, speculation=profile.speculation or Speculation(3, 1, 4))], checkpoint)[0]


def _stored_quantised(name: str, tensors: Mapping[str, str]) -> bool | None:
    fused_experts = tensors.get(f"{name}.down_proj")
    return False if fused_experts in ("BF16", "F16", "F32") else is_stored_quantised(name, tensors)


def _mismatches(run: DryRun, checkpoint: Checkpoint) -> ExcludeChanges:
    found = ExcludeChanges()
    tensors = checkpoint.tensors or {}
    taken: set[str] = set()
    for role, event in run.by_role(ModelBuilt).items():
        model = model_of(event)
        mtp_layer = checkpoint.number("num_hidden_layers") if role == "draft" else None
        for name, layer in model.layers.items():
            formats = {each: _stored_quantised(each, tensors) for each in stored_names(layer, model, mtp_layer)}
            stored = {each: is_quantised for each, is_quantised in formats.items() if is_quantised is not None}
            if not layer.quantised:
                found.built_plain |= {each for each, is_quantised in stored.items() if is_quantised}
            elif stored and not any(stored.values()):
                found.aliases.update(event.looked_up_as.get(name, ()))
            else:
                taken.update(map(group_of, stored))
    if not (found.aliases or found.built_plain):
        found.built_plain |= _refused_while_loading(run, tensors, taken)
    return found


def _refused_while_loading(run: DryRun, tensors: Mapping[str, str], taken: set[str]) -> set[str]:
    """What is no linear layer to sglang, such as a router, shows only when it is loaded."""
    modules: set[str] = set()
    for error in run.all(Error):
        module = re.sub(r"\.weight(_scale)?$", "", error.tensor or "")
        if is_stored_quantised(module, tensors) and group_of(module) not in taken:
            alike = re.compile(re.sub(r"\d+", r"\\d+", re.escape(module)) + r"(?=\.weight_scale$)")
            modules |= {match[0] for match in map(alike.match, tensors) if match}
    return modules


def _judged(label: str, run: DryRun, model: ModelFiles, runner: DryRunner) -> LoadCheck:
    analysis = analyse_run(run, model, runner)
    faults = [f for f in analysis.findings if f.kind == "skipped-weights" or f.facts.get("stage") in _WHILE_LOADING]
    for role, event in run.by_role(ModelBuilt).items():
        faults += audit_quant(model.checkpoint, model_of(event), role == "draft")
    if faults:
        return LoadCheck(label, "fail", list(dict.fromkeys(fault.message for fault in faults)))
    if len(run.by_role(WeightsLoaded)) < 1 + bool(run.profile.speculation):
        return LoadCheck(label, "not-run", [finding.message for finding in analysis.findings] or analysis.unchecked)
    return LoadCheck(label, "pass")


def _runners(inputs: Inputs, checkpoint: Checkpoint, python: str | Path | None) -> dict[str, DryRunner | None]:
    manifest = inputs.manifest
    context = inputs.context
    left_out: list[str] = []
    stock = PatchedTree(inputs.tree("sglang"))
    patched = patched_sglang(inputs, inputs, left_out)
    label = f"sglang {stock.tree.label}"
    if module_of(patched, checkpoint.architecture) is None:
        return {label: None}
    place = choose_interpreter(patched, context, python)
    own = own_contents(inputs, place, left_out)
    for line in left_out:
        context.progress.say(f"warning: {line}")
    runners: dict[str, DryRunner | None] = {f"stock {label}": None}
    if module_of(stock, checkpoint.architecture):
        runners[f"stock {label}"] = DryRunner(manifest, stock, place, context)
    if patched.changes or own.sites or own.in_sglang:
        runners[f"{label} of {manifest.name}"] = DryRunner(manifest, patched, place, context, own)
    return runners


def fit(inputs: Inputs, draft: Draft, python: str | Path | None, *, may_exclude: bool) -> ExcludeChanges:
    """Each change is tried on every sglang again. `may_exclude` allows leaving more layers unquantised."""
    result = ExcludeChanges()
    model = draft(set(), set())
    runners = _runners(inputs, model.checkpoint, python)
    profile = _profile_for(inputs.manifest, model.checkpoint)
    waiting = list(runners)
    rounds = 0
    while waiting:
        if (runner := runners[label := waiting.pop(0)]) is None:
            result.checks.append(LoadCheck(label, "not-run", [f"it has no {model.checkpoint.architecture}"]))
            continue
        with inputs.context.progress.task(f"loading the checkpoint's shapes in {label}"):
            run = runner.run(model, profile)
        wrong = _mismatches(run, model.checkpoint)
        aliases = result.aliases | wrong.aliases
        plain = result.built_plain | (wrong.built_plain if may_exclude else set())
        if (aliases, plain) == (result.aliases, result.built_plain) or rounds == _MAX_ROUNDS:
            result.checks.append(_judged(label, run, model, runner))
        else:
            result = ExcludeChanges(aliases, plain)
            model = draft(aliases, plain)
            waiting = list(runners)
            rounds = rounds + 1
    return result
