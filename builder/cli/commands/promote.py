import argparse

from builder import api
from builder.cli.options import add_common
from builder.cli.output import Outcome
from builder.cli.release_options import add_release_options, published_outcome, release_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("candidate", metavar="REF", help="the candidate, by tag or digest")
    parser.add_argument("--tag", help="default: the candidate's tag without -candidate, or the template's")
    add_release_options(parser)
    add_common(parser, run, manifest=False)


def run(args: argparse.Namespace) -> Outcome:
    return published_outcome(api.promote(args.candidate, tag=args.tag, **release_of(args)))
