import argparse

from builder import api
from builder.cli.options import REF_HELP, add_common, given, open_recipe
from builder.cli.output import EXIT_CODES, Outcome
from builder.cli.series_options import add_package_option, add_series_options, status_lines


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sglang", metavar="REF", help=REF_HELP)
    parser.add_argument("--aiter", metavar="REF", help="default: the commit that the new base holds")
    parser.add_argument("--base", metavar="REF", help="default: the base's tag with the new release in it")
    parser.add_argument("--summary", metavar="FILE", help="where to write the Markdown summary")
    parser.add_argument(
        "--overlay", action="store_true", help="stay on the present base, and lay the new sglang over it"
    )
    parser.add_argument(
        "--all", dest="every_manifest", action="store_true", help="move every manifest of the workspace"
    )
    parser.add_argument("--model-path", help="dry-run this folder or id instead of the manifest's model")
    parser.add_argument("--no-dry-run", action="store_true", help="do not try the imports, flags and profiles")
    step = parser.add_mutually_exclusive_group()
    step.add_argument("--continue", dest="resume", action="store_true", help="go on after resolving a conflict")
    step.add_argument("--skip", action="store_true", help="drop the commit that stopped, and go on")
    step.add_argument("--abort", action="store_true", help="drop the rebase")
    step.add_argument("--forget", action="store_true", help="forget the resolutions that were made by hand")
    add_package_option(parser)
    add_series_options(parser)
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    recipe = open_recipe(args, args.source)
    if args.abort:
        api.rebase_abort(recipe)
        return Outcome({"aborted": True, "patches": []}, ["the rebase is aborted; the workspace was never changed"])
    if args.forget:
        count = api.rebase_forget(recipe)
        return Outcome({"forgotten": count, "patches": []}, [f"{count} resolutions are forgotten"])
    if args.resume or args.skip:
        result = api.rebase_continue(recipe, skip=args.skip, summary=args.summary)
    else:
        options = given(args, "sglang", "aiter", "base", "patches", "made_for", "summary", "packages")
        options |= given(args, "overlay", "every_manifest", "model_path")
        result = api.rebase(recipe, proofs=not args.no_proofs, dry_runs=not args.no_dry_run, **options)
    lines = [*result.moves, *status_lines(result.patches), *(f"review: {line}" for line in result.review)]
    lines += [*(f"differs: {line}" for line in result.behaviour), *(f"note: {note}" for note in result.notes)]
    lines.append(f"summary: {result.summary}")
    if result.verdict == "pass":
        lines.append(
            f"{len(result.changed)} files changed; next: dayzero build" if result.changed else "nothing to change"
        )
    elif result.is_moved:
        lines.append(f"{len(result.changed)} files changed, but the new sglang refuses these flags:")
        lines += [*(f"  {line}" for line in result.refused_flags), "fix them in the manifest, then run: dayzero build"]
    elif result.work_tree:
        lines.append(f"{result.stopped_at} waits in {result.work_tree}; the workspace is untouched")
        lines.append("resolve it there, then run: dayzero rebase --continue (or --abort)")
    else:
        lines.append("the workspace is untouched")
    return Outcome(result.to_json(), lines, EXIT_CODES[result.verdict])
