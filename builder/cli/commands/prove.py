import argparse

from builder import api
from builder.cli.options import REF_HELP, add_common, given, open_recipe
from builder.cli.output import EXIT_CODES, Outcome, columns


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sglang", metavar="REF", help=REF_HELP)
    parser.add_argument("--aiter", metavar="REF")
    parser.add_argument(
        "--patches", metavar="DIR", help="another folder of sglang patches, with its proofs/ inside or beside it"
    )
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    result = api.prove(open_recipe(args), **given(args, "sglang", "aiter", "patches"))
    rows = []
    for proof in result.proofs:
        rows.append((proof.patch, "without", proof.before.verdict, proof.before.evidence))
        rows.append(("", "with", proof.after.verdict, proof.after.evidence))
    lines = columns([*rows, *((name, "", "no proof", "") for name in result.without_proof)]) or ["there are no patches"]
    needless = [proof.patch for proof in result.proofs if proof.before.verdict == "pass"]
    lines += [f"{name}: the fault is not there without the patch" for name in needless]
    return Outcome(result.to_json(), lines, EXIT_CODES[result.verdict])
