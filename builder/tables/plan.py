"""From a recipe's tuned tables to the one that is baked. Builds, rebases and audits all come through here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from builder.errors import Unavailable
from builder.patching.patched_tree import PatchedTree, apply_series
from builder.patching.series import load_series
from builder.recipe.manifest import TablePin
from builder.sources.inputs import Inputs
from builder.tables.bake import Baked, LoadedTable, bake, load_table
from builder.tables.facts import AiterFacts, completed_from_record, flydsl_names
from builder.tables.lookup import untuned_keys
from builder.tables.pinned_aiter import aiter_python_source, pinned_facts
from builder.tables.rules import LookupRules
from builder.tables.table import Key, Table


class Surveyed(NamedTuple):
    """What a base's own aiter was found to be."""

    facts: Mapping[str, Any]
    commit: str | None


def _patched_aiter(inputs: Inputs) -> PatchedTree | None:
    series = load_series(inputs.manifest.series["aiter"])
    if not series.patches:
        return None
    tree = inputs.tree("aiter")
    return apply_series(tree, series.chosen(inputs.manifest.gpu, tree.version))


def runnable_aiter(inputs: Inputs, *, stock: bool = False) -> PatchedTree | Unavailable:
    """The recipe's aiter with all of its Python, or why it cannot be had."""
    try:
        return (None if stock else _patched_aiter(inputs)) or PatchedTree(aiter_python_source(inputs))
    except Unavailable as error:
        return error


def _learn_facts(
    inputs: Inputs, tables: Sequence[Table], aiter: PatchedTree | None, survey: Surveyed | None = None
) -> tuple[AiterFacts, list[str]]:
    names, obstacle = flydsl_names(tables), None
    if survey:
        locked = inputs.lock.sources.get("aiter")
        commit = (locked and locked.commit) or survey.commit
        facts = completed_from_record(AiterFacts.from_json("the base's aiter", survey.facts), commit, names)
    else:
        facts, obstacle = pinned_facts(inputs, names, aiter)
    if not facts.not_checked:
        return facts, []
    return facts, [f"{', '.join(facts.not_checked)}: {obstacle or 'this aiter is not understood'}"]


def facts_for(inputs: Inputs, tables: Sequence[Table], *, stock: bool = False) -> tuple[AiterFacts, list[str]]:
    """What the recipe's aiter expects of these tables, and what could not be checked."""
    return _learn_facts(inputs, tables, None if stock else _patched_aiter(inputs))


def lookup_rules_of(inputs: Inputs) -> LookupRules | None:
    """How the recipe's aiter looks rows up, or None. The lock comes first, since a GPU node may have no network."""
    surveyed = (inputs.lock.images["base"].survey or {}).get("moe")
    facts = AiterFacts.from_json("the base's aiter", surveyed) if surveyed else AiterFacts("")
    source = inputs.lock.sources.get("aiter")
    try:
        return (
            completed_from_record(facts, source.commit if source else None, []).rules or facts_for(inputs, [])[0].rules
        )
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
    tables, out_of_reach = [], []
    for pin in inputs.manifest.tables:
        try:
            tables.append(load_table(pin, inputs.context))
        except Unavailable as error:
            out_of_reach.append((pin, error))
    return tables, out_of_reach


def bake_tables(
    inputs: Inputs, tables: Sequence[LoadedTable], aiter: PatchedTree | None, survey: Surveyed | None = None
) -> Planned:
    """Hold the tables against the base's aiter if it was surveyed, else against the patched one, else the pin."""
    facts, unknown = _learn_facts(inputs, [loaded.table for loaded in tables], aiter, survey)
    return Planned(bake(tables, facts, inputs.manifest), [], unknown)


def planned_tables(inputs: Inputs, *, stock: bool = False) -> Planned:
    """The tables as they would be baked, without a build."""
    tables, out_of_reach = ([], []) if stock else tables_in_reach(inputs)
    planned = bake_tables(inputs, tables, None if stock else _patched_aiter(inputs))
    return replace(planned, out_of_reach=[f"the table {pin.name}: {error.message}" for pin, error in out_of_reach])


def keys_to_tune(baked: Baked, profiles: Sequence[str]) -> list[Key]:
    layouts = [layout for layout in baked.coverage if not profiles or layout.profile.name in profiles]
    return untuned_keys(layouts, baked.tuned.rules)
