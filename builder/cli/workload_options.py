"""What `bench`, `search` and `ship` measure."""

import argparse
from typing import Any

from builder.cli.options import given
from builder.cli.server_options import count, positive
from builder.measure import load
from builder.measure.load import SWEEP


def add_workload_options(parser: argparse.ArgumentParser) -> None:
    workload = parser.add_argument_group("the workload")
    add = workload.add_argument
    add("--workload", choices=["all", "single-stream", "sweep"], default="all")
    add(
        "--rates",
        type=lambda text: [positive(rate) for rate in text.split(",")],
        default=load.SWEEP_RATES,
        help="requests a second, with commas",
    )
    add(
        "--seconds",
        type=positive,
        default=load.SECONDS_A_RATE,
        help="how long requests arrive at each rate (default: 180)",
    )
    add("--requests", type=count, default=load.SINGLE_STREAM_REQUESTS, help="for the single stream (default: 8)")
    add_request_options(workload)


def add_request_options(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--input-tokens", type=count, help="default: 10,000 for the single stream, 20,000 for the sweep")
    add("--output-tokens", type=count, help="default: 1,500 and 1,000")
    add("--cache-hit-rate", type=float, default=SWEEP.cache_hit_rate, help="of the sweep's prompts (default: 0.6)")
    add("--prompts", choices=["random", "text"], default="text", help="real text (default), or random token ids")
    add("--data", metavar="FILE", help="take the text from this file: plain, .json or .jsonl")
    add("--price", type=positive, metavar="DOLLARS", help="of the node for an hour")


def workload_of(args: argparse.Namespace) -> dict[str, Any]:
    return {**given(args, "workload", "rates", "seconds", "requests"), **requests_of(args)}


def requests_of(args: argparse.Namespace) -> dict[str, Any]:
    return given(args, "input_tokens", "output_tokens", "cache_hit_rate", "prompts", "data", "price")
