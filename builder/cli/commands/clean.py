import argparse

from builder import api
from builder.cli.options import add_common, context_of
from builder.cli.output import Outcome
from builder.support.files import human_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--days", type=float, default=30, help="remove what was not used for this long (default: 30)")
    parser.add_argument("--all", action="store_true", help="remove all that can be made again")
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    cache, count, freed = api.clean(0 if args.all else args.days, context=context_of(args))
    document = {"cache": str(cache), "removed": count, "bytes": freed}
    return Outcome(document, [f"removed {count} entries ({human_size(freed)}) from {cache}"])
