"""The options of `bisect` that choose its test."""

import argparse

from builder.bisect.trials.choice import TrialTest
from builder.bisect.trials.gpu_judges import BENCH_METRICS
from builder.cli.options import given
from builder.cli.server_options import count, positive
from builder.measure.load import SWEEP_RATES
from builder.runners.server.timeouts import READY_SECONDS, REQUEST_SECONDS


def share(text: str) -> float:
    value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 < value < 1:
        raise argparse.ArgumentTypeError("it must be between 0 and 1, or a percentage such as 5%")
    return value


def add_test_options(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    add = parser.add_argument_group("the test").add_argument
    return [
        add("--run", dest="command", metavar="CMD", help="exit 0 is good, 125 skips, 1 to 127 is bad, more stops"),
        add("--proof", metavar="NAME", help="a proof's file, or its patch's name or number"),
        add("--smoke", nargs="?", const="full", choices=["quick", "full"], help="the GPU gate"),
        add("--metric", metavar="NAME", help=f"with --run, it prints NAME=NUMBER; without: {', '.join(BENCH_METRICS)}"),
        add("--lower-is-better", action="store_true", help="for a metric of --run"),
        add("--flaky", action="store_true", help="the test does not always give the same result"),
        add(
            "--min-change", type=share, help="a smaller one may count as none (default: 5%% of a metric, 20%% of runs)"
        ),
        add(
            "--trial-timeout",
            type=positive,
            metavar="S",
            help="a --run that takes longer is bad; for a metric, skipped",
        ),
        add("--profile", help="the serve profile"),
        add("--model-path", help="serve this folder or id instead of the manifest's model"),
        add("--allow-untuned", action="store_true", help="as for smoke"),
        add("--timeout", type=positive, default=READY_SECONDS, metavar="S", help="for a server to become ready"),
        add("--request-timeout", type=positive, default=REQUEST_SECONDS, metavar="S", help="for one reply"),
        add("--rate", type=positive, default=SWEEP_RATES[-1], help="requests a second (default: 2.4)"),
        add("--seconds", type=positive, default=180, help="how long requests arrive (default: 180)"),
        add("--input-tokens", type=count, help="as for bench"),
        add("--output-tokens", type=count, help="as for bench"),
    ]


def test_of(args: argparse.Namespace) -> TrialTest:
    return TrialTest(**given(args, *TrialTest._fields))
