"""The build's stage for the merged set of all tables, and for the recipe's tables that are not MoE tables."""

from collections import Counter
from dataclasses import replace

from builder.image.build.results import Build
from builder.image.contents.kind import Ingredients
from builder.image.survey import Survey
from builder.tables.aiter_files import files_in_source
from builder.tables.bake_others import OtherTables, asked_of, bake_others
from builder.tables.kinds import MOE
from builder.tables.merged_set import SetFacts, examine
from builder.tables.plan import set_facts
from builder.tune.results import problems_json


def _facts(made_of: Ingredients, build: Build, survey: Survey | None) -> tuple[SetFacts | None, list[str]]:
    inputs = made_of.inputs
    aiter = made_of.patched.get("aiter")
    if survey and survey.tables:
        return survey.tables, []
    if survey:
        is_early = "aiter" in survey.packages
        return None, ["the base's GEMM tables: the lock is from an earlier dayzero; run `dayzero lock`"] * is_early
    asked = asked_of(inputs.manifest, made_of.tables, made_of.patched["sglang"])
    if aiter and build.method == "source":  # it compiles every module, with our rows
        return examine(replace(files_in_source(aiter), prebuilt=()), asked, inputs.context), []
    return set_facts(inputs, asked, aiter) if aiter or asked.ours else (None, [])


def other_tables_stage(made_of: Ingredients, build: Build, survey: Survey | None) -> OtherTables:
    facts, unchecked = _facts(made_of, build, survey)
    baked = bake_others(made_of.tables, facts, made_of.inputs.manifest, made_of.patched["sglang"])
    unchecked += baked.not_checked
    rows: Counter[str] = Counter()
    for file in baked.files.values():
        rows[file.kind] += len(file.rows)
    warnings = facts.sglang_lines() if facts else []
    build.facts["tables"] = {
        "rows": dict(rows),
        "left_out": problems_json(baked.left_out),
        "warnings": warnings,
        "not_checked": unchecked,
    }
    notes = [f"left out: {count} rows ({kind})" for kind, count in Counter(p.kind for p in baked.left_out).items()]
    notes += [*warnings, *(f"not checked: {line}" for line in unchecked)]
    said = [f"{count} rows of {kind} baked" for kind, count in rows.items()]
    said += [f"aiter's own {facts.rows} rows merge"] if facts else []
    if said or notes or any(loaded.table.kind != MOE for loaded in made_of.tables):
        build.add("tables", "warning" if warnings or unchecked else "ok", "; ".join(said) or "no row baked", *notes)
    return baked
