import argparse
from pathlib import Path

from builder import api
from builder.cli.options import add_common, given, open_recipe
from builder.cli.output import Outcome, columns
from builder.cli.server_options import add_server_options, count, server_of


def configure(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--task", action="append", help="a generative task of the harness, from the hub (default: gsm8k)")
    what.add_argument("--data", type=Path, metavar="JSONL", help="local questions in GSM8K's form")
    parser.add_argument("--limit", type=count, default=200, help="questions a task; 0 for all (default: 200)")
    parser.add_argument("--shots", type=count, default=5, help="examples before each question (default: 5)")
    add_server_options(parser)
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    recipe = open_recipe(args)
    result = api.evaluate(
        recipe, tasks=args.task or (), **given(args, "data", "limit", "shots", "profile"), **server_of(args)
    )
    rows = [
        (r["task"], r["metric"], f"{r['score']:.3f}", "" if r["stderr"] is None else f"+/- {r['stderr']:.3f}")
        for r in result.report["results"]
    ]
    return Outcome(result.to_json(), [*columns(rows), *recipe.manifest.accept.lines(), f"report: {result.path}"])
