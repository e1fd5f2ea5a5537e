"""The options of commands that start a server or attach to one."""

import argparse
import math
from pathlib import Path
from typing import Any

from builder.cli.options import given
from builder.cli.runner_options import add_runner_options, where_of
from builder.runners.server.timeouts import READY_SECONDS, REQUEST_SECONDS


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
    add_model_options(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the report (default: a new folder in reports/)")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model-path", help="serve this folder or id; for a release it must hold the recipe's model")
    parser.add_argument(
        "--timeout",
        type=positive,
        default=READY_SECONDS,
        metavar="S",
        help="for a server to become ready (default: %(default)s)",
    )
    parser.add_argument(
        "--request-timeout",
        type=positive,
        default=REQUEST_SECONDS,
        metavar="S",
        help="for one reply (default: %(default)s)",
    )


def server_of(args: argparse.Namespace) -> dict[str, Any]:
    return {**given(args, "image", "url", "model_path", "timeout", "request_timeout", "out"), "where": where_of(args)}
