import argparse
from pathlib import Path

from builder.bench.accuracy import evaluate, find_harness, read_questions
from builder.cli.options import add_common, open_recipe, profiles_named
from builder.cli.output import Outcome, columns
from builder.cli.server_options import add_server_options, count, new_report, save_report, server_for
from builder.pipeline.records import report_folder
from builder.pipeline.smoking import default_profile


def configure(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--task", action="append", help="a generative task of the harness, from the hub (default: gsm8k)")
    what.add_argument("--data", type=Path, metavar="JSONL", help="local questions in GSM8K's form")
    parser.add_argument("--limit", type=count, default=200, help="questions a task; 0 for all (default: 200)")
    parser.add_argument("--shots", type=count, default=5, help="examples before each question (default: 5)")
    add_server_options(parser)
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    recipe, questions = open_recipe(args), read_questions(args.data) if args.data else None
    find_harness()  # before minutes go into loading the model
    if questions is None:
        recipe.context.require_network("the task's data set")
    profile = profiles_named(recipe.manifest, [args.profile])[0] if args.profile else default_profile(recipe.manifest)
    folder, report = report_folder(args.out, "eval"), new_report("eval", recipe)
    report["settings"] = {"limit": args.limit, "shots": args.shots}
    with server_for(recipe, args, profile, folder, report) as server, recipe.context.cache.scratch() as scratch:
        report["results"] = evaluate(
            server, args.task or ["gsm8k"], questions, args.limit, args.shots, scratch, recipe.context.progress
        )
    path = save_report(report, folder, recipe)
    rows = [
        (r["task"], r["metric"], f"{r['score']:.3f}", "" if r["stderr"] is None else f"+/- {r['stderr']:.3f}")
        for r in report["results"]
    ]
    return Outcome(
        {**report, "report": str(path)}, [*columns(rows), *recipe.manifest.accept.lines(), f"report: {path}"]
    )
