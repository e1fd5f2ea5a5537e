import argparse
from pathlib import Path

from builder import api
from builder.cli.options import add_common, given, open_recipe
from builder.cli.output import Outcome, columns, exit_code_of
from builder.cli.release_options import add_tag_options
from builder.cli.runner_options import add_worker_options, where_of
from builder.cli.server_options import add_model_options
from builder.cli.table_options import duration
from builder.cli.workload_options import add_workload_options, workload_of
from builder.ship.plan import SKIPPABLE
from builder.ship.result import Outlook, ShipResult


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="REF", nargs="?", help="REGISTRY/NAME, with or without a tag")
    add("--dry-run", action="store_true", help="show the plan, and do nothing")
    add("--rehearse", action="store_true", help="take the steps on the simulated GPU, and publish nothing")
    add(
        "--profile",
        action="append",
        default=[],
        dest="profiles",
        metavar="NAME",
        help="only this one (default: each that is for a GPU)",
    )
    add("--restart", action="store_true", help="forget what earlier runs finished")
    add("--skip", action="append", default=[], choices=list(SKIPPABLE), help="leave a step out; no gate can be")
    add("--budget", type=duration, metavar="TIME", help="for tuning, such as 90m or 2h")
    add("--search", action="store_true", help="before tuning, put each profile's fastest variant into the manifest")
    add("--search-budget", type=duration, metavar="TIME", help="of a node's time, for all profiles")
    add("--python", metavar="PATH", help="dry-run with this Python, instead of an environment of dayzero's")
    add("--out", type=Path, metavar="DIR", help="for the page and the reports (default: the last run's, or a new one)")
    add_model_options(parser)
    add_tag_options(parser)
    add_workload_options(parser)
    add_worker_options(parser)
    add_common(parser, run)


def _outlook(result: ShipResult, outlook: Outlook) -> list[str]:
    lines = ["", "not rehearsed:", *(f"  {line}" for line in outlook.not_rehearsed), ""]
    if (last := result.stopped_at) is None:
        return [*lines, "the work ahead:", *(f"  {line}" for line in outlook.work_ahead())]
    outcome = "the real run would stop at" if last.status == "fail" else "the rehearsal could not get past"
    return [*lines, f"{outcome} {last.title}: {last.summary}"]


def run(args: argparse.Namespace) -> Outcome:
    result = api.ship(
        open_recipe(args),
        args.target,
        bench=workload_of(args),
        where=where_of(args),
        **given(
            args,
            "dry_run",
            "rehearse",
            "profiles",
            "restart",
            "skip",
            "budget",
            "python",
            "out",
            "model_path",
            "timeout",
        ),
        **given(args, "search", "search_budget"),
        **given(args, "request_timeout", "tag_template", "force", "sign", "key", "transparency_log"),
    )
    rows = []
    for step in result.steps:
        status = "not reached" if step.status == "planned" and not args.dry_run else step.status.replace("-", " ")
        rows.append([step.title, status, step.summary + (" (from an earlier run)" if step.resumed else "")])
        rows += [["", "", line] for line in step.details]
    lines = columns(rows)
    if result.outlook:
        lines += _outlook(result, result.outlook)
    elif not args.dry_run:
        lines += ["", f"page: {result.page}", f"released: {result.ref}" if result.ref else "nothing is released"]
    if not args.dry_run:
        lines.append(f"verdict: {result.verdict.replace('-', ' ')}")
    return Outcome(
        result.to_json(),
        lines,
        exit_code_of(result.verdict, [line for step in result.steps for line in step.not_attached]),
    )
