"""From the calls that a dry run recorded to the keys of aiter's tables."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from builder.dryrun.record import DryRun, Event
from builder.dryrun.runner import DryRunner
from builder.patches.patched_tree import PatchedTree
from builder.recipe.manifest import Manifest
from builder.support.errors import Unavailable
from builder.tables.columns import KEY_COLUMNS
from builder.tables.lookup import lookup_key
from builder.tables.rules import LookupRules
from builder.tables.table import Key

_LARGEST_M = 32768


class MoeKeys(NamedTuple):
    profile: str
    role: str
    keys: Mapping[int, Key]  # by the tokens of a batch
    is_assumed: bool  # our reading of aiter made them, and not its own code
    layers: int = 1  # that make this call in one pass


class GemmLookup(NamedTuple):
    profile: str
    role: str
    layer: str
    table: str
    key: Mapping[str, Any]
    is_tuned: bool
    layers: int = 1

    def to_json(self) -> dict[str, Any]:
        """As for a MoE lookup, `table` is where a row was found."""
        about = {"profile": self.profile, "role": self.role, "layer": self.layer, "kind": self.table}
        return {**about, "key": self.key, "table": self.table if self.is_tuned else None}


class Refusal(NamedTuple):
    profile: str
    call: Event
    words: str


@dataclass
class Lookups:
    moe: list[MoeKeys] = field(default_factory=list)
    gemms: list[GemmLookup] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


def _is_moe(call: Event) -> bool:
    return str(call["function"]).endswith(".fused_moe")


def _family(layer: str) -> str:
    return ".".join("N" if part.isdigit() else part for part in layer.split("."))


def _has_shapes(call: Event) -> bool:
    needed = call["values"][: 5 if _is_moe(call) else 2]
    return len(needed) > 1 and all(isinstance(value, dict) and "shape" in value for value in needed)


def _question(call: Event) -> str:
    """The call without its batch size, since every size is asked about."""
    weights = (1, 2) if _is_moe(call) else (1,)
    values = [
        {**value, "shape": value["shape"][1:]}
        if isinstance(value, dict) and "shape" in value and place not in weights
        else value
        for place, value in enumerate(call["values"])
    ]
    return json.dumps([call["function"], values], sort_keys=True)


def assumed_key(call: Event, tokens: int, manifest: Manifest, rules: LookupRules) -> Key:
    """As `fused_moe_` of aiter's fused_moe.py reads its arguments. It may choose another q_dtype_a by batch size."""
    hidden, first, second, _, ids = call["values"][:5]
    options = dict(zip(reversed(call["keywords"]), reversed(call["values"]), strict=False))
    experts, model_dim, packed = second["shape"]
    inter_dim = packed * (model_dim // first["shape"][2])
    topk = ids["shape"][1] - (options.get("expert_mask") is not None and rules.ep_lowers_topk)
    activation, quant = (
        (options.get(name) or {}).get("name", default).rpartition(".")[2]
        for name, default in (("activation", "Silu"), ("quant_type", "No"))
    )
    sizes = (manifest.compute_units, tokens, model_dim, inter_dim, experts, topk)
    types = (f"ActivationType.{activation}", hidden["dtype"], first["dtype"], first["dtype"])
    flags = (int(first["shape"][1] != inter_dim), int(bool(options.get("doweight_stage1"))))
    return (*map(str, sizes), *types, f"QuantType.{quant.replace('128x128', '1x128')}", *map(str, flags))


def disagreements(manifest: Manifest, found: Sequence[MoeKeys], rules: LookupRules) -> list[str]:
    """Where [moe.shape] gives keys that no layer of the target looks up."""
    lines = []
    for name, profile in manifest.profiles.items():
        real = [each.keys for each in found if (each.profile, each.role) == (name, "target")]
        if manifest.moe_shape is None or not real:
            continue
        said = {
            n: lookup_key(manifest.moe_shape, profile, manifest.gpu, manifest.compute_units, n, rules) for n in real[0]
        }
        if wrong := [tokens for tokens, key in said.items() if all(key != keys.get(tokens) for keys in real)]:
            cells = zip(KEY_COLUMNS, said[wrong[0]], real[0][wrong[0]], strict=True)
            differences = ", ".join(
                f"{column} is {theirs}, not {ours}" for column, ours, theirs in cells if ours != theirs
            )
            where = "" if len(wrong) == len(said) else f" at tokens {', '.join(map(str, wrong))}"
            lines.append(f"[moe.shape] disagrees with the dry run of {name}{where}: {differences}")
    return lines


def _ask_aiter(
    calls: list[Event], tokens: Sequence[int], aiter: PatchedTree | Unavailable, runner: DryRunner
) -> list[Event] | str:
    """Its answers, or why there are none."""
    if isinstance(aiter, Unavailable) and not runner.place.holds_the_sources:
        return aiter.message
    manifest = runner.manifest
    env = {**manifest.env, **calls[0]["env"], "GPU_ARCHS": manifest.gpu, "CU_NUM": str(manifest.compute_units)}
    asked = [{name: call[name] for name in ("event", "function", "values", "keywords")} for call in calls]
    job = {"calls": asked, "tokens": list(tokens), "env": env, "pretend": []}
    with runner.context.progress.task("asking aiter for its keys"):
        events = runner.events_of(job, "aiter" if isinstance(aiter, Unavailable) else aiter, None)
    failures = [event.get("message") or event["what"] for event in events if event["event"] in ("error", "limit")]
    return failures[0][:200] if failures else [event for event in events if event["event"] == "keys"]


def lookups_of(
    runs: Sequence[DryRun], aiter: PatchedTree | Unavailable, rules: LookupRules, runner: DryRunner
) -> Lookups:
    lookups = Lookups()
    # aiter reads variables too, so profiles are asked about together only where theirs agree.
    groups: dict[str, list[DryRun]] = {}
    for run in runs:
        groups.setdefault(json.dumps(run.last("environment").get("values"), sort_keys=True), []).append(run)
    for group in groups.values():
        _add(lookups, group, aiter, rules, runner)
    lookups.unchecked = list(dict.fromkeys(lookups.unchecked))
    return lookups


def _add(
    lookups: Lookups, runs: list[DryRun], aiter: PatchedTree | Unavailable, rules: LookupRules, runner: DryRunner
) -> None:
    made: dict[tuple[str, str, str], Event] = {}
    families: dict[tuple[str, str, str], dict[str, int]] = defaultdict(dict)
    for run in runs:
        # aiter's Triton kernels have no table.
        calls = [call for call in run.all("aiter") if ".triton." not in call["function"]]
        env = run.last("environment").get("values", {})
        counts = {role: Counter(_family(name) for name, *_ in e["layers"]) for role, e in run.by_role("model").items()}
        for call in filter(_has_shapes, calls):
            made.setdefault(about := (run.profile.name, call["role"], _question(call)), {**call, "env": env})
            family = _family(call["layer"].get("name") or "")
            families[about][family] = counts.get(call["role"], Counter())[family] or 1
        for call in run.all("aiter-plan"):
            if not call["guessed"] and {"unknown": True} not in call["values"]:
                made.setdefault((run.profile.name, call["role"], _question(call)), {**call, "env": env})
        known = {call["layer"].get("name") for call in calls if _has_shapes(call)}
        lookups.unchecked += [
            f"{run.profile.name}: the key of {call['function']} in {call['file']}: its arguments are not known"
            for call in calls
            if call["layer"].get("name") not in known
        ]
    distinct = {question: call for (_, _, question), call in made.items()}
    if not distinct:
        return
    answers = _ask_aiter(list(distinct.values()), rules.buckets, aiter, runner)
    if isinstance(answers, str):
        lookups.unchecked.append(
            f"GEMM keys, the MoE keys' activation type and aiter's refusals: its own code was not run: {answers}"
        )
    for (profile, role, question), call in made.items():
        index = list(distinct).index(question)
        layers = sum(families[profile, role, question].values())
        own = [] if isinstance(answers, str) else [answer for answer in answers if answer["call"] == index]
        lookups.unchecked += [
            f"aiter's own answer to {call['function']}: {a['failure']}" for a in own if "failure" in a
        ]
        lookups.refusals += [Refusal(profile, call, answer["refusal"]) for answer in own if "refusal" in answer]
        own = [answer for answer in own if "key" in answer]
        if not _is_moe(call):
            layer = call["layer"].get("name") or call["trail"][-1]
            if ".tuned_gemm." in call["function"] and not isinstance(answers, str) and not own:
                lookups.unchecked.append(
                    "the keys of the bf16 GEMMs: this aiter looks them up in a way that is not known"
                )
            lookups.gemms += [
                GemmLookup(profile, role, layer, answer["table"], answer["key"], answer["found"], layers)
                for answer in own
                if answer["tokens"] <= _LARGEST_M
            ]
            continue
        keys = {answer["tokens"]: tuple(str(answer["key"][name]) for name in KEY_COLUMNS) for answer in own}
        is_assumed = len(keys) < len(rules.buckets)
        if is_assumed:
            keys = {tokens: assumed_key(call, tokens, runner.manifest, rules) for tokens in rules.buckets}
        lookups.moe.append(MoeKeys(profile, role, keys, is_assumed, layers))
