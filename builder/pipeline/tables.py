"""A recipe's tuned tables as they would be baked, without building."""

from collections.abc import Sequence
from dataclasses import dataclass

from builder.errors import Unavailable
from builder.moe.baking import Baked, bake, load_table
from builder.moe.facts import AiterFacts, completed_from_record, flydsl_names
from builder.moe.lookup import untuned_keys
from builder.moe.pinned_aiter import pinned_facts
from builder.moe.rules import LookupRules
from builder.moe.table import Key, Table
from builder.patching.applying import apply_series
from builder.patching.series import load_series
from builder.sources.inputs import Inputs


def facts_for(inputs: Inputs, tables: Sequence[Table], *, stock: bool = False) -> tuple[AiterFacts, list[str]]:
    """What the recipe's aiter expects of these tables, and what could not be checked."""
    manifest, patched = inputs.manifest, None
    if not stock and (series := load_series(manifest.series["aiter"])).patches:
        tree = inputs.tree("aiter")
        patched = apply_series(tree, series.chosen(manifest.gpu, tree.version))
    facts, obstacle = pinned_facts(inputs, flydsl_names(tables), patched)
    unchecked = (
        [f"{', '.join(facts.not_checked)}: {obstacle or 'this aiter is not understood'}"] if facts.not_checked else []
    )
    return facts, unchecked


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


def planned_tables(inputs: Inputs, *, stock: bool = False) -> Planned:
    tables, out_of_reach = [], []
    for pin in () if stock else inputs.manifest.tables:
        try:
            tables.append(load_table(pin, inputs.context))
        except Unavailable as error:
            out_of_reach.append(f"the table {pin.name}: {error.message}")
    facts, unknown = facts_for(inputs, [loaded.table for loaded in tables], stock=stock)
    return Planned(bake(tables, facts, inputs.manifest), out_of_reach, unknown)


def keys_to_tune(baked: Baked, profiles: Sequence[str]) -> list[Key]:
    layouts = [layout for layout in baked.coverage if not profiles or layout.profile.name in profiles]
    return untuned_keys(layouts, baked.tuned.rules)
