import argparse

from builder.cli.options import add_common, context_of, open_recipe
from builder.cli.output import Outcome
from builder.cli.release_options import add_release_options, run_publish
from builder.errors import BadInput
from builder.oci.reference import parse_reference, parse_registry_reference
from builder.oci.stores import open_image
from builder.pipeline.targets import image_to_use
from builder.release.recorded import Recorded


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="REF", help="registry/name, with or without a tag")
    parser.add_argument("--image", metavar="REF", help="default: the manifest's latest build")
    parser.add_argument("--candidate", action="store_true", help="publish an untested image; its tag says so")
    add_release_options(parser)
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    target = parse_registry_reference(args.target)
    if target.digest:
        raise BadInput(f"{target} names a digest", hint="name a repository, with or without a tag")
    if args.image:
        context = context_of(args)
        recorded = Recorded(open_image(parse_reference(args.image), context), args.image)
    else:
        recipe = open_recipe(args)
        context, recorded = recipe.context, Recorded(*image_to_use(recipe.manifest, None, recipe.context))
    return run_publish(recorded, target, args, context, args.candidate)
