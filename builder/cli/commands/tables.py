import argparse
from collections.abc import Sequence
from typing import Any

from builder import api
from builder.cli.options import add_common, given, open_recipe
from builder.cli.output import EXIT_CODES, Outcome, columns
from builder.cli.runner_options import add_runner_options, where_of
from builder.cli.table_options import check_outcome, duration, merge_outcome, not_checked, recipe_after_tables
from builder.tables.kinds import KINDS
from builder.tune.results import problem_lines

_SHOWN_GAPS = 10


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    check = actions.add_parser("check", help="check tables against the pinned sources")
    check.add_argument("tables", nargs="*", metavar="FILE", help="default: the manifest's, and all that aiter merges")
    merge = actions.add_parser("merge", help="keep the fastest valid row for each key")
    merge.add_argument("tables", nargs="+", metavar="FILE")
    merge.add_argument("-o", "--out", "--output", required=True, metavar="FILE")
    for action, run in ((check, run_check), (merge, run_merge)):
        action.add_argument("--kind", choices=list(KINDS), metavar="KIND", help="default: what each table shows")
        action.add_argument("--gpu", help="default: the manifest's")
        action.add_argument("--aiter", metavar="REF", help="default: the pin")
        add_common(action, run, manifest=False)

    coverage = actions.add_parser("coverage", help="which batch sizes of each shape have a row")
    coverage.add_argument("--table", metavar="FILE", action="append", default=[], help="count its valid rows too")
    coverage.add_argument("--untuned", metavar="DIR", help="write the missing shapes, as the tuners take them")
    coverage.add_argument("--aiter", metavar="REF", help="default: the pin")

    find = actions.add_parser("find", help="pin later tables of aiter that have the missing rows")
    find.add_argument("--since", metavar="REF", help="default: the pin")
    find.add_argument("--until", metavar="REF", default="HEAD", help="default: aiter's newest commit")
    find.add_argument("--rebuild", action="store_true", help="also take rows for which aiter must compile a module")
    find.add_argument("--dry-run", action="store_true", help="show what is found, and leave the manifest alone")

    tuning = actions.add_parser(
        "tune", help="run upstream's tuners on the missing shapes, those with the most work first"
    )
    tuning.add_argument("--budget", type=duration, metavar="TIME", help="stop after this long, such as 90m or 2h")
    tuning.add_argument("-o", "--out", metavar="DIR", help="default: manifests/tables/NAME")
    tuning.add_argument("--add", action="store_true", help="list the tables in the manifest")
    add_runner_options(tuning)

    for action, run in ((coverage, run_coverage), (find, run_find), (tuning, run_tune)):
        add = action.add_argument
        add("--log", metavar="FILE", help="take the shapes that fell back in this server log, not the dry run's")
        add("--profile", action="append", default=[], help="only this profile's shapes")
        add("--kind", action="append", default=[], choices=list(KINDS), metavar="KIND", help="only this kind of table")
        add("--model-path", "--model", help="dry-run this folder or id instead of the manifest's model")
        add("--python", metavar="PATH", help="dry-run with this Python, instead of an environment of dayzero's")
        add_common(action, run)


def _shapes(args: argparse.Namespace) -> dict[str, Any]:
    return {"profiles": args.profile, "kinds": args.kind, **given(args, "model_path", "python")}


def _still_missing(gaps: Sequence[object]) -> list[str]:
    more = [f"and {len(gaps) - _SHOWN_GAPS} more; --json lists them all"] if len(gaps) > _SHOWN_GAPS else []
    return [*(f"still missing: {gap}" for gap in gaps[:_SHOWN_GAPS]), *more]


def _sizes(some: Sequence[int], others: Sequence[int]) -> str:
    return "all" if some and not others else ", ".join(map(str, some)) or "none"


def run_check(args: argparse.Namespace) -> Outcome:
    return check_outcome(
        api.tables_check(recipe_after_tables(args), args.tables, **given(args, "kind", "gpu", "aiter"))
    )


