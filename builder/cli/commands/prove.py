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
    recipe = open_recipe(args)
    result = api.prove(recipe, **given(args, "sglang", "aiter", "patches"))
    rows = []
    for proof in result.proofs:
        rows.append((proof.patch, "without", proof.before.verdict, proof.before.evidence))
        rows.append(("", "with", proof.after.verdict, proof.after.evidence))
    lines = columns([*rows, *((name, "", "no proof", "") for name in result.without_proof)]) or ["there are no patches"]
    needless = [proof.patch for proof in result.proofs if proof.before.verdict == "pass"]
    lines += [f"{name}: the fault is not there without the patch" for name in needless]
    # Without its patch a proof is meant to fail, so that needs no traceback.
    unexpected = {
        proof.patch: proof.after.traceback or (proof.before.traceback if proof.before.verdict == "not-run" else "")
        for proof in result.proofs
    }
    tracebacks = {name: text for name, text in unexpected.items() if text}
    lines += [line for name, text in tracebacks.items() for line in ("", f"{name}:", *text.splitlines())]
    if result.without_proof:
        lines.append(f"to start a proof: dayzero patch proof {result.without_proof[0]} -m {recipe.manifest.name}")
    return Outcome({**result.to_json(), "tracebacks": tracebacks}, lines, EXIT_CODES[result.verdict])
