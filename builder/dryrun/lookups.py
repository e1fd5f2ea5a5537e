"""From the calls that a dry run recorded to the keys of aiter's tables."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from builder.dryrun.record import DryRun
from builder.dryrun.runner import DryRunner
from builder.dryrun.simulator.events import AiterAnswer, AiterCalled, CallFailed, KeyLookedUp, ModelBuilt
from builder.recipe.manifest import Manifest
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


@dataclass
class Lookups:
    moe: list[MoeKeys] = field(default_factory=list)
    gemms: list[GemmLookup] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


def _family(layer: str) -> str:
    return ".".join("N" if part.isdigit() else part for part in layer.split("."))


def assumed_key(call: AiterCalled, tokens: int, manifest: Manifest, rules: LookupRules) -> Key:
    """As `fused_moe_` of aiter's fused_moe.py reads its arguments. It may choose another q_dtype_a by batch size."""
    hidden, first, second, _, ids = call.values[:5]
    options = dict(zip(reversed(call.keywords), reversed(call.values), strict=False))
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


class _DistinctCall(NamedTuple):
    """The calls of one profile and role that ask aiter the same question."""

    profile: str
    call: AiterCalled
    layers: dict[str, int]  # how many layers of each family make it


def _distinct_calls(run: DryRun, unchecked: list[str]) -> list[_DistinctCall]:
    name = run.profile.name
    distinct: dict[tuple[str, str], _DistinctCall] = {}
    # aiter's Triton kernels have no table.
    with_table = [call for call in run.all(AiterCalled) if ".triton." not in call.function]
    with_shapes = [call for call in with_table if call.has_shapes]
    counts = Counter(
        (role, _family(layer.name)) for role, built in run.by_role(ModelBuilt).items() for layer in built.layers
    )
    for call in with_shapes:
        known = distinct.setdefault((call.role, call.question), _DistinctCall(name, call, {}))
        family = _family(call.layer or "")
        known.layers[family] = counts[call.role, family] or 1
    known_layers = {call.layer for call in with_shapes}
    for call in with_table:
        if call.layer not in known_layers:
            unchecked.append(f"{name}: the key of {call.function} in {call.site.file}: its arguments are not known")
    return list(distinct.values())


def _moe_keys(each: _DistinctCall, looked_up: Sequence[KeyLookedUp], manifest: Manifest, rules: LookupRules) -> MoeKeys:
    keys = {answer.tokens: tuple(str(answer.key[name]) for name in KEY_COLUMNS) for answer in looked_up}
    is_assumed = len(keys) < len(rules.buckets)
    if is_assumed:
        keys = {tokens: assumed_key(each.call, tokens, manifest, rules) for tokens in rules.buckets}
    return MoeKeys(each.profile, each.call.role, keys, is_assumed, sum(each.layers.values()))


def _add_answers(
    lookups: Lookups, each: _DistinctCall, answers: Sequence[AiterAnswer] | None, manifest: Manifest, rules: LookupRules
) -> None:
    """`answers` is None if aiter's code was not run."""
    call = each.call
    looked_up = []
    for answer in answers or ():
        if isinstance(answer, CallFailed):
            lookups.unchecked.append(f"aiter's own answer to {call.function}: {answer.message}")
        elif isinstance(answer, KeyLookedUp):
            looked_up.append(answer)
    if call.is_moe:
        lookups.moe.append(_moe_keys(each, looked_up, manifest, rules))
        return
    if ".tuned_gemm." in call.function and answers is not None and not looked_up:
        lookups.unchecked.append("the keys of the bf16 GEMMs: this aiter looks them up in a way that is not known")
    layer = call.layer or call.site.trail[-1]
    count = sum(each.layers.values())
    for found in looked_up:
        if found.tokens <= _LARGEST_M:
            lookups.gemms.append(GemmLookup(each.profile, call.role, layer, found.table, found.key, found.found, count))


def lookups_of(runs: Sequence[DryRun], rules: LookupRules, runner: DryRunner) -> Lookups:
    lookups = Lookups()
    for run in runs:
        for each in _distinct_calls(run, lookups.unchecked):
            question = each.call.question
            answers = [answer for answer in run.all(AiterAnswer) if answer.question == question]
            _add_answers(lookups, each, answers if runner.runs_aiter else None, runner.manifest, rules)
    if not runner.runs_aiter and any(run.all(AiterCalled) for run in runs):
        lookups.unchecked.append(f"GEMM keys and the MoE keys' activation type: {runner.libraries.why_no_aiter}")
    lookups.unchecked = list(dict.fromkeys(lookups.unchecked))
    return lookups
