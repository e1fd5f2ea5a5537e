"""The shapes that a recipe's servers look up: from a dry run, or from a server's log."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from builder.audit.architectures import module_of
from builder.audit.shapes import for_model
from builder.dryrun.lookups import Lookups, disagreements, lookups_of
from builder.dryrun.model_files import model_files
from builder.dryrun.recipe_runner import runner_for
from builder.dryrun.record import DryRun
from builder.dryrun.runner import DryRunner, choose_interpreter
from builder.dryrun.simulator.events import PassRun
from builder.patches.patched_tree import PatchedTree
from builder.recipe.manifest import Manifest
from builder.recipe.sources.checkpoint import load_checkpoint
from builder.recipe.sources.inputs import Inputs
from builder.runners.server.profile import Profile
from builder.support.errors import BadInput, Unavailable
from builder.support.files import text_lines
from builder.tables.kinds import MOE, TRITON, TableKind, with_key_in
from builder.tables.logs import config_miss_in, gemm_miss_in, lookups_in
from builder.tables.lookup import lookup_key
from builder.tables.rules import LookupRules
from builder.tables.table import Key
from builder.tables.tuned_set import TunedSet, gemm_key


class Shape(NamedTuple):
    """One layer's lookups, at each batch size."""

    kind: TableKind
    profile: Profile
    role: str  # target or draft
    layer: str
    keys: Mapping[int, Key]  # a Triton config has one, for all sizes, under 0
    calls: int = 1  # in one step of the server
    largest_batch: int | None = None


@dataclass
class Shapes:
    origin: str
    found: list[Shape] = field(default_factory=list)
    disagreements: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)


class LoggedLookups(NamedTuple):
    misses: Mapping[str, Counter[Key]]  # by the kind's name, the lines for each key
    kinds: Mapping[str, TableKind]
    hits: int


def _declared(manifest: Manifest, profiles: Sequence[Profile], rules: LookupRules) -> Iterator[Shape]:
    if shape := manifest.moe_shape:
        for profile in profiles:
            keys = {
                n: lookup_key(shape, profile, manifest.gpu, manifest.compute_units, n, rules) for n in rules.buckets
            }
            yield Shape(MOE, profile, "target", "experts", keys)


def _recorded(run: DryRun, lookups: Lookups, tuned: TunedSet, not_checked: list[str]) -> Iterator[Shape]:
    profile = run.profile
    chunk = run.settings.get("chunked_prefill_size") or 0
    largest = chunk * profile.dp if chunk > 0 else None
    steps = profile.speculation.steps if profile.speculation else 1

    def shape(kind: TableKind, role: str, layer: str, keys: Mapping[int, Key], layers: int) -> Shape:
        return Shape(kind, profile, role, layer, keys, layers * (steps if role == "draft" else 1), largest)

    for moe in (moe for moe in lookups.moe if moe.profile == profile.name):
        yield shape(MOE, moe.role, "experts", moe.keys, moe.layers)
    gemms: dict[tuple[str, ...], Shape] = {}
    for each in (each for each in lookups.gemms if each.profile == profile.name):
        if (kind := tuned.gemm_kind(each.table)) is None:
            not_checked.append(f"{each.table}: dayzero does not know this kind of table")
            continue
        key = gemm_key(kind, each.key)
        about = (kind.name, each.role, each.layer, *kind.key_of({**kind.cells_of(key), "M": ""}))
        known = gemms.get(about) or shape(kind, each.role, each.layer, {}, each.layers)
        gemms[about] = known._replace(keys={**known.keys, int(each.key["M"]): key})
    yield from gemms.values()
    for role, file in dict.fromkeys((event.role, event.file) for event in run.triton_configs):
        yield shape(TRITON, role, "experts", {0: (file, "")}, 1)


def model_here(inputs: Inputs, model_path: str | None) -> str:
    """For a dry run on this machine, of a model whose folder may be only on the GPU node."""
    for model in filter(None, (model_path, inputs.manifest.model)):
        if Path(model).expanduser().exists() or not model.startswith(("/", "~")):
            return model
        inputs.context.progress.say(f"{model} is not on this machine, so it cannot be dry-run")
    raise Unavailable(f"{inputs.manifest.model} is not on this machine", hint="name its hub id or a copy of its config")


