"""`dayzero tables check` and `merge`."""

import os
from collections.abc import Sequence
from pathlib import Path

from builder.patches.series_inputs import patched_aiter, patched_source
from builder.recipe.manifest import TablePin
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.opened_recipe import Recipe
from builder.support.errors import BadInput, CheckFailed
from builder.support.files import write_atomic
from builder.tables.checkers import RowChecker
from builder.tables.checks import duplicate_problems
from builder.tables.kinds import MOE, TRITON
from builder.tables.loading import LoadedTable, kinds_among, load_table, set_query_for
from builder.tables.merge import merge_tables
from builder.tables.recipe_aiter import set_facts
from builder.tables.recipe_checkers import RecipeCheckers
from builder.tables.table import Problem, Row, Table
from builder.tables.triton_configs import without_device
from builder.tune.results import TableCheck, TableMerge, problem_lines

Files = Sequence[str | Path]


def _inputs_for(recipe: Recipe, gpu: str | None, aiter: str | None) -> Inputs:
    inputs = recipe.at(aiter=aiter)
    return inputs.with_manifest(inputs.manifest.on_gpu(gpu)) if gpu else inputs


def _load(files: Files, kind: str | None, inputs: Inputs) -> list[LoadedTable]:
    """These files, or else the recipe's tables of that kind."""
    if files:
        pins = (TablePin(str(name), Path(name), kind=kind) for name in dict.fromkeys(files))
        return [load_table(pin, inputs.context) for pin in pins]
    own = (load_table(pin, inputs.context) for pin in inputs.manifest.tables)
    return [loaded for loaded in own if kind in (None, loaded.table.kind.name)]


def check_rows(tables: Sequence[LoadedTable], checker: RowChecker) -> tuple[list[Problem], list[Problem]]:
    """The problems and the warnings of tables of one kind. What a recipe leaves out on purpose is only a warning."""
    problems: list[Problem] = []
    warnings: list[Problem] = []
    kept: list[Row] = []
    for pin, table in tables:
        problems += [*table.problems, *checker.header_problems(table)]
        for row in table.rows:
            if row.tag in pin.drop_tags:
                continue
            found = list(checker.problems_of(row))
            harmless = list(checker.warnings(row))
            is_dropped = any(problem.kind in pin.drop_rows for problem in (*found, *harmless))
            theirs = checker.upstream_table(row)
            if theirs and os.path.basename(theirs) != os.path.basename(row.table):
                is_dropped = is_dropped or "duplicate" in pin.drop_rows
                message = f"duplicate of a key in upstream's own {theirs}, whose row stays"
                found = found or [row.problem("duplicate", message)]
            (warnings if is_dropped else problems).extend(found)
            warnings += harmless
            if not is_dropped and not any(problem.kind == "other-gpu" for problem in found):
                kept.append(row)
    may_repeat = {table.name for pin, table in tables if "duplicate" in pin.drop_rows}
    for problem in duplicate_problems(kept, checker.identity):
        (warnings if problem.table in may_repeat else problems).append(problem)
    return problems, warnings


def _has_generated_kernels(tables: Sequence[Table]) -> bool:
    names = (name for table in tables if table.kind == MOE for row in table.rows for name in row.kernels)
    return any(not name.startswith("flydsl_") for name in names)


def tables_check(
    recipe: Recipe, tables: Files = (), *, kind: str | None = None, gpu: str | None = None, aiter: str | None = None
) -> TableCheck:
    """Check these tables against the recipe's sources; or else its own, with the whole set that aiter will merge."""
    inputs = _inputs_for(recipe, gpu, aiter)
    loaded = _load(tables, kind, inputs)
    read = [each.table for each in loaded]
    checkers = RecipeCheckers(inputs, read, rebuilding=[each.table for each in loaded if each.pin.rebuild])
    problems: list[Problem] = []
    warnings: list[Problem] = []
    not_checked: list[str] = []
    origins: list[str] = []
    for each in kinds_among(loaded):
        found, harmless = check_rows([one for one in loaded if one.table.kind.name == each.name], checkers.of(each))
        problems += found
        warnings += harmless
        not_checked += checkers.not_checked(each)
        origins.append(checkers.origin(each))
    order = {table.name: place for place, table in enumerate(read)}
    problems.sort(key=lambda problem: (order[problem.table], problem.line))

    if not tables and kind != MOE.name:
        query = set_query_for(inputs.manifest, [], patched_source(inputs, "sglang"))
        facts, unchecked = set_facts(inputs, query, patched_aiter(inputs))
        not_checked += unchecked
        if facts:
            problems += facts.problems
            warnings += facts.of_sglang
            not_checked += facts.not_checked
            origins.append(facts.origin)
    if _has_generated_kernels(read):
        not_checked.append("names of MoE kernels in CK and assembly, which aiter generates as it compiles")
    rows = sum(table.row_count for table in read)
    against = " and ".join(dict.fromkeys(filter(None, origins)))
    return TableCheck(rows, problems, warnings, list(dict.fromkeys(not_checked)), against)


def _require_one_config(tables: Sequence[Table]) -> None:
    rows = [row for table in tables for row in table.rows]
    shapes = {without_device(row.cells["config"]) for row in rows}
    folders = {row.cells["folder"] for row in rows if row.cells["folder"]}
    if len(shapes) > 1 or len(folders) > 1:
        raise BadInput("these configs are for different shapes or Tritons", hint="sglang reads a file for each")


def tables_merge(
    recipe: Recipe,
    tables: Files,
    out: str | Path,
    *,
    kind: str | None = None,
    gpu: str | None = None,
    aiter: str | None = None,
) -> TableMerge:
    """Write the fastest valid row for each key. The tables are of one kind."""
    inputs = _inputs_for(recipe, gpu, aiter)
    loaded = _load(tables, kind, inputs)
    read = [each.table for each in loaded]
    kinds = kinds_among(loaded)
    if len(kinds) != 1:
        raise BadInput(
            "a merge takes tables of one kind",
            details=[f"{table.name}: {table.kind.name}" for table in read],
            hint="merge each kind by itself",
        )
    if kinds[0] == TRITON:
        _require_one_config(read)
    checkers = RecipeCheckers(inputs, read, needs_built=False)
    merged = merge_tables(read, checkers.of(kinds[0]), inputs.manifest.gpu)
    file = Path(out)
    if lost := [str(problem) for problem in merged.rejected if file.exists() and file.samefile(problem.table)]:
        raise BadInput(f"writing to {file} would lose rows of it", details=lost[:10], hint="name a new file with -o")
    if not merged.rows:
        raise CheckFailed(
            "no row is valid, so nothing was written",
            details=problem_lines(merged.rejected),
            hint="see: dayzero tables check",
        )
    write_atomic(file, merged.csv)
    return TableMerge(len(merged.rows), file, merged.rejected, checkers.not_checked(kinds[0]))
