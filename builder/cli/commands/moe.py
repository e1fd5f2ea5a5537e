import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from builder.cli.options import Recipe, add_common, open_recipe, profiles_named
from builder.cli.output import Outcome, columns
from builder.cli.runner_options import add_runner_options, workers_of
from builder.errors import BadInput, CheckFailed, Unavailable
from builder.moe.baking import load_table
from builder.moe.checking import check_tables, unreachable_rows
from builder.moe.columns import key_json
from builder.moe.logs import lookups_in
from builder.moe.lookup import unmet_requirements
from builder.moe.merging import merge_tables, untuned_csv
from builder.moe.table import Key, Problem, Table, key_order, read_table
from builder.pipeline.tables import Planned, facts_for, keys_to_tune, planned_tables
from builder.pipeline.targets import open_target
from builder.pipeline.tuning import tune
from builder.recipe.manifest import TablePin
from builder.recipe.upstreams import COMPUTE_UNITS
from builder.runners.workers import Pool
from builder.sources.inputs import Inputs
from builder.support.files import text_lines, write_atomic

_SHOWN = 50


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    check = actions.add_parser("check", help="check tables against the pinned aiter")
    check.add_argument("tables", nargs="*", metavar="CSV", help="default: the manifest's tables")
    merge = actions.add_parser("merge", help="keep the fastest valid row for each key")
    merge.add_argument("tables", nargs="+", metavar="CSV")
    merge.add_argument("-o", "--out", "--output", required=True, metavar="CSV")
    for action, run in ((check, run_check), (merge, run_merge)):
        action.add_argument("--gpu", choices=list(COMPUTE_UNITS), help="default: the manifest's")
        action.add_argument("--aiter", metavar="REF", help="default: the pin")
        add_common(action, run, manifest=False)

    coverage = actions.add_parser("coverage", help="which token buckets are tuned, for each layout")
    coverage.add_argument("--log", metavar="FILE", help="list the shapes that fell back in this server log")
    coverage.add_argument(
        "--table", metavar="CSV", action="append", default=[], help="count this table's valid rows too"
    )
    coverage.add_argument("--untuned", metavar="CSV", help="write the missing shapes, as the tuner takes them")
    coverage.add_argument("--aiter", metavar="REF", help="default: the pin")
    add_common(coverage, run_coverage)

    tuning = actions.add_parser("tune", help="run aiter's tuner on the missing shapes")
    tuning.add_argument("--profile", action="append", default=[], help="only this profile's shapes")
    tuning.add_argument("--log", metavar="FILE", help="tune the shapes that fell back in this server log instead")
    tuning.add_argument("-o", "--out", metavar="CSV", help="default: manifests/moe/NAME-tuned.csv")
    add_runner_options(tuning)
    add_common(tuning, run_tune)


def _open_tables(args: argparse.Namespace) -> tuple[Inputs, list[Table]]:
    if args.tables and args.tables[-1].endswith(".toml"):
        args.manifest = args.tables.pop()
    inputs = open_recipe(args).at(aiter=args.aiter)
    if args.gpu:
        inputs = inputs.with_manifest(replace(inputs.manifest, gpu=args.gpu, compute_units=COMPUTE_UNITS[args.gpu]))
    if args.tables:
        return inputs, [read_table(Path(name)) for name in dict.fromkeys(args.tables)]
    return inputs, [load_table(pin, inputs.context).table for pin in inputs.manifest.tables]


def _problems_json(problems: Sequence[Problem]) -> list[dict[str, Any]]:
    return [{"file": p.table, "line": p.line, "kind": p.kind, "message": p.message} for p in problems]


def _problem_lines(problems: Sequence[Problem], word: str = "") -> list[str]:
    more = [f"and {len(problems) - _SHOWN} more; --json lists them all"] * (len(problems) > _SHOWN)
    return [*(f"{word}{problem}" for problem in problems[:_SHOWN]), *more]


