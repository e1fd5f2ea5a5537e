"""`dayzero tables check` and `merge`."""

import os
from collections.abc import Sequence
from pathlib import Path

from builder.recipe.manifest import TablePin
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.opened_recipe import Recipe
from builder.support.errors import BadInput
from builder.tables.bake import LoadedTable, load_table
from builder.tables.bake_others import asked_of, kinds_among
from builder.tables.checks import duplicate_problems
from builder.tables.judges import RowJudge
from builder.tables.judging import Judges
from builder.tables.kinds import MOE, TRITON
from builder.tables.merge import merge_judged
from builder.tables.plan import patched_aiter, patched_source, set_facts
from builder.tables.table import Problem, Row
from builder.tables.triton_configs import without_device
from builder.tune.moe import Files, inputs_for, write_merged
from builder.tune.results import TableCheck, TableMerge


def _loaded(files: Files, kind: str | None, inputs: Inputs) -> list[LoadedTable]:
    pins = (TablePin(str(name), Path(name), kind=kind) for name in dict.fromkeys(files))
    return [load_table(pin, inputs.context) for pin in pins]


def _judge_kind(tables: Sequence[LoadedTable], judge: RowJudge, found: TableCheck) -> None:
    """What a recipe leaves out on purpose is only a warning."""
    kept: list[Row] = []
    for pin, table in tables:
        found.problems.extend([*table.problems, *judge.of_header(table)])
        for row in (row for row in table.rows if row.tag not in pin.drop_tags):
            problems = list(judge.of_row(row))
            doubts = list(judge.doubts(row))
            holder = judge.holder(row)
            is_dropped = any(problem.kind in pin.drop_rows for problem in (*problems, *doubts))
            if holder and os.path.basename(holder) != os.path.basename(row.table):
                words = f"duplicate of a key in upstream's own {holder}, whose row stays"
                problems += [row.problem("duplicate", words)] * (not problems)
                is_dropped = is_dropped or "duplicate" in pin.drop_rows
            (found.warnings if is_dropped else found.problems).extend(problems)
            found.warnings.extend(doubts)
            kept += [row] * (not is_dropped and not any(problem.kind == "other-gpu" for problem in problems))
    tolerant = {table.name for pin, table in tables if "duplicate" in pin.drop_rows}
    for problem in duplicate_problems(kept, judge.identity):
        (found.warnings if problem.table in tolerant else found.problems).append(problem)


def _judge_the_set(inputs: Inputs, found: TableCheck) -> str:
    asked = asked_of(inputs.manifest, [], patched_source(inputs, "sglang"))
    facts, unchecked = set_facts(inputs, asked, patched_aiter(inputs))
    found.not_checked.extend([*unchecked, *(facts.not_checked if facts else ())])
    found.problems.extend(facts.problems if facts else ())
    found.warnings.extend(facts.of_sglang if facts else ())
    return facts.origin if facts else ""


def tables_check(
    recipe: Recipe, tables: Files = (), *, kind: str | None = None, gpu: str | None = None, aiter: str | None = None
) -> TableCheck:
    """Check these tables against the recipe's sources; or else its own, with the whole set that aiter will merge."""
    inputs = inputs_for(recipe, gpu, aiter)
    loaded = _loaded(tables, kind, inputs) or [load_table(pin, inputs.context) for pin in inputs.manifest.tables]
    read = [each.table for each in loaded]
    judges = Judges(inputs, read, rebuilding=[each.table for each in loaded if each.pin.rebuild])
    found = TableCheck(0, [], [], [], "")
    for each in kinds_among(loaded):
        _judge_kind([one for one in loaded if one.table.kind.name == each.name], judges.of(each), found)
    order = {table.name: place for place, table in enumerate(read)}

    def in_order(problem: Problem) -> tuple[int, int]:
        return order[problem.table], problem.line

    found.problems.sort(key=in_order)
    origins = [*judges.origins, *([] if tables else [_judge_the_set(inputs, found)])]
    unchecked = [*judges.not_checked, *found.not_checked]
    if any(not name.startswith("flydsl_") for t in read if t.kind == MOE for row in t.rows for name in row.kernels):
        unchecked.append("names of MoE kernels in CK and assembly, which aiter generates as it compiles")
    rows = sum(table.row_count for table in read)
    against = " and ".join(dict.fromkeys(filter(None, origins)))
    return TableCheck(rows, found.problems, found.warnings, list(dict.fromkeys(unchecked)), against)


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
    inputs = inputs_for(recipe, gpu, aiter)
    loaded = _loaded(tables, kind, inputs)
    read = [each.table for each in loaded]
    kinds = kinds_among(loaded)
    if len(kinds) != 1:
        raise BadInput(
            "a merge takes tables of one kind",
            details=[f"{table.name}: {table.kind.name}" for table in read],
            hint="merge each kind by itself",
        )
    if kinds[0] == TRITON:
        places = {(without_device(row.cells["config"]), row.cells["folder"]) for table in read for row in table.rows}
        if len({shape for shape, _ in places}) > 1 or len({folder for _, folder in places if folder}) > 1:
            raise BadInput("these configs are for different shapes or Tritons", hint="sglang reads a file for each")
    judges = Judges(inputs, read, needs_built=False)
    merged = merge_judged(read, judges.of(kinds[0]), inputs.manifest.gpu)
    return write_merged(merged, Path(out), judges.not_checked, "tables")
