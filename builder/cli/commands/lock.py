import argparse

from builder import api
from builder.cli.options import add_common, open_recipe
from builder.cli.output import EXIT_CODES, Outcome, columns


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check",
        action="store_true",
        help="change nothing, and fail on drift; with --offline, compare only with the manifest",
    )
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    result = api.lock(open_recipe(args), check=args.check)
    lines = columns((name, value or "unresolved") for name, value in result.lock.values().items())
    lines += [f"not asked: {name}: {why}" for name, why in result.unreachable.items()]
    lines += [f"{'drift' if args.check else 'changed'}: {line}" for line in result.drift]
    lines += [f"note: {note}" for note in result.notes]
    if not args.check:
        lines.append(f"{'wrote' if result.written else 'unchanged:'} {result.path}")
    elif result.drift:
        lines.append("try: dayzero lock")
    else:
        lines.append(
            "no drift from the manifest; no remote was asked" if args.offline else "no drift in what could be asked"
        )
    if result.lock.unresolved:
        lines.append("unresolved values are locked by the first `dayzero lock` that can reach them")
    return Outcome(result.to_json(), lines, EXIT_CODES[result.verdict])
