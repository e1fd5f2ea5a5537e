import argparse
from pathlib import Path

from builder import api
from builder.cli.options import add_common, given, open_recipe
from builder.cli.output import Outcome, columns, exit_code_of
from builder.cli.server_options import add_server_options, count, server_of


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what is scored (default: the recipe's [eval])").add_argument
    tasks = "gpqa-diamond, tau2, tau2-DOMAIN, or a generative task of lm-evaluation-harness (default: gsm8k)"
    add("--task", action="append", help=tasks)
    add("--data", type=Path, metavar="FILE", help="local questions, in the form of that task")
    add("--limit", type=count, help="questions a task; 0 for all (default: 200)")
    add("--shots", type=count, help="examples before each question, in lm-evaluation-harness (default: 5)")
    add("--seeds", type=count, help="runs of each question (default: 2 for GPQA, 1 for tau2)")
    add("--temperature", type=float, help="for GPQA (default: 1)")
    add("--max-tokens", type=count, help="of a reply in GPQA and tau2 (default: the server's limit)")
    add("--max-turns", type=count, help="of a conversation in tau2 (default: 100)")
    add("--user-model", metavar="NAME", help="plays the customer in tau2 (default: the served model)")
    add("--user-url", metavar="URL", help="that model's server")
    add_server_options(parser)
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    recipe = open_recipe(args)
    result = api.evaluate(
        recipe,
        tasks=args.task or (),
        **given(args, "data", "limit", "shots", "profile"),
        **given(args, "seeds", "temperature", "max_tokens", "max_turns", "user_model", "user_url"),
        **server_of(args),
    )
    rows = [
        (r["task"], r["metric"], f"{r['score']:.3f}", "" if r["stderr"] is None else f"+/- {r['stderr']:.3f}")
        for r in result.report["results"]
    ]
    lines = [*columns(rows), *result.problems, *recipe.manifest.accept.lines(), f"report: {result.path}"]
    return Outcome(result.to_json(), lines, exit_code_of(result.verdict, result.not_attached))
