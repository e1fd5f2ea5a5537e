"""The options of commands that start a server or attach to one."""

import argparse
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from builder.bench.comparing import REPORT_FORMAT
from builder.cli.options import Recipe
from builder.cli.runner_options import add_runner_options, workers_of
from builder.errors import BadInput
from builder.pipeline.records import keep_report
from builder.pipeline.targets import open_target
from builder.recipe.manifest import Profile
from builder.serving.client import Server
from builder.serving.launching import launched, wait_until_ready
from builder.support.files import readable_json, write_atomic
from builder.support.progress import Progress


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("it must be above 0")
    return float(text)


def count(text: str) -> int:
    if not 0 <= int(text) <= 10**7:
        raise argparse.ArgumentTypeError("it must be from 0 to 10,000,000")
    return int(text)


def add_server_options(parser: argparse.ArgumentParser, *, several_profiles: bool = False) -> None:
    add_runner_options(parser)
    parser.add_argument("--url", help="attach to this server instead of starting one")
    if several_profiles:
        parser.add_argument("--profile", action="append", default=[], help="a serve profile; it may be given again")
    else:
        parser.add_argument("--profile", help="the manifest's serve profile")
    parser.add_argument("--model-path", help="serve this folder or id instead of the manifest's model")
    parser.add_argument(
        "--timeout", type=positive, default=3600, metavar="S", help="for a server to become ready (default: 3600)"
    )
    parser.add_argument(
        "--request-timeout", type=positive, default=300, metavar="S", help="for one reply (default: 300)"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the report (default: a new folder in reports/)")


def refuse_url_with_image(args: argparse.Namespace) -> None:
    if args.url and args.image:
        raise BadInput(
            "--url and --image exclude each other: we cannot tell which image a server runs", hint="leave one out"
        )


def new_report(kind: str, recipe: Recipe) -> dict[str, Any]:
    return {
        "format": REPORT_FORMAT,
        "kind": kind,
        "manifest": recipe.manifest.name,
        "image_digest": None,
        "hardware": {},
        "servers": {},
        "accepted": recipe.manifest.accept.to_json(),
    }


def _describe(server: Server, name: str, report: dict[str, Any], progress: Progress) -> None:
    report["servers"][name] = server.settings()
    if server.is_on_cpu():
        report["hardware"]["on_cpu"] = True
        progress.say("warning: the server runs on the CPU, so these figures say nothing about a GPU")


@contextmanager
def server_for(
    recipe: Recipe, args: argparse.Namespace, profile: Profile, folder: Path, report: dict[str, Any]
) -> Iterator[Server]:
    """A ready server, described in the report."""
    refuse_url_with_image(args)
    progress = recipe.context.progress
    if args.url:
        wait_until_ready(server := Server(args.url, args.request_timeout), args.timeout, progress)
        _describe(server, "server", report, progress)
        yield server
        return
    worker, *others = workers_of(args)
    if others:
        raise BadInput("a measurement runs on one node", hint="name one --runner, and leave out --workers")
    target = open_target(recipe.manifest, args.image, worker, recipe.context, needs_gpu=not profile.on_cpu)
    report["image_digest"], report["hardware"]["gpus"] = target.digest, target.gpus
    model, log = args.model_path or recipe.manifest.model, folder / f"{profile.name}.log"
    with launched(target.runner, profile, model, log, args.timeout, args.request_timeout, progress) as server:
        _describe(server, profile.name, report, progress)
        yield server


def save_report(report: dict[str, Any], folder: Path, recipe: Recipe) -> Path:
    path = folder / f"{report['kind']}.json"
    write_atomic(path, readable_json(report))
    keep_report(report, report["kind"], recipe.context.cache)
    return path
