"""`dayzero moe`: the commands of `dayzero tables` for that one kind, on the shapes of [moe.shape] and with no dry run."""

import os
from collections.abc import Sequence
from pathlib import Path

from builder.image.on_workers import open_target
from builder.recipe.manifest import profiles_named
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.opened_recipe import Recipe
from builder.runners.targets import workers_for
from builder.runners.workers import HERE, Pool, Where
from builder.support.errors import BadInput
from builder.support.files import text_lines, write_atomic
from builder.tables.kinds import MOE
from builder.tables.loading import require_tables, with_valid_rows_of
from builder.tables.logs import lookups_in
from builder.tables.lookup import unmet_requirements
from builder.tables.merge import untuned_csv
from builder.tables.recipe_tables import RecipeTables, recipe_tables
from builder.tables.table import Key, key_order
from builder.tune.aiter_tuner import tune
from builder.tune.check import Files, tables_check, tables_merge
from builder.tune.results import LoggedFallbacks, TableCheck, TableCoverage, TableMerge, TableTuning


def moe_check(recipe: Recipe, tables: Files = (), *, gpu: str | None = None, aiter: str | None = None) -> TableCheck:
    """`tables_check` for MoE tables."""
    return tables_check(recipe, tables, kind=MOE.name, gpu=gpu, aiter=aiter)


def moe_merge(
    recipe: Recipe, tables: Files, out: str | Path, *, gpu: str | None = None, aiter: str | None = None
) -> TableMerge:
    """`tables_merge` for MoE tables."""
    return tables_merge(recipe, tables, out, kind=MOE.name, gpu=gpu, aiter=aiter)


def _fallbacks_in(log: str | Path) -> tuple[dict[Key, int], int]:
    misses, hits, unread = lookups_in(text_lines(Path(log)))
    if unread or not (misses or hits):
        if unread:
            cause = f"{unread} MoE lookups in a form that is not understood"
        else:
            cause = "no MoE lookup, so it shows nothing"
        raise BadInput(
            f"{log} holds {cause}", hint="give the whole log of a server that ran requests with SGLANG_USE_AITER=1"
        )
    return {key: misses[key] for key in sorted(misses, key=key_order)}, len(hits)


def _tables_with_a_shape(inputs: Inputs) -> RecipeTables:
    if inputs.manifest.moe_shape is None or not inputs.manifest.profiles:
        raise BadInput(
            f"{inputs.manifest.path} has no [moe.shape] or no profile", hint="`dayzero new MODEL` writes them"
        )
    return recipe_tables(inputs)


def moe_coverage(
    recipe: Recipe, *, tables: Files = (), aiter: str | None = None, untuned: str | Path | None = None
) -> TableCoverage:
    """Which token buckets are tuned, with the valid rows of `tables` too. `untuned` gets the missing shapes."""
    baked = _tables_with_a_shape(with_valid_rows_of(recipe.at(aiter=aiter), tables, MOE.name))
    layouts = baked.moe_coverage
    not_checked = baked.not_checked([MOE])
    if untuned:
        write_atomic(Path(untuned), untuned_csv(baked.moe_keys_to_tune()))
    if baked.out_of_reach:
        return TableCoverage(layouts, [], not_checked, "not-run")
    unmet = unmet_requirements(recipe.manifest, layouts)
    return TableCoverage(layouts, unmet, not_checked, "fail" if unmet else "pass")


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
    require_tables(recipe.inputs)
    names = [profile.name for profile in profiles_named(manifest, profiles)]
    keys = list(_fallbacks_in(log)[0]) if log else _tables_with_a_shape(recipe.inputs).moe_keys_to_tune(names)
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
