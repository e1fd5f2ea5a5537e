"""The build's stage for tuned tables of every kind, and for the set that aiter merges them into."""

from collections import Counter
from dataclasses import replace

from builder.image.build.results import Build, Status
from builder.image.contents.kind import BakedTables, BuildInputs
from builder.image.survey import Survey
from builder.support.json_records import as_json
from builder.support.shorten import counted
from builder.tables.aiter_files import files_in_source
from builder.tables.bake import refuse_unusable_set
from builder.tables.kinds import MOE
from builder.tables.loading import set_query_for
from builder.tables.merged_set import SetFacts, check_merged_set
from builder.tables.recipe_aiter import SurveyedAiter, set_facts
from builder.tables.recipe_checkers import KnownSources
from builder.tables.recipe_tables import RecipeTables

_WHY_LEFT_OUT = {
    "tagged": "by tag",
    "unknown-kernel": "name kernels that this aiter lacks",
    "in-aiter": "have keys that aiter's own tables hold",
}


def _merged_set(build_inputs: BuildInputs, build: Build, survey: Survey | None) -> tuple[SetFacts | None, list[str]]:
    """What is known of the whole set, and what could not be checked."""
    inputs = build_inputs.inputs
    aiter = build_inputs.patched.get("aiter")
    if survey and survey.tables:
        return survey.tables, []
    if survey and "aiter" in survey.packages:
        return None, ["the base's GEMM tables: the lock is from an earlier dayzero; run `dayzero lock`"]
    if survey:
        return None, []
    query = set_query_for(inputs.manifest, build_inputs.tables, build_inputs.patched["sglang"])
    if aiter and build.method == "source":  # it compiles every module, with our rows
        return check_merged_set(replace(files_in_source(aiter), prebuilt=()), query, inputs.context), []
    if aiter or query.ours:
        return set_facts(inputs, query, aiter)
    return None, []


def bake_tables(
    build_inputs: BuildInputs, build: Build, survey: Survey | None, *, has_every_input: bool
) -> BakedTables:
    """The recipe's requirements can be judged only if no input is missing."""
    surveyed = None
    if build_inputs.tables and survey and survey.moe:
        surveyed = SurveyedAiter(survey.moe, survey.packages["aiter"].commit)
    patched = {"sglang": build_inputs.patched["sglang"], "aiter": build_inputs.patched.get("aiter")}
    facts, unchecked = _merged_set(build_inputs, build, survey)
    tables = RecipeTables(build_inputs.inputs, build_inputs.tables, KnownSources(patched, surveyed, (facts, unchecked)))

    _report_moe(build, tables)
    # With no table of ours, only aiter's own can meet a requirement; with none of those either, nothing is fetched.
    has_requirements = has_every_input and any(build.manifest.required_tokens.values())
    if has_requirements:
        tables.require_moe_coverage()
    refuse_unusable_set(facts)
    _report_other_kinds(build, tables, facts, unchecked)
    rules = tables.checkers.moe_facts.rules if build_inputs.tables or has_requirements else None
    return BakedTables(tables.files(tables.kinds), facts, rules)


def _report_moe(build: Build, tables: RecipeTables) -> None:
    count = sum(loaded.table.kind == MOE for loaded in tables.tables)
    if not count:
        build.facts["moe"] = None
        if any(pin.kind == MOE.name for pin in build.manifest.tables):
            build.add("moe", "missing", "no table baked: tuned shapes fall to aiter's slow heuristic")
        else:
            build.add("moe", "ok", "no table baked")
        return
    baked = tables.baked(MOE)
    facts = tables.checkers.moe_facts
    details = [
        f"left out: {rows} rows {_WHY_LEFT_OUT.get(cause, f'({cause})')}"
        for cause, rows in baked.left_out_counts.items()
    ]
    routine = []
    for layout in tables.moe_coverage:
        tokens = ", ".join(map(str, layout.untuned)) or "none"
        routine.append(f"{layout.profile.name} ({layout.profile.layout}) untuned token buckets: {tokens}")
    if facts.origin:
        routine.append(f"checked against {facts.origin}")
    if facts.not_checked:
        details.append(f"not checked: {', '.join(facts.not_checked)}")
    is_clean = not facts.not_checked and "in-aiter" not in baked.left_out_counts
    summary = f"{len(baked.rows)} rows baked from {counted(count, 'table')}"
    build.add("moe", "ok" if is_clean else "warning", summary, *details, routine=routine)
    build.facts["moe"] = {
        "rows": len(baked.rows),
        "left_out": [{"table": p.table, "line": p.line, "kind": p.kind, "message": p.message} for p in baked.left_out],
        "untuned": {layout.profile.name: layout.untuned for layout in tables.moe_coverage},
        "not_checked": facts.not_checked,
    }


def _report_other_kinds(build: Build, tables: RecipeTables, facts: SetFacts | None, unchecked: list[str]) -> None:
    kinds = [kind for kind in tables.kinds if kind != MOE]
    rows = {kind.name: count for kind in kinds if (count := len(tables.baked(kind).rows))}
    left_out = [problem for kind in kinds for problem in tables.baked(kind).left_out]
    warnings = facts.sglang_lines() if facts else []
    not_checked = list(dict.fromkeys([*unchecked, *(facts.not_checked if facts else ()), *tables.not_checked(kinds)]))
    build.facts["tables"] = {
        "rows": rows,
        "left_out": as_json(left_out),
        "warnings": warnings,
        "not_checked": not_checked,
    }
    details = [f"left out: {count} rows ({cause})" for cause, count in Counter(p.kind for p in left_out).items()]
    details += warnings
    details += [f"not checked: {line}" for line in not_checked]
    summaries = [f"{count} rows of {name} baked" for name, count in rows.items()]
    if facts:
        summaries.append(f"aiter's own {facts.rows} rows merge")
    if summaries or details or kinds:
        status: Status = "warning" if warnings or not_checked else "ok"
        build.add("tables", status, "; ".join(summaries) or "no row baked", *details)
