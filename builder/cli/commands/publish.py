import argparse

from builder import api
from builder.cli.options import add_common, open_recipe
from builder.cli.output import Outcome
from builder.cli.release_options import add_release_options, published_outcome, release_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="REF", help="registry/name, with or without a tag")
    parser.add_argument(
        "--image", metavar="REF", help="default: the manifest's latest build, if it matches the workspace"
    )
    parser.add_argument("--candidate", action="store_true", help="publish an untested image; its tag says so")
    add_release_options(parser)
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    image = args.image or open_recipe(args)
    done = api.publish(args.target, image, candidate=args.candidate, **release_of(args))
    return published_outcome(done)
