import argparse
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from builder.bench import load
from builder.bench.load import SINGLE_STREAM, SWEEP
from builder.bench.power import sampling_watts
from builder.cli.options import add_common, open_recipe, profiles_named
from builder.cli.output import Outcome, columns
from builder.cli.runner_options import workers_of
from builder.cli.server_options import add_server_options, count, new_report, positive, save_report, server_for
from builder.errors import BadInput, CheckFailed, Unavailable
from builder.pipeline.records import report_folder
from builder.pipeline.smoking import default_profile
from builder.support.files import readable_json, write_atomic
from builder.support.http import host_of, is_loopback

_MAX_REQUESTS_A_RATE = 20_000
_REFERENCE = (
    "for reference, Wafer published 213 tok/s single stream and 2626 tok/s/node at 2.4 rps for GLM-5.2 on eight MI355X"
)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workload", choices=["all", "single-stream", "sweep"], default="all")
    add(
        "--rates",
        type=lambda text: [positive(rate) for rate in text.split(",")],
        default=load.SWEEP_RATES,
        help="requests a second, with commas",
    )
    add("--seconds", type=positive, default=180, help="how long requests arrive at each rate (default: 180)")
    add("--requests", type=count, default=load.SINGLE_STREAM_REQUESTS, help="for the single stream (default: 8)")
    add("--input-tokens", type=count, help="default: 10,000 for the single stream, 20,000 for the sweep")
    add("--output-tokens", type=count, help="default: 1,500 and 1,000")
    add("--cache-hit-rate", type=float, default=SWEEP.cache_hit_rate, help="of the sweep's prompts (default: 0.6)")
    add("--price", type=positive, metavar="DOLLARS", help="of the node for an hour")
    add_server_options(parser)
    add_common(parser, run)


def _measured(args: argparse.Namespace, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    # amd-smi sees this machine's GPUs, which say nothing of a server elsewhere.
    worker = workers_of(args)[0]
    is_here = is_loopback(host_of(args.url)) if args.url else worker.kind != "slurm" and not worker.host
    with sampling_watts(is_here) as watts:
        point = measure()
    rate = point["tokens_per_second"]
    point["tokens_per_dollar"] = rate * 3600 / args.price if args.price else None
    point["tokens_per_joule"] = rate / statistics.fmean(watts) if any(watts) else None
    return point


def run(args: argparse.Namespace) -> Outcome:
    if not 0 <= args.cache_hit_rate < 1 or not args.requests or max(args.rates) * args.seconds > _MAX_REQUESTS_A_RATE:
        raise BadInput(
            "the workload is out of range",
            hint=f"use a hit rate from 0 to below 1, and 1 to {_MAX_REQUESTS_A_RATE} requests a rate",
        )
    recipe = open_recipe(args)
    manifest, progress = recipe.manifest, recipe.context.progress
    chosen = profiles_named(manifest, [args.profile] if args.profile else [])
    latency = chosen[0] if chosen else default_profile(manifest)
    throughput = chosen[0] if chosen else manifest.profiles.get("throughput", latency)
    single = SINGLE_STREAM.sized(args.input_tokens, args.output_tokens)
    sweep = replace(SWEEP.sized(args.input_tokens, args.output_tokens), cache_hit_rate=args.cache_hit_rate)
    folder, report = report_folder(args.out, "bench"), new_report("bench", recipe)
    report |= {
        "settings": {"single_stream": vars(single), "sweep": vars(sweep), "seconds": args.seconds},
        "single_stream": None,
        "sweep": [],
        "knee": None,
        "stopped": None,
    }

    def save_so_far() -> None:
        write_atomic(folder / "bench.json", readable_json(report | {"stopped": "it has not ended"}))

    obstacle = None
    try:
        if args.workload != "sweep":
            with server_for(recipe, args, latency, folder, report) as server, progress.task("single stream"):
                report["single_stream"] = _measured(args, partial(load.single_stream, server, single, args.requests))
                save_so_far()
        if args.workload != "single-stream":
            with server_for(recipe, args, throughput, folder, report) as server:
                for rate in sorted(set(args.rates)):
                    with progress.task(f"{rate:g} requests a second"):
                        point = _measured(args, partial(load.open_loop, server, sweep, rate, args.seconds))
                    report["sweep"].append(point)
                    report["knee"] = load.knee_of(report["sweep"])
                    save_so_far()
    except (CheckFailed, Unavailable) as error:
        if not (report["single_stream"] or report["sweep"]):
            raise
        obstacle, report["stopped"] = error, error.message
    path = save_report(report, folder, recipe)

    points = {"single": report["single_stream"]} if report["single_stream"] else {}
    points |= {f"{point['rate']:g} rps": point for point in report["sweep"]}
    problems = [f"{name}: {problem}" for name, point in points.items() for problem in point["problems"]]
    exit_code = CheckFailed.exit_code if problems else obstacle.exit_code if obstacle else 0
    problems += [f"stopped before the end: {obstacle.message}"] if obstacle else []
    lines = [*_table(points), *problems]
    if report["sweep"]:
        knee = report["knee"]
        lines.append(
            f"knee (p95 TTFT within 5 s): {knee['tokens_per_second']:.0f} tok/s/node at {knee['rate']:g} rps"
            if knee
            else "no rate is under the knee"
        )
    lines += [_REFERENCE] * ("GLM-5.2" in manifest.model and (single, sweep) == (SINGLE_STREAM, SWEEP))
    return Outcome({**report, "report": str(path)}, [*lines, *manifest.accept.lines(), f"report: {path}"], exit_code)


def _table(points: dict[str, dict[str, Any]]) -> list[str]:
    def shown(value: float | None, form: str, scale: float = 1) -> str:
        return "not run" if value is None else format(value * scale, form)

    rows = [
        [
            "",
            "tok/s/node",
            "tok/s a request",
            "TTFT p50/p95 s",
            "inter-token p50/p95 ms",
            "succeeded",
            "cache hits",
            "tok/$",
            "tok/J",
        ]
    ]
    for name, p in points.items():
        first, gaps = (
            "/".join(shown(p[key][q], ".2f", scale) for q in ("p50", "p95"))
            for key, scale in (("ttft", 1), ("inter_token", 1000))
        )
        shares = (shown(p[key], ".0%") for key in ("success_rate", "cache_hit_rate"))
        speeds = (shown(p[key], ".1f") for key in ("tokens_per_second", "decode_tokens_per_second"))
        rows.append(
            [
                name,
                *speeds,
                first,
                gaps,
                *shares,
                shown(p["tokens_per_dollar"], ",.0f"),
                shown(p["tokens_per_joule"], ".3f"),
            ]
        )
    return columns(rows)
