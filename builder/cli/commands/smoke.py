import argparse
from pathlib import Path
from typing import Any

from builder.cli.options import add_common, context_of, open_recipe, profiles_named
from builder.cli.output import EXIT_CODES, Outcome, columns
from builder.cli.runner_options import workers_of
from builder.cli.server_options import add_server_options, count, positive, refuse_url_with_image
from builder.errors import BadInput, Unavailable
from builder.gate.need import Need
from builder.gate.report import Report
from builder.gate.servings import GATED_DEPTH
from builder.oci.reference import parse_reference
from builder.oci.stores import open_image
from builder.pipeline.smoking import SmokeOptions, not_run, run_smoke, smoke_image
from builder.recipe.accept import shape_text
from builder.recipe.loading import MAX_SOAK_CLIENTS, MAX_SOAK_SECONDS, with_limits
from builder.recipe.manifest import Manifest
from builder.release.needs import need_of
from builder.release.recorded import Recorded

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
    refuse_url_with_image(args)
    if any(depth < GATED_DEPTH for depth in args.depth):
        raise BadInput(f"the gate is for depth {GATED_DEPTH} and more", hint="it runs depth 3 itself, to compare with")
    if args.url and len(args.profile) > 1:
        raise BadInput("--url is one server, which has one profile", hint="give --profile once")
    if args.url and args.quick:
        raise BadInput("--quick runs inside an image, not against --url", hint="leave one out")
    if (args.baseline_url or args.log) and not args.url:
        raise BadInput(
            "--baseline-url and --log go with --url",
            hint="without it, the gate starts the servers and keeps their logs",
        )
    report = _report(args)
    lines = columns((check.name, check.result.replace("-", " "), check.detail) for check in report.checks)
    lines += [
        "",
        *report.accept.lines(),
        *_slow_paths(report),
        f"image: {report.image_digest or 'not known'}",
        f"report: {report.folder}",
        *_release_lines(report.release),
        f"verdict: {report.verdict.replace('-', ' ')}",
    ]
    return Outcome({**report.to_json(), "report": str(report.folder / "smoke.json")}, lines, EXIT_CODES[report.verdict])


def _report(args: argparse.Namespace) -> Report:
    if args.image and not (args.manifest or args.manifest_option) and workers_of(args)[0].uses_image:
        context = context_of(args)
        try:
            recorded = Recorded(open_image(parse_reference(args.image), context), args.image)
            need = need_of(recorded) if recorded.label("kind") else None
        except Unavailable as error:
            return not_run(args.image, error, quick=args.quick, out=args.out)
        if need:
            return smoke_image(need, _options(args, need), context)
        context.progress.say(f"{args.image} records no recipe, so the workspace's is used")
    recipe = open_recipe(args)
    return run_smoke(recipe.inputs, _options(args, recipe.manifest))


def _options(args: argparse.Namespace, recipe: Manifest | Need) -> SmokeOptions:
    return SmokeOptions(
        quick=args.quick,
        image=args.image,
        workers=workers_of(args),
        url=args.url,
        baseline_urls=args.baseline_url,
        log=args.log,
        profiles=profiles_named(recipe, list(dict.fromkeys(args.profile))),
        model=args.model_path,
        depths=args.depth,
        signatures=args.signatures,
        allow_untuned=args.allow_untuned,
        ready_seconds=args.timeout,
        patience=args.request_timeout,
        limits=with_limits(recipe.limits, vars(args)),
        out=args.out,
    )


def _slow_paths(report: Report) -> list[str]:
    shapes = {shape_text(each["shape"]): each["accepted"] for each in report.log_findings if each["shape"]}
    failing_first = sorted(shapes, key=lambda shape: bool(shapes[shape]))
    lines = [f"untuned{' (let through)' if shapes[shape] else ''}: {shape}" for shape in failing_first[:_SHOWN_SHAPES]]
    more = len(shapes) - len(lines)
    return [*lines, f"untuned: {more} more, under log_findings in the report"] if more else lines


def _release_lines(release: dict[str, Any]) -> list[str]:
    if release["why_not"]:
        return [f"release: this run does not count for one: {'; '.join(release['why_not'])}"]
    if release["ready"]:
        return ["release: the reports now show all that this image needs"]
    return ["release: not yet", *(f"  {line}" for line in release["lines"])]
