import argparse
from dataclasses import replace

from builder.cli.options import add_common, context_of
from builder.cli.output import Outcome
from builder.cli.release_options import add_release_options, run_publish
from builder.errors import CheckFailed
from builder.oci.reference import parse_registry_reference
from builder.oci.stores import open_image
from builder.release.protection import CANDIDATE
from builder.release.recorded import Recorded


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("candidate", metavar="REF", help="the candidate, by tag or digest")
    parser.add_argument("--tag", help="default: the candidate's tag without -candidate, or the template's")
    add_release_options(parser)
    add_common(parser, run, manifest=False)


def run(args: argparse.Namespace) -> Outcome:
    context, source = context_of(args), parse_registry_reference(args.candidate)
    recorded = Recorded(open_image(source, context), args.candidate).require_ours()
    if recorded.label("kind") != "complete":
        raise CheckFailed(
            f"{source} is a {recorded.label('kind')} image, which cannot be released", hint="publish a complete build"
        )
    tag = args.tag or (source.tag and source.tag.removesuffix(f"-{CANDIDATE}"))
    return run_publish(recorded, replace(source, tag=tag, digest=None), args, context, candidate=False)
