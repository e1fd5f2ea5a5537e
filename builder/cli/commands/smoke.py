import argparse
import re
from pathlib import Path

from builder import api
from builder.cli.options import add_common, context_of, given, manifest_of, open_recipe
from builder.cli.output import Outcome, columns, exit_code_of
from builder.cli.server_options import add_server_options, count, positive, server_of
from builder.gate.report import ReleaseSummary, SmokeReport
from builder.recipe.accept import shape_text
from builder.recipe.manifest_format import MAX_SOAK_CLIENTS, MAX_SOAK_SECONDS
from builder.recipe.manifest_reader import LIMIT_KEYS
from builder.support.secrets import redact

_SHOWN_SHAPES = 30


def _seconds(text: str) -> float:
    if not 0 <= float(text) <= MAX_SOAK_SECONDS:
        raise argparse.ArgumentTypeError(f"it must be from 0 to {MAX_SOAK_SECONDS}")
    return float(text)


def _clients(text: str) -> int:
    if not 1 <= int(text) <= MAX_SOAK_CLIENTS:
        raise argparse.ArgumentTypeError(f"it must be from 1 to {MAX_SOAK_CLIENTS}")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--quick", action="store_true", help="only the checks that need one GPU and no weights")
    add("--depth", type=int, action="append", default=[], help="a draft depth to gate (default: 4 and the profile's)")
    add(
        "--baseline-url",
        action="append",
        default=[],
        metavar="URL",
        help="with --url: a server at depth 3, or without speculation",
    )
    add("--log", type=Path, metavar="FILE", help="with --url: the server's log")
    add("--signatures", type=Path, action="append", default=[], metavar="FILE", help="more log signatures")
    add("--allow-untuned", action="store_true", help="let shapes that the recipe does not require fall back")
    add("--max-step-ms", type=positive, metavar="MS", help="the slowest decode step (default: the recipe's, or 250)")
    add("--long-context", type=count, metavar="WORDS", help="default: the recipe's, or 8000")
    add("--soak-seconds", type=_seconds, metavar="S", help="for each profile (default: the recipe's, or 180)")
    add("--soak-clients", type=_clients, metavar="N", help="at once, in the soak (default: the recipe's, or 16)")
    add_server_options(parser, several_profiles=True)
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    report = api.smoke(
        open_recipe(args) if manifest_of(args) else None,
        profiles=args.profile,
        depths=args.depth,
        baseline_urls=args.baseline_url,
        limits=given(args, *(key for key in LIMIT_KEYS if key in args)),
        context=context_of(args),
        **given(args, "quick", "log", "signatures", "allow_untuned", "workspace"),
        **server_of(args),
    )
    lines = columns((check.name, check.result.replace("-", " "), redact(check.detail)) for check in report.checks)
    lines += [
        "",
        *report.accept.lines(),
        *(f"cold start of {start.server}: {start.summary()}" for start in report.cold_starts),
        *_slow_paths(report),
        *_notes(report),
        f"image: {report.image_digest or 'not known'}",
        f"report: {report.folder}",
        *_release_lines(report.release),
        *report.delivery.lines(),
        f"verdict: {report.verdict.replace('-', ' ')}",
    ]
    document = {**report.to_json(), "report": str(report.folder / "smoke.json")}
    return Outcome(document, lines, exit_code_of(report.verdict, report.delivery.not_attached))


def _slow_paths(report: SmokeReport) -> list[str]:
    shapes = {shape_text(each["shape"]): each["accepted"] for each in report.log_findings if each["shape"]}
    failing_first = sorted(shapes, key=lambda shape: bool(shapes[shape]))
    lines = [f"untuned{' (let through)' if shapes[shape] else ''}: {shape}" for shape in failing_first[:_SHOWN_SHAPES]]
    more = len(shapes) - len(lines)
    return [*lines, f"untuned: {more} more, under log_findings in the report"] if more else lines


def _notes(report: SmokeReport) -> list[str]:
    """Every server of a run logs much the same, so a line is shown for the first alone."""
    lines: dict[str, str] = {}
    for each in report.log_findings:
        if each["note"]:
            where = f"{each['server']}, line {each['line']}"
            lines.setdefault(re.sub(r"\d+", "", each["text"]), f"note: {each['signature']} ({where}): {each['text']}")
    return list(lines.values())


def _release_lines(release: ReleaseSummary) -> list[str]:
    if release["why_not"]:
        return [f"release: this run does not qualify for one: {'; '.join(release['why_not'])}"]
    if release["ready"]:
        return ["release: the reports now show all that this image needs"]
    return ["release: not yet", *(f"  {line}" for line in release["lines"])]
