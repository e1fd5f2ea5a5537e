import argparse

from builder import api
from builder.cli.commands.audit import MODEL_HELP, audit_lines
from builder.cli.options import REF_HELP, add_common, given, open_recipe
from builder.cli.output import Outcome


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--name", help="the new manifest's name")
    parser.add_argument("--model-path", help="what the server loads (default: MODEL's id or folder)")
    parser.add_argument("--sglang", metavar="REF", help=REF_HELP)
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    made = api.new(open_recipe(args), args.model, **given(args, "name", "model_path", "sglang"))
    lines = [
        *audit_lines(made.audit),
        "",
        *(f"note: {note}" for note in made.notes),
        *(f"wrote {file}" for file in made.files),
        "",
        *(f"next: {command}" for command in made.next_commands),
    ]
    return Outcome(made.to_json(), lines)