def run_check(args: argparse.Namespace) -> Outcome:
    inputs, tables = _open_tables(args)
    facts, unchecked = facts_for(inputs, tables)
    rows = [row for table in tables for row in table.rows]
    problems = check_tables(tables, facts, inputs.manifest.gpu, inputs.manifest.compute_units)
    problems += [
        Problem(row.table, row.line, "duplicate", f"duplicate of a key in aiter's own {holder}; aiter would raise")
        for row in rows
        if (holder := (facts.own_keys or {}).get(row.identity)) and holder != os.path.basename(row.table)
    ]
    if any(not name.startswith("flydsl_") for row in rows for name in row.kernels):
        unchecked.append("names of CK and assembly kernels, which aiter generates as it compiles")
    warnings, count = list(unreachable_rows(rows, facts.lookup_rules)), sum(table.row_count for table in tables)
    lines = [
        *_problem_lines(problems),
        *_problem_lines(warnings, "warning: "),
        *(f"not checked: {line}" for line in unchecked),
    ]
    document = {
        "rows": count,
        "problems": _problems_json(problems),
        "warnings": _problems_json(warnings),
        "not_checked": unchecked,
    }
    summary = f"{count} rows, {len(problems)} problems" + (f", against {facts.origin}" if facts.origin else "")
    return Outcome(document, [*lines, summary], CheckFailed.exit_code if problems else 0)


def run_merge(args: argparse.Namespace) -> Outcome:
    inputs, tables = _open_tables(args)
    facts, unchecked = facts_for(inputs, tables)
    merged, out = merge_tables(tables, facts, inputs.manifest.gpu, inputs.manifest.compute_units), Path(args.out)
    if lost := [str(problem) for problem in merged.rejected if out.exists() and out.samefile(problem.table)]:
        raise BadInput(f"writing to {out} would lose rows of it", details=lost[:10], hint="name a new file with -o")
    if not merged.rows:
        raise CheckFailed(
            "no row is valid, so nothing was written",
            details=_problem_lines(merged.rejected),
            hint="see: dayzero moe check",
        )
    write_atomic(out, merged.csv)
    lines = [
        *_problem_lines(merged.rejected, "left out: "),
        *(f"not checked: {line}" for line in unchecked),
        f"wrote {len(merged.rows)} rows to {out}",
    ]
    return Outcome(
        {
            "rows": len(merged.rows),
            "out": str(out),
            "left_out": _problems_json(merged.rejected),
            "not_checked": unchecked,
        },
        lines,
    )


def _fallbacks_in(log: str) -> tuple[dict[Key, int], int]:
    misses, hits, unread = lookups_in(text_lines(Path(log)))
    if unread or not (misses or hits):
        cause = (
            f"{unread} MoE lookups in a form that is not understood" if unread else "no MoE lookup, so it shows nothing"
        )
        raise BadInput(
            f"{log} holds {cause}", hint="give the whole log of a server that ran requests with SGLANG_USE_AITER=1"
        )
    return {key: misses[key] for key in sorted(misses, key=key_order)}, len(hits)


def _planned(recipe: Recipe, inputs: Inputs) -> Planned:
    if recipe.manifest.moe_shape is None or not recipe.manifest.profiles:
        raise BadInput(
            f"{recipe.manifest.path} has no [moe.shape] or no profile", hint="`dayzero new MODEL` writes them"
        )
    return planned_tables(inputs)


