import argparse

from builder import api
from builder.cli.commands.audit import DRY_RUN_OPTIONS, MODEL_HELP, add_dry_run_options, audit_lines
from builder.cli.options import REF_HELP, add_common, given, open_recipe
from builder.cli.output import Outcome


def _variable(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not sign or not (name.isidentifier() or name.isdigit()):
        raise argparse.ArgumentTypeError("write it as NAME=VALUE, such as TP=8")
    return name, value


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--name", help="the new manifest's name")
    parser.add_argument("--model-path", help="what the server loads (default: MODEL's id or folder)")
    parser.add_argument("--sglang", metavar="REF", help=REF_HELP)
    parser.add_argument("--aiter", metavar="REF")
    parser.add_argument(
        "--base", metavar="REF", help="the base image (default: the recipe's, retagged for --sglang and --gpu)"
    )
    parser.add_argument("--from-command", metavar="FILE", help="take the profile from a published launch command")
    parser.add_argument(
        "--set", type=_variable, action="append", default=[], metavar="NAME=VALUE", help="a variable of that script"
    )
    add_dry_run_options(parser)
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    made = api.new(
        open_recipe(args),
        args.model,
        variables=dict(args.set),
        **given(args, "name", "model_path", "sglang", "aiter", "base", "from_command", *DRY_RUN_OPTIONS),
    )
    lines = [
        *audit_lines(made.audit),
        "",
        *(f"note: {note}" for note in made.notes),
        *(f"wrote {file}" for file in made.files),
        "",
        *(f"next: {command}" for command in made.next_commands),
    ]
    return Outcome(made.to_json(), lines)
