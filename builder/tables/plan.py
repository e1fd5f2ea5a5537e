"""From a recipe's tuned tables to the one that is baked. Builds, rebases and audits all come through here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from builder.patches.patched_tree import PatchedTree, apply_series
from builder.patches.series import load_series
from builder.recipe.manifest import TablePin
from builder.recipe.sources.inputs import Inputs
from builder.support.errors import Unavailable
from builder.tables.bake import Baked, LoadedTable, bake, load_table
from builder.tables.bake_others import OtherTables, asked_of, bake_others
from builder.tables.facts import AiterFacts, completed_from_record, flydsl_names
from builder.tables.image_aiter import Reached, image_aiter, is_the_bases
from builder.tables.lookup import untuned_keys
from builder.tables.merged_set import Asked, SetFacts, examine
from builder.tables.pinned_aiter import aiter_python_source, facts_from_files, pinned_facts
from builder.tables.rules import LookupRules
from builder.tables.table import Key, Table


class Surveyed(NamedTuple):
    """What a base's own aiter was found to be."""

    facts: Mapping[str, Any]
    commit: str | None


def patched_source(inputs: Inputs, name: str) -> PatchedTree:
    tree = inputs.tree(name)
    return apply_series(tree, load_series(inputs.manifest.series[name]).chosen(inputs.manifest.gpu, tree.version))


def patched_aiter(inputs: Inputs) -> PatchedTree | None:
    return patched_source(inputs, "aiter") if load_series(inputs.manifest.series["aiter"]).patches else None


def runnable_aiter(inputs: Inputs, *, stock: bool = False) -> PatchedTree | Unavailable:
    """The recipe's aiter with all of its Python, or why it cannot be had."""
    try:
        return (None if stock else patched_aiter(inputs)) or PatchedTree(aiter_python_source(inputs))
    except Unavailable as error:
        return error


def _learn_facts(
    inputs: Inputs, tables: Sequence[Table], aiter: PatchedTree | None, survey: Surveyed | None = None
) -> tuple[AiterFacts, list[str]]:
    names = flydsl_names(tables)
    obstacle = None
    unchecked = []
    manifest = inputs.manifest
    locked = inputs.lock.sources.get("aiter")
    commit = locked.commit if locked else None
    reached = image_aiter(inputs, aiter) if not survey and is_the_bases(inputs) else Reached(None)
    if survey:
        facts = AiterFacts.from_json("the base's aiter", survey.facts)
        facts = completed_from_record(facts, commit or survey.commit, names)
    elif reached.files:
        facts = facts_from_files(reached.files, names, manifest.compute_units, inputs.context, manifest.gpu)
        facts = completed_from_record(facts, commit, names)
        unchecked += [reached.obstacle] if reached.obstacle else []
    else:
        facts, obstacle = pinned_facts(inputs, names, aiter)
    if facts.not_checked:
        unchecked.append(f"{', '.join(facts.not_checked)}: {obstacle or 'this aiter is not understood'}")
    return facts, unchecked


def set_facts(
    inputs: Inputs, asked: Asked, aiter: PatchedTree | None, *, whole: bool = True
) -> tuple[SetFacts | None, list[str]]:
    """Of aiter's tables, without a survey; and what could not be checked."""
    files, obstacle = image_aiter(inputs, aiter)
    if files is None:
        return None, [f"aiter's GEMM tables and kernels: {obstacle}"]
    return examine(files, asked, inputs.context, whole=whole), [obstacle] if obstacle else []


def facts_for(inputs: Inputs, tables: Sequence[Table], *, stock: bool = False) -> tuple[AiterFacts, list[str]]:
    """What the recipe's aiter expects of these tables, and what could not be checked."""
    return _learn_facts(inputs, tables, None if stock else patched_aiter(inputs))


def lookup_rules_of(inputs: Inputs) -> LookupRules | None:
    """How the recipe's aiter looks rows up, or None. The lock comes first, since a GPU node may have no network."""
    surveyed = (inputs.lock.images["base"].survey or {}).get("moe")
    facts = AiterFacts.from_json("the base's aiter", surveyed) if surveyed else AiterFacts("")
    source = inputs.lock.sources.get("aiter")
    try:
        rules = completed_from_record(facts, source.commit if source else None, []).rules
        return rules or facts_for(inputs, [])[0].rules or pinned_facts(inputs, [], patched_aiter(inputs))[0].rules
    except Unavailable:
        return None


@dataclass(frozen=True)
class Planned:
    baked: Baked
    out_of_reach: list[str]  # each table that is left out, with the cause
    unknown: list[str]  # what could not be checked against aiter

    @property
    def unchecked(self) -> list[str]:
        return [*self.out_of_reach, *self.unknown]


def tables_in_reach(inputs: Inputs) -> tuple[list[LoadedTable], list[tuple[TablePin, Unavailable]]]:
    """The recipe's tables, and those that cannot be had."""
    tables = []
    out_of_reach = []
    for pin in inputs.manifest.tables:
        try:
            tables.append(load_table(pin, inputs.context))
        except Unavailable as error:
            out_of_reach.append((pin, error))
    return tables, out_of_reach


def bake_tables(
    inputs: Inputs, tables: Sequence[LoadedTable], aiter: PatchedTree | None, survey: Surveyed | None = None
) -> Planned:
    """Hold the MoE tables against the base's aiter if it was surveyed, else against the patched one, else the pin."""
    facts, unknown = _learn_facts(inputs, [loaded.table for loaded in tables], aiter, survey)
    return Planned(bake(tables, facts, inputs.manifest), [], unknown)


def planned_tables(inputs: Inputs, *, stock: bool = False) -> Planned:
    """The tables as they would be baked, without a build."""
    tables, out_of_reach = ([], []) if stock else tables_in_reach(inputs)
    planned = bake_tables(inputs, tables, None if stock else patched_aiter(inputs))
    return replace(planned, out_of_reach=[f"the table {pin.name}: {error.message}" for pin, error in out_of_reach])


def planned_others(inputs: Inputs, sglang: PatchedTree | None, aiter: PatchedTree | None = None) -> OtherTables:
    """The GEMM tables as they would be baked, and with `sglang` the Triton configs too."""
    tables = tables_in_reach(inputs)[0]
    facts = None
    unchecked: list[str] = []
    if (asked := asked_of(inputs.manifest, tables, None)).ours:
        facts, unchecked = set_facts(inputs, asked, aiter or patched_aiter(inputs), whole=False)
    baked = bake_others(tables, facts, inputs.manifest, sglang)
    return replace(baked, not_checked=[*unchecked, *baked.not_checked])


def keys_to_tune(baked: Baked, profiles: Sequence[str]) -> list[Key]:
    layouts = [layout for layout in baked.coverage if not profiles or layout.profile.name in profiles]
    return untuned_keys(layouts, baked.tuned.rules)
