import argparse
import os

from builder import api
from builder.cli.options import add_common, given, open_recipe
from builder.cli.output import EXIT_CODES, Outcome, columns
from builder.cli.runner_options import add_runner_options, where_of
from builder.cli.table_options import check_outcome, merge_outcome, not_checked, recipe_after_tables
from builder.tune.results import problem_lines


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    check = actions.add_parser("check", help="check tables against the pinned aiter")
    check.add_argument("tables", nargs="*", metavar="CSV", help="default: the manifest's tables")
    merge = actions.add_parser("merge", help="keep the fastest valid row for each key")
    merge.add_argument("tables", nargs="+", metavar="CSV")
    merge.add_argument("-o", "--out", "--output", required=True, metavar="CSV")
    for action, run in ((check, run_check), (merge, run_merge)):
        action.add_argument("--gpu", help="default: the manifest's")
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


def run_check(args: argparse.Namespace) -> Outcome:
    return check_outcome(api.moe_check(recipe_after_tables(args), args.tables, gpu=args.gpu, aiter=args.aiter))


def run_merge(args: argparse.Namespace) -> Outcome:
    recipe = recipe_after_tables(args)
    return merge_outcome(api.moe_merge(recipe, args.tables, args.out, gpu=args.gpu, aiter=args.aiter))


def run_coverage(args: argparse.Namespace) -> Outcome:
    if args.log:
        logged = api.moe_fallbacks(args.log, untuned=args.untuned)
        lines = [f"fell back: {', '.join(key)}" for key in logged.fallbacks]
        lines.append(f"{len(logged.fallbacks)} shapes fell back; {logged.tuned} were tuned")
        return Outcome(logged.to_json(), lines, EXIT_CODES[logged.verdict])
    found = api.moe_coverage(open_recipe(args), tables=args.table, aiter=args.aiter, untuned=args.untuned)
    grid = [["tokens", *(f"{each.profile.name} ({each.profile.layout})" for each in found.layouts)]]
    for row in zip(*(each.buckets for each in found.layouts), strict=True):
        grid.append([str(row[0].tokens), *("tuned" if bucket.table else "fallback" for bucket in row)])
    lines = [*columns(grid), *(f"required: {line}" for line in found.unmet), *not_checked(found.not_checked)]
    return Outcome(found.to_json(), lines, EXIT_CODES[found.verdict])


def run_tune(args: argparse.Namespace) -> Outcome:
    recipe = open_recipe(args)
    done = api.moe_tune(recipe, profiles=args.profile, where=where_of(args), **given(args, "log", "out", "image"))
    if done.out is None:
        return Outcome(done.to_json(), ["every shape has a tuned row"])
    lines = [*problem_lines(done.rejected, "rejected: "), *(f"still missing: {', '.join(key)}" for key in done.missing)]
    lines += [f"the tuner ended with status {code}; its log is {log}" for log, code in done.failures.items()]
    lines.append(
        f"{done.asked - len(done.missing)} of {done.asked} shapes are tuned" + (f" in {done.out}" if done.rows else "")
    )
    if done.rows and done.out not in [pin.file for pin in recipe.manifest.tables]:
        file = os.path.relpath(done.out, recipe.manifest.path.parent)
        lines.append(f'next: add [[moe.tables]] with file = "{file}" to {recipe.manifest.path.name}, and build')
    return Outcome(done.to_json(), lines, EXIT_CODES[done.verdict])
