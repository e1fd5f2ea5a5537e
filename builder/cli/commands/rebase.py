import argparse
import os
from pathlib import Path

from builder.cli.options import REF_HELP, Recipe, add_common, open_recipe
from builder.cli.output import Outcome
from builder.cli.series_options import add_series_options, prover_for, series_inputs, status_lines
from builder.errors import BadInput, CheckFailed
from builder.pipeline.rebasing import plan_request, run_rebase
from builder.rebase.pending import Pending, discard
from builder.rebase.summary import rebase_markdown
from builder.support.files import write_atomic


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sglang", metavar="REF", help=REF_HELP)
    parser.add_argument("--aiter", metavar="REF", help="default: the commit that the new base holds")
    parser.add_argument("--base", metavar="REF", help="default: the base's tag with the new release in it")
    parser.add_argument("--summary", metavar="FILE", help="where to write the Markdown summary")
    step = parser.add_mutually_exclusive_group()
    step.add_argument("--continue", dest="resume", action="store_true", help="go on after resolving a conflict")
    step.add_argument("--skip", action="store_true", help="drop the commit that stopped, and go on")
    step.add_argument("--abort", action="store_true", help="forget the rebase")
    add_series_options(parser)
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    recipe = open_recipe(args, args.source)
    folder = recipe.work_folder / "rebase"
    with recipe.context.cache.lock(f"rebase-{recipe.work_folder.name}"):
        if args.abort:
            if not discard(folder):
                raise BadInput("no rebase is in progress", hint="there is nothing to abort")
            return Outcome(
                {"aborted": True, "patches": []}, ["the rebase is forgotten; the workspace was never changed"]
            )
        pending = _resume(folder, args) if args.resume or args.skip else _begin(recipe, folder, args)
        return _carry_on(open_recipe(args, pending.request["source"]), pending, args)


def _resume(folder: Path, args: argparse.Namespace) -> Pending:
    pending = Pending.load(folder)
    if pending is None:
        raise BadInput("no rebase is in progress", hint="start one: dayzero rebase --sglang REF")
    pending.take_resolution(args.skip)
    return pending


def _begin(recipe: Recipe, folder: Path, args: argparse.Namespace) -> Pending:
    refs = {name: getattr(args, name) for name in recipe.manifest.pins if getattr(args, name)}
    if not refs:
        raise BadInput("rebase needs a target", hint="pass --sglang REF or --aiter REF; `latest` is the newest release")
    if waiting := Pending.load(folder):
        raise BadInput(
            f"a rebase is already in progress in {waiting.work_tree}",
            hint="finish it with --continue, or drop it with --abort",
        )
    name = next(iter(refs))
    patches = os.path.abspath(args.patches) if args.patches else None
    series_only = patches not in (None, str(recipe.manifest.series[name].folder))
    if not series_only:
        recipe.workspace.require_writable()
    request = plan_request(
        recipe.inputs, {name: refs[name]} if series_only else refs, args.base, series_only=series_only
    )
    options = {
        "source": args.source,
        "proofs": not args.no_proofs,
        "summary": args.summary and os.path.abspath(args.summary),
    }
    return Pending(
        folder,
        {**request, **options, "upstream": name, "patches": patches, "from": args.made_for, "series_only": series_only},
    )


def _carry_on(recipe: Recipe, pending: Pending, args: argparse.Namespace) -> Outcome:
    request = pending.request
    old = series_inputs(recipe, request["upstream"], request["patches"], request["from"])
    result = run_rebase(recipe.inputs, old, recipe.workspace, pending, prover_for(old) if request["proofs"] else None)
    summary = Path(args.summary or request["summary"] or recipe.work_folder / "rebase-summary.md")
    write_atomic(summary, rebase_markdown(result.title, result.moves, result.patches, result.notes).encode())
    lines = [
        *result.moves,
        *status_lines(result.patches),
        *(f"note: {note}" for note in result.notes),
        f"summary: {summary}",
    ]
    if result.is_clean:
        recipe.commit(
            {**result.files, pending.state_file: None}
        )  # as one step, or a finished rebase could be continued
        discard(pending.folder)
        lines.append(f"{len(result.files)} files changed; next: dayzero build" if result.files else "nothing to change")
    elif result.work_tree and pending.stop:
        lines += [
            f"{pending.stop.patch} waits in {result.work_tree}; the workspace is untouched",
            "resolve it there, then run: dayzero rebase --continue (or --abort)",
        ]
    else:
        discard(pending.folder)
        lines.append("the workspace is untouched")
    document = {
        "patches": result.patches,
        "title": result.title,
        "notes": result.notes,
        "summary": str(summary),
        "changed": sorted(map(str, result.files)) if result.is_clean else [],
        "work_tree": str(result.work_tree) if result.work_tree else None,
    }
    return Outcome(document, lines, 0 if result.is_clean else CheckFailed.exit_code)
