"""The options that say where jobs run."""

import argparse

from builder.runners.workers import Where
from builder.support.plugins import RUNNERS


def add_worker_options(parser: argparse.ArgumentParser, default: str = "engine") -> list[argparse.Action]:
    add = parser.add_argument_group("where jobs run").add_argument
    places = f"{', '.join(RUNNERS)}, or ssh://HOST, which may be given once for each node (default: {default})"
    containers = ["auto", "pyxis", "apptainer", "none"]
    return [
        add("--runner", action="append", default=[], metavar="WHERE", help=places),
        add("--workers", type=int, metavar="N", help="jobs at a time (default: one for each runner)"),
        add("--slurm-option", action="append", default=[], metavar="OPTION", help="as in --slurm-option=--time=90"),
        add("--slurm-container", choices=containers, default="auto", help="`none` runs what the nodes have installed"),
    ]


def add_runner_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image", metavar="REF", help="default: the manifest's latest build")
    add_worker_options(parser)


def where_of(args: argparse.Namespace) -> Where:
    return Where(args.runner, args.workers, args.slurm_option, args.slurm_container)
