import argparse
from pathlib import Path

from builder import api
from builder.bisect.bisection import DEFAULT_MOST_TRIALS
from builder.cli.options import add_common, context_of, given, manifest_of
from builder.cli.output import EXIT_CODES, Outcome
from builder.cli.runner_options import add_worker_options, where_of
from builder.cli.server_options import count
from builder.cli.trial_options import add_test_options, share, test_of

_END_HELP = "a manifest, a lock, an image, or a sglang ref; aiter:REF for one of aiter"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--good", required=True, metavar="END", help=_END_HELP)
    add("--bad", required=True, metavar="END", help="the same; if it is the older, the fix is sought")
    add("--stock", action="store_true", help="leave our patches and tables out")
    add("--commits", action=argparse.BooleanOptionalAction, help="go on from a release or an image to its commits")
    add("--confirm-only", action="store_true", help="stop once the ends are compared")
    add("--max-trials", type=count, default=DEFAULT_MOST_TRIALS, metavar="N", help="default: %(default)s")
    add("--restart", action="store_true", help="forget the trials of an interrupted run")
    add("--out", type=Path, metavar="DIR", help="for the report (default: a new folder in reports/)")
    add("--no-image", action="store_true", help="give the test only the sources")
    add("--method", choices=["auto", "source"], default="auto", help="`auto` makes a layer wherever one will do")
    add("--no-proofs", action="store_true", help="carry the patches by their text alone")
    add("--push", metavar="REPOSITORY", help="put each candidate's image there, for the nodes to pull")
    add("--confidence", type=share, default=0.95, help="for a metric or a flaky test (default: 0.95)")
    add_test_options(parser)
    add_worker_options(parser, "local for --run, else engine")
    add_common(parser, run_bisection)


def run_bisection(args: argparse.Namespace) -> Outcome:
    result = api.bisect(
        args.good,
        args.bad,
        test_of(args),
        images=not args.no_image,
        proofs=not args.no_proofs,
        where=where_of(args),
        manifest=manifest_of(args),
        context=context_of(args),
        **given(args, "stock", "commits", "confirm_only", "max_trials", "restart", "method", "push", "confidence"),
        **given(args, "out", "workspace"),
    )
    files = [f"{key}: {result.report[key]}" for key in ("plot", "report", "reproduce") if result.report[key]]
    return Outcome(result.to_json(), [*result.lines, *files], EXIT_CODES[result.verdict])