def run_coverage(args: argparse.Namespace) -> Outcome:
    recipe = open_recipe(args)
    if args.log:
        fallbacks, hit_count = _fallbacks_in(args.log)
        lines = [
            *(f"fell back: {', '.join(key)}" for key in fallbacks),
            f"{len(fallbacks)} shapes fell back; {hit_count} were tuned",
        ]
        document: dict[str, Any] = {
            "fallbacks": [{"key": key_json(key), "lines": count} for key, count in fallbacks.items()],
            "tuned": hit_count,
        }
        keys, code = list(fallbacks), CheckFailed.exit_code if fallbacks else 0
    else:
        inputs = recipe.at(aiter=args.aiter)
        extra = [
            TablePin(name, Path(name), drop_rows=("unknown-kernel", "other-gpu", "failed", "inaccurate"))
            for name in args.table
        ]
        planned = _planned(
            recipe, inputs.with_manifest(replace(inputs.manifest, tables=(*inputs.manifest.tables, *extra)))
        )
        baked, unchecked, lacks_table = planned.baked, planned.unchecked, bool(planned.out_of_reach)
        unmet = [] if lacks_table else unmet_requirements(recipe.manifest, baked.coverage)
        grid = [["tokens", *(f"{c.profile.name} ({c.profile.layout})" for c in baked.coverage)]]
        grid += [
            [str(row[0].tokens), *("tuned" if b.table else "fallback" for b in row)]
            for row in zip(*(c.buckets for c in baked.coverage), strict=True)
        ]
        lines = [
            *columns(grid),
            *(f"required: {line}" for line in unmet),
            *(f"not checked: {line}" for line in unchecked),
        ]
        layouts = [
            {
                "profile": c.profile.name,
                "layout": c.profile.layout,
                "tuned": [b.tokens for b in c.buckets if b.table],
                "untuned": c.untuned,
            }
            for c in baked.coverage
        ]
        document = {"layouts": layouts, "unmet": unmet, "not_checked": unchecked}
        keys, code = (
            keys_to_tune(baked, ()),
            Unavailable.exit_code if lacks_table else CheckFailed.exit_code if unmet else 0,
        )
    if args.untuned:
        write_atomic(Path(args.untuned), untuned_csv(keys))
    return Outcome(document, lines, code)


def run_tune(args: argparse.Namespace) -> Outcome:
    recipe = open_recipe(args)
    manifest = recipe.manifest
    if not args.out:
        recipe.workspace.require_writable()
    output = Path(os.path.abspath(args.out or manifest.path.parent / "moe" / f"{manifest.name}-tuned.csv"))
    for pin in manifest.tables:  # without one, hours would go into shapes that it already has
        load_table(pin, recipe.context)
    names = [profile.name for profile in profiles_named(manifest, args.profile)]
    keys = list(_fallbacks_in(args.log)[0]) if args.log else keys_to_tune(_planned(recipe, recipe.inputs).baked, names)
    if not keys:
        return Outcome({"out": None, "rows": 0, "missing": [], "rejected": []}, ["every shape has a tuned row"])
    folder = recipe.work_folder / "tune"
    folder.mkdir(parents=True, exist_ok=True)
    with recipe.context.cache.lock(f"tune-{recipe.work_folder.name}"):
        result = tune(
            recipe.inputs,
            keys,
            output,
            folder,
            Pool(workers_of(args), recipe.context.progress),
            lambda worker: open_target(manifest, args.image, worker, recipe.context).runner,
        )
    lines = [
        *_problem_lines(result.merged.rejected, "rejected: "),
        *(f"still missing: {', '.join(key)}" for key in result.missing),
    ]
    lines += [f"the tuner ended with status {code}; its log is {log}" for log, code in result.failures.items()]
    lines.append(
        f"{len(keys) - len(result.missing)} of {len(keys)} shapes are tuned"
        + (f" in {output}" if result.merged.rows else "")
    )
    if result.merged.rows and output not in [pin.file for pin in manifest.tables]:
        lines.append(
            f'next: add [[moe.tables]] with file = "{os.path.relpath(output, manifest.path.parent)}" to {manifest.path.name}, and build'
        )
    document = {"out": str(output), "rows": len(result.merged.rows), "missing": list(map(key_json, result.missing))}
    return Outcome(
        {**document, "rejected": _problems_json(result.merged.rejected)},
        lines,
        CheckFailed.exit_code if result.missing else 0,
    )
