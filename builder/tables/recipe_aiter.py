"""Learning what the recipe's aiter expects of tables: from the base, the pinned source or our record."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from builder.patches.patched_tree import PatchedTree
from builder.patches.series_inputs import patched_aiter
from builder.recipe.sources.inputs import Inputs
from builder.support.errors import Unavailable
from builder.tables.facts import AiterFacts, completed_from_record, flydsl_names
from builder.tables.image_aiter import AiterInReach, image_aiter, is_the_bases
from builder.tables.merged_set import SetFacts, SetQuery, check_merged_set
from builder.tables.pinned_aiter import aiter_python_source, facts_from_files, pinned_facts
from builder.tables.rules import LookupRules
from builder.tables.table import Table


class SurveyedAiter(NamedTuple):
    """What a base's own aiter was found to be."""

    facts: Mapping[str, Any]
    commit: str | None


def runnable_aiter(inputs: Inputs, *, stock: bool = False) -> PatchedTree | Unavailable:
    """The recipe's aiter with all of its Python, or why it cannot be had."""
    try:
        return (None if stock else patched_aiter(inputs)) or PatchedTree(aiter_python_source(inputs))
    except Unavailable as error:
        return error


def learn_moe_facts(
    inputs: Inputs, tables: Sequence[Table], aiter: PatchedTree | None, survey: SurveyedAiter | None = None
) -> tuple[AiterFacts, list[str]]:
    names = flydsl_names(tables)
    obstacle = None
    unchecked = []
    manifest = inputs.manifest
    locked = inputs.lock.sources.get("aiter")
    commit = locked.commit if locked else None
    reached = image_aiter(inputs, aiter) if not survey and is_the_bases(inputs) else AiterInReach(None)
    if survey:
        facts = AiterFacts.from_json("the base's aiter", survey.facts)
        facts = completed_from_record(facts, commit or survey.commit, names)
    elif reached.files:
        facts = facts_from_files(reached.files, names, manifest.compute_units, inputs.context, manifest.gpu)
        facts = completed_from_record(facts, commit, names)
        if reached.obstacle:
            unchecked.append(reached.obstacle)
    else:
        facts, obstacle = pinned_facts(inputs, names, aiter)
    if facts.not_checked:
        unchecked.append(f"{', '.join(facts.not_checked)}: {obstacle or 'this aiter is not understood'}")
    return facts, unchecked


def set_facts(
    inputs: Inputs, asked: SetQuery, aiter: PatchedTree | None, *, whole: bool = True
) -> tuple[SetFacts | None, list[str]]:
    """Of aiter's tables, without a survey; and what could not be checked."""
    files, obstacle = image_aiter(inputs, aiter)
    if files is None:
        return None, [f"aiter's GEMM tables and kernels: {obstacle}"]
    return check_merged_set(files, asked, inputs.context, whole=whole), [obstacle] if obstacle else []


def lookup_rules_of(inputs: Inputs) -> LookupRules | None:
    """How the recipe's aiter looks rows up, or None. The lock comes first, since a GPU node may have no network."""
    surveyed = (inputs.lock.images["base"].survey or {}).get("moe")
    facts = AiterFacts.from_json("the base's aiter", surveyed) if surveyed else AiterFacts("")
    source = inputs.lock.sources.get("aiter")
    try:
        rules = completed_from_record(facts, source.commit if source else None, []).rules
        if rules:
            return rules
        aiter = patched_aiter(inputs)
        return learn_moe_facts(inputs, [], aiter)[0].rules or pinned_facts(inputs, [], aiter)[0].rules
    except Unavailable:
        return None