def _dry_run(
    inputs: Inputs, sglang: PatchedTree, tuned: TunedSet, profiles: Sequence[Profile], model: str, python: str | None
) -> Shapes:
    manifest = inputs.manifest
    context = inputs.context
    left_out: list[str] = []
    checkpoint = load_checkpoint(model, context)
    if module_of(sglang, checkpoint.architecture) is None:
        raise Unavailable(f"sglang {sglang.tree.label} has no {checkpoint.architecture}", hint="see: dayzero audit")
    place = choose_interpreter(sglang, context, python)
    runner = runner_for(inputs, sglang, place, left_out, tuned)
    runs = runner.run_all(model_files(checkpoint, context), for_model(profiles, checkpoint))
    if not any(run.all(PassRun) for run in runs):
        raise Unavailable(f"no server of {manifest.name} got as far as a layer", hint=f"see: dayzero audit {model}")
    shapes = shapes_of_runs(runs, tuned, runner)
    shapes.not_checked[:0] = left_out
    return shapes


def shapes_of_runs(runs: Sequence[DryRun], tuned: TunedSet, runner: DryRunner) -> Shapes:
    shapes = Shapes("the dry run")
    shapes.not_checked += [f"{run.profile.name}: its server did not start" for run in runs if not run.has_started]
    lookups = lookups_of(runs, tuned.moe.rules, runner)
    shapes.found = [shape for run in runs for shape in _recorded(run, lookups, tuned, shapes.not_checked)]
    shapes.disagreements = disagreements(runner.manifest, lookups.moe, tuned.moe.rules)
    shapes.not_checked += lookups.unchecked
    return shapes


def shapes_of(
    inputs: Inputs,
    sglang: PatchedTree,
    tuned: TunedSet,
    profiles: Sequence[Profile],
    model: str | None,
    python: str | None,
) -> Shapes:
    """Where there can be no dry run, [moe.shape] gives what it can, and the rest is named as not checked."""
    if not profiles:
        raise BadInput(f"{inputs.manifest.path} has no profile for a GPU", hint="add one under [profiles]")
    try:
        return _dry_run(inputs, sglang, tuned, profiles, model_here(inputs, model), python)
    except Unavailable as error:
        if inputs.manifest.moe_shape is None:
            raise
        cause = f"the draft's, the GEMMs' and Triton's shapes, which need a dry run: {error.message}"
        return Shapes("[moe.shape]", list(_declared(inputs.manifest, profiles, tuned.moe.rules)), [], [cause])


def logged_lookups(log: Path, compute_units: int) -> LoggedLookups:
    moe_misses, hits, unread = lookups_in(text_lines(log))
    misses: dict[str, Counter[Key]] = {MOE.name: moe_misses}
    kinds = {MOE.name: MOE, TRITON.name: TRITON}
    for line in text_lines(log):
        if (config := config_miss_in(line)) and not config.endswith("_down.json"):
            misses.setdefault(TRITON.name, Counter())[config, ""] += 1
        elif "not found tuned config" in line:
            kind, cells = gemm_miss_in(line) or (None, {})
            try:
                kind = kinds.setdefault(kind.name, with_key_in(kind, cells)) if kind else None
                key = gemm_key(kind, {**cells, "cu_num": compute_units}) if kind else None
            except (KeyError, ValueError):
                key = None
            if kind and key:
                misses.setdefault(kind.name, Counter())[key] += 1
            else:
                unread += 1
    if unread or not (hits or any(misses.values())):
        cause = f"{unread} lookups in a form that is not understood" if unread else "no lookup, so it shows nothing"
        raise BadInput(f"{log} holds {cause}", hint="give the whole log of a server that ran requests")
    return LoggedLookups({name: keys for name, keys in misses.items() if keys}, kinds, len(hits))


def shapes_in(logged: LoggedLookups, profiles: Sequence[Profile]) -> Shapes:
    """A GEMM's M is rounded up to a power of two, whose row serves every length below it."""
    shapes = Shapes("the log")
    for name, keys in logged.misses.items():
        kind = logged.kinds[name]
        for key in keys:
            size = int(kind.cells_of(key)[kind.batch_column] or 0)
            if kind.is_gemm and "B" not in kind.key_columns:
                size = 1 << max(size - 1, 0).bit_length()
                key = kind.key_of({**kind.cells_of(key), "M": str(size)})
            # A log does not name its profile, and only Triton's tuner needs one.
            for profile in profiles if kind == TRITON else [Profile("log")]:
                shapes.found.append(Shape(kind, profile, "target", "", {size: key}))
    return shapes
