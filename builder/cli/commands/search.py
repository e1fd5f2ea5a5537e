import argparse
from pathlib import Path

from builder import api
from builder.cli.options import add_common, given, open_recipe
from builder.cli.output import EXIT_CODES, Outcome, columns
from builder.cli.runner_options import add_runner_options, where_of
from builder.cli.server_options import add_model_options, count, positive
from builder.cli.table_options import duration
from builder.cli.workload_options import add_request_options, requests_of
from builder.measure.load import KNEE_SECONDS, SINGLE_STREAM_REQUESTS
from builder.search.entry import SECONDS_A_RATE
from builder.search.result import CandidateResult, SearchResult
from builder.support.shorten import first_lines, human_time

_SHOWN = 5


def numbers(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--aim", choices=["throughput", "single-stream"], help="default: that of the profile")
    add("--profile", help="the one to improve (default: the first that has the aim, or else is for throughput)")
    add("--dry-run", action="store_true", help="show the plan, and use no GPU")
    add("--budget", type=duration, metavar="TIME", help="of a node's time, over all workers and runs, such as 6h")
    add("--tune", action="store_true", help="tune the finalists, and list their tables in the manifest")
    add("--write", action="store_true", help="put the winner into the manifest")
    add("--restart", action="store_true", help="forget the trials of earlier runs")
    add("--push", metavar="REF", help="where a cluster's nodes get the image that --tune builds")
    add("--python", metavar="PATH", help="dry-run with this Python, instead of an environment of dayzero's")
    add("--out", type=Path, metavar="DIR", help="for the page and the reports (default: the last run's, or a new one)")
    add = parser.add_argument_group("the candidates").add_argument
    add("--tp", type=numbers, default=[], metavar="SIZES", help="with commas (default: 1,2,4,8)")
    add("--depths", type=numbers, default=[], help="of drafts, with commas; 0 is no speculation")
    add("--vary", action="append", default=[], metavar="NAME[=A,B]", help="a flag without its dashes, or a variable")
    workload = parser.add_argument_group("the workload")
    add = workload.add_argument
    add("--max-ttft", type=positive, default=KNEE_SECONDS, metavar="S", help="at p95 (default: %(default)g)")
    add("--max-inter-token", type=positive, metavar="S", help="at p95 (default: no limit)")
    add("--seconds", type=positive, default=SECONDS_A_RATE, help="at one rate of requests (default: %(default)g)")
    add(
        "--requests",
        type=count,
        default=SINGLE_STREAM_REQUESTS,
        help="in one measurement of a single stream (default: 8)",
    )
    add_request_options(workload)
    add_runner_options(parser)
    add_model_options(parser)
    add_common(parser, run)


def _remark(candidate: CandidateResult) -> str:
    if candidate.untuned and not (candidate.left_out or candidate.failure):
        return f"untuned: {first_lines(candidate.untuned, 1)[0][:90]}" + (" ..." if len(candidate.untuned) > 1 else "")
    return candidate.status


def _table(result: SearchResult) -> list[str]:
    rows = [["candidate", result.unit if result.page else "", ""]]
    for each in sorted(
        result.candidates, key=lambda each: (bool(each.left_out or each.failure), -(each.tokens_per_second or 0))
    ):
        name = f"{each.name} (present)" if each is result.candidates[0] else each.name
        rows.append([name, f"{each.tokens_per_second:.1f}" if each.tokens_per_second else "", _remark(each)])
    return columns(rows)


def run(args: argparse.Namespace) -> Outcome:
    recipe = open_recipe(args)
    result = api.search(
        recipe,
        where=where_of(args),
        **given(args, "aim", "profile", "tp", "depths", "vary", "max_ttft", "max_inter_token", "seconds", "requests"),
        **given(args, "budget", "dry_run", "tune", "write", "restart", "push", "python", "out"),
        **given(args, "image", "model_path", "timeout", "request_timeout"),
        **requests_of(args),
    )
    lines = [*_table(result), "", *first_lines([f"not checked: {line}" for line in result.not_checked], _SHOWN)]
    if result.page:
        lines += [
            f"{result.server_starts} server starts, {human_time(result.node_seconds)} of a node",
            f"page: {result.page}",
        ]
    lines += [*result.notes, result.summary]
    if result.is_written:
        lines.append(f"{recipe.manifest.path.name} has it as {result.profile}; next: dayzero build")
    elif result.winner:
        lines.append("to put it into the manifest, run this again with --write")
    return Outcome(result.to_json(), lines, EXIT_CODES[result.verdict])
