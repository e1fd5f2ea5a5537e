"""`dayzero moe check`, `merge`, `coverage` and `tune`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from builder.image.on_workers import open_target
from builder.recipe.manifest import TablePin, profiles_named
from builder.recipe.manifest_format import DROPPABLE_PROBLEMS
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.opened_recipe import Recipe
from builder.recipe.upstreams import COMPUTE_UNITS
from builder.runners.targets import workers_for
from builder.runners.workers import HERE, Pool, Where
from builder.support.errors import BadInput, CheckFailed
from builder.support.files import text_lines, write_atomic
from builder.support.suggest import did_you_mean
from builder.tables.bake import load_table
from builder.tables.checks import check_tables, unreachable_rows
from builder.tables.kinds import MOE
from builder.tables.logs import lookups_in
from builder.tables.lookup import unmet_requirements
from builder.tables.merge import Merged, merge_tables, untuned_csv
from builder.tables.plan import Planned, facts_for, keys_to_tune, planned_tables
from builder.tables.table import Key, Problem, Table, key_order, read_table
from builder.tune.aiter_tuner import tune
from builder.tune.results import LoggedFallbacks, TableCheck, TableCoverage, TableMerge, TableTuning, problem_lines

Files = Sequence[str | Path]


def inputs_for(recipe: Recipe, gpu: str | None, aiter: str | None) -> Inputs:
    inputs = recipe.at(aiter=aiter)
    if gpu:
        if gpu not in COMPUTE_UNITS:
            raise BadInput(f"there is no GPU {gpu!r}", hint=did_you_mean(gpu, COMPUTE_UNITS))
        inputs = inputs.with_manifest(replace(inputs.manifest, gpu=gpu, compute_units=COMPUTE_UNITS[gpu]))
    return inputs


def _open_tables(recipe: Recipe, files: Files, gpu: str | None, aiter: str | None) -> tuple[Inputs, list[Table]]:
    inputs = inputs_for(recipe, gpu, aiter)
    if files:
        return inputs, [read_table(Path(name)) for name in dict.fromkeys(files)]
    tables = (load_table(pin, inputs.context).table for pin in inputs.manifest.tables)
    return inputs, [table for table in tables if table.kind == MOE]


def moe_check(recipe: Recipe, tables: Files = (), *, gpu: str | None = None, aiter: str | None = None) -> TableCheck:
    """Check these tables, or the recipe's, against its aiter."""
    inputs, read = _open_tables(recipe, tables, gpu, aiter)
    facts, unchecked = facts_for(inputs, read)
    rows = [row for table in read for row in table.rows]
    problems = check_tables(read, facts, inputs.manifest.gpu, inputs.manifest.compute_units)
    problems += [
        Problem(row.table, row.line, "duplicate", f"duplicate of a key in aiter's own {holder}; aiter would raise")
        for row in rows
        if (holder := (facts.own_keys or {}).get(row.identity)) and holder != os.path.basename(row.table)
    ]
    if any(not name.startswith("flydsl_") for row in rows for name in row.kernels):
        unchecked.append("names of CK and assembly kernels, which aiter generates as it compiles")
    warnings = list(unreachable_rows(rows, facts.lookup_rules))
    count = sum(table.row_count for table in read)
    return TableCheck(count, problems, warnings, unchecked, facts.origin)


def moe_merge(
    recipe: Recipe, tables: Files, out: str | Path, *, gpu: str | None = None, aiter: str | None = None
) -> TableMerge:
    """Write the fastest valid row for each key."""
    inputs, read = _open_tables(recipe, tables, gpu, aiter)
    facts, unchecked = facts_for(inputs, read)
    merged = merge_tables(read, facts, inputs.manifest.gpu, inputs.manifest.compute_units)
    return write_merged(merged, Path(out), unchecked, "moe")


