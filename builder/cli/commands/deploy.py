import argparse

from builder import api
from builder.cli.options import add_common, context_of, given
from builder.cli.output import Outcome
from builder.cli.runner_options import add_pod_options, pod_options_of
from builder.runners.container_settings import SERVER_PORT


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("image", metavar="REF", help="a published image")
    add("--to", choices=["compose", "kubernetes"], required=True)
    add("--profile", metavar="NAME", help="default: the first that speculates")
    add(
        "--model-path", metavar="PATH", help="the weights, as the node or the pod has them (default: the image's model)"
    )
    add("--name", help="default: the recipe's and the profile's")
    add("--port", type=int, default=SERVER_PORT, help=f"on loopback, or of the Service (default: {SERVER_PORT})")
    add("--key-secret", metavar="NAME", help="the Secret whose entry api-key is the key (default: NAME-key)")
    add("--no-key", action="store_true", help="answer whoever reaches the port")
    add("--allow-unreleased", action="store_true", help="take a candidate, or an image that has not passed the gate")
    add_pod_options(parser)
    add_common(parser, run, manifest=False)


def run(args: argparse.Namespace) -> Outcome:
    options = given(args, "to", "profile", "model_path", "name", "port", "key_secret", "no_key", "allow_unreleased")
    deployment = api.deploy(args.image, where=pod_options_of(args), context=context_of(args), **options)
    return Outcome(deployment.to_json(), deployment.text.splitlines())