def run_merge(args: argparse.Namespace) -> Outcome:
    recipe = recipe_after_tables(args)
    return merge_outcome(api.tables_merge(recipe, args.tables, args.out, **given(args, "kind", "gpu", "aiter")))


def run_coverage(args: argparse.Namespace) -> Outcome:
    if args.log:
        logged = api.tables_fallbacks(open_recipe(args), args.log, untuned=args.untuned)
        lines = [f"fell back: {kind.name}: {', '.join(filter(None, key))}" for kind, key, _ in logged.fallbacks]
        lines.append(f"{len(logged.fallbacks)} shapes fell back; {logged.tuned} MoE shapes were tuned")
        return Outcome(logged.to_json(), lines, EXIT_CODES[logged.verdict])
    found = api.tables_coverage(
        open_recipe(args), tables=args.table, **given(args, "aiter", "untuned"), **_shapes(args)
    )
    grid = [["profile", "of", "table", "shape", "untuned batch sizes"]]
    for each in found.layouts:
        shape = each.shape
        sizes = [str(size) for size in each.fixed.values() if isinstance(size, int)]
        types = [str(each.fixed[name]).removeprefix("torch.") for name in ("q_dtype_w", "config") if name in each.fixed]
        words = " ".join(filter(None, ["x".join(sizes[:4]), *types]))
        if not each.accepted:
            accepted = ""
        elif each.accepted == each.untuned:
            accepted = " (accepted)"
        else:
            accepted = " (some accepted)"
        about = [f"{shape.profile.name} ({shape.profile.layout})", shape.role, shape.kind.name, words]
        grid.append([*about, _sizes(each.untuned, each.tuned) + accepted])
    lines = [*columns(grid), *(f"warning: {line}" for line in found.disagreements), *found.unmet]
    lines += [
        *not_checked(found.not_checked),
        f"{len(found.gaps)} keys lack a row; the shapes are from {found.shapes_from}",
    ]
    return Outcome(found.to_json(), lines, EXIT_CODES[found.verdict])


def run_find(args: argparse.Namespace) -> Outcome:
    options = given(args, "log", "since", "until", "rebuild", "dry_run")
    found = api.tables_find(open_recipe(args), **options, **_shapes(args))
    lines = [f"searched {found.searched}"] if found.searched else []
    lines += [f"found {pin.path} at {str(pin.commit)[:12]}, for {len(fills)} keys" for pin, fills in found.tables]
    lines += [f"passed over: rows for {count} keys ({cause})" for cause, count in found.passed_over.items()]
    if "not-built" in found.passed_over:
        lines.append("--rebuild takes the rows that are not built")
    lines += [*_still_missing(found.missing), *not_checked(found.not_checked)]
    if found.written:
        lines.append(f"added to {found.written}; next: dayzero build")
    elif not found.tables:
        lines.append("no later table helps; next: dayzero tables tune" if found.missing else "every shape has a row")
    return Outcome(found.to_json(), lines)


def run_tune(args: argparse.Namespace) -> Outcome:
    recipe = open_recipe(args)
    done = api.tables_tune(
        recipe, where=where_of(args), **given(args, "log", "budget", "out", "image"), **_shapes(args)
    )
    lines = [*problem_lines(done.rejected, "rejected: "), *_still_missing(done.missing), *not_checked(done.not_checked)]
    lines += [f"the tuner ended with status {code}; its log is {log}" for log, code in done.failures.items()]
    lines += done.advice_on_the_untunable()
    if done.out_of_time:
        lines.append("the time ran out; the same command goes on from here")
    where = f" in {done.out}" if done.rows else ""
    lines.append(
        f"{done.asked - len(done.missing)} of {done.asked} shapes are tuned{where}"
        if done.asked
        else "every shape has a tuned row"
    )
    if args.add and api.tables_add(recipe, done.files):
        lines.append(f"added to {recipe.manifest.path}; next: dayzero build")
    elif not args.add and not set(done.files) <= {pin.file for pin in recipe.manifest.tables}:
        lines.append("next: the same command with --add, which tunes nothing twice; then dayzero build")
    return Outcome(done.to_json(), lines, EXIT_CODES[done.verdict])