def write_merged(merged: Merged, out: Path, unchecked: list[str], command: str) -> TableMerge:
    if lost := [str(problem) for problem in merged.rejected if out.exists() and out.samefile(problem.table)]:
        raise BadInput(f"writing to {out} would lose rows of it", details=lost[:10], hint="name a new file with -o")
    if not merged.rows:
        raise CheckFailed(
            "no row is valid, so nothing was written",
            details=problem_lines(merged.rejected),
            hint=f"see: dayzero {command} check",
        )
    write_atomic(out, merged.csv)
    return TableMerge(len(merged.rows), out, merged.rejected, unchecked)


def _fallbacks_in(log: str | Path) -> tuple[dict[Key, int], int]:
    misses, hits, unread = lookups_in(text_lines(Path(log)))
    if unread or not (misses or hits):
        cause = (
            f"{unread} MoE lookups in a form that is not understood" if unread else "no MoE lookup, so it shows nothing"
        )
        raise BadInput(
            f"{log} holds {cause}", hint="give the whole log of a server that ran requests with SGLANG_USE_AITER=1"
        )
    return {key: misses[key] for key in sorted(misses, key=key_order)}, len(hits)


def _planned(inputs: Inputs) -> Planned:
    if inputs.manifest.moe_shape is None or not inputs.manifest.profiles:
        raise BadInput(
            f"{inputs.manifest.path} has no [moe.shape] or no profile", hint="`dayzero new MODEL` writes them"
        )
    return planned_tables(inputs)


def moe_coverage(
    recipe: Recipe, *, tables: Files = (), aiter: str | None = None, untuned: str | Path | None = None
) -> TableCoverage:
    """Which token buckets are tuned, with the valid rows of `tables` too. `untuned` gets the missing shapes."""
    inputs = recipe.at(aiter=aiter)
    extra = [TablePin(str(name), Path(name), drop_rows=DROPPABLE_PROBLEMS) for name in tables]
    planned = _planned(inputs.with_manifest(replace(inputs.manifest, tables=(*inputs.manifest.tables, *extra))))
    if untuned:
        write_atomic(Path(untuned), untuned_csv(keys_to_tune(planned.baked, ())))
    if planned.out_of_reach:
        return TableCoverage(planned.baked.coverage, [], planned.unchecked, "not-run")
    unmet = unmet_requirements(recipe.manifest, planned.baked.coverage)
    return TableCoverage(planned.baked.coverage, unmet, planned.unchecked, "fail" if unmet else "pass")


def moe_fallbacks(log: str | Path, *, untuned: str | Path | None = None) -> LoggedFallbacks:
    """The shapes that fell back in a server's log. `untuned` gets them, as the tuner takes them."""
    found = LoggedFallbacks(*_fallbacks_in(log))
    if untuned:
        write_atomic(Path(untuned), untuned_csv(list(found.fallbacks)))
    return found


def moe_tune(
    recipe: Recipe,
    *,
    profiles: Sequence[str] = (),
    log: str | Path | None = None,
    out: str | Path | None = None,
    image: str | None = None,
    where: Where = HERE,
) -> TableTuning:
    """Run aiter's tuner on the shapes that lack a row, or on those that fell back in a log."""
    manifest = recipe.manifest
    context = recipe.context
    if not out:
        recipe.workspace.require_writable()
    output = Path(os.path.abspath(out or manifest.path.parent / "moe" / f"{manifest.name}-tuned.csv"))
    for pin in manifest.tables:  # without one, hours would go into shapes that it already has
        load_table(pin, context)
    names = [profile.name for profile in profiles_named(manifest, profiles)]
    keys = list(_fallbacks_in(log)[0]) if log else keys_to_tune(_planned(recipe.inputs).baked, names)
    if not keys:
        return TableTuning()
    folder = recipe.work_folder / "tune"
    folder.mkdir(parents=True, exist_ok=True)
    with context.cache.lock(f"tune-{recipe.work_folder.name}"):
        pool = Pool(workers_for(where), context.progress)
        done = tune(
            recipe.inputs, keys, output, folder, pool, lambda w: open_target(manifest, image, w, context).runner
        )
    return TableTuning(len(keys), output, len(done.merged.rows), done.missing, done.merged.rejected, done.failures)
