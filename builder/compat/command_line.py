"""Released helpers of the command line, whose work the API now does."""

import argparse
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from builder.bench.measured_server import ready_server
from builder.bisect.candidates.good_and_bad import End
from builder.bisect.trials.choice import Test, check_test, test_between
from builder.cli.commands.bisect import run_bisection
from builder.cli.output import Outcome
from builder.cli.release_options import published_outcome
from builder.cli.runner_options import where_of
from builder.cli.trial_options import test_of
from builder.image.recorded import Recorded
from builder.oci.reference import RegistryReference
from builder.recipe.manifest import Profile
from builder.release.entry import signer_for
from builder.release.publish import PublishOptions, publish
from builder.runners.targets import workers_for
from builder.runners.workers import HERE, Worker
from builder.serving.choice import ServerChoice
from builder.serving.client import Server
from builder.sources.opened_recipe import Recipe
from builder.support.context import Context


def workers_of(args: argparse.Namespace, default: str = "engine", *, may_share_machine: bool = False) -> list[Worker]:
    return workers_for(where_of(args), default, may_share_machine=may_share_machine)


def refuse_url_with_image(args: argparse.Namespace) -> None:
    ServerChoice(args.image, args.url)


def server_for(
    recipe: Recipe, args: argparse.Namespace, profile: Profile, folder: Path, report: dict[str, Any]
) -> AbstractContextManager[Server]:
    where = HERE if args.url else where_of(args)
    choice = ServerChoice(args.image, args.url, args.model_path, args.timeout, args.request_timeout, where)
    return ready_server(recipe, choice, profile, folder, report)


def run_publish(
    recorded: Recorded, target: RegistryReference, args: argparse.Namespace, context: Context, candidate: bool
) -> Outcome:
    signer = signer_for(args.sign, args.key, not args.no_transparency_log)
    options = PublishOptions(args.tag_template, candidate, args.force, args.dry_run, args.report, signer)
    return published_outcome(publish(recorded, target, options, context))


def check_test_options(args: argparse.Namespace) -> None:
    check_test(test_of(args), not args.no_image)


def test_for(args: argparse.Namespace, good: End, bad: End) -> Test:
    return test_between(test_of(args), good, bad)


def run(test: Sequence[argparse.Action], kept: Sequence[argparse.Action], args: argparse.Namespace) -> Outcome:
    return run_bisection(args)
