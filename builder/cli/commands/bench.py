import argparse
from typing import Any

from builder import api
from builder.cli.options import add_common, open_recipe
from builder.cli.output import EXIT_CODES, Outcome, columns
from builder.cli.server_options import add_server_options, server_of
from builder.cli.workload_options import add_workload_options, workload_of
from builder.measure.speed import points_of


def configure(parser: argparse.ArgumentParser) -> None:
    add_workload_options(parser)
    add_server_options(parser)
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    recipe = open_recipe(args)
    result = api.bench(recipe, profile=args.profile, **workload_of(args), **server_of(args))
    lines = [*_table(points_of(result.report)), *result.problems]
    steps = [f"{p['tokens_a_step']:.2f} ({name})" for name, p in points_of(result.report).items() if p["tokens_a_step"]]
    if steps:
        lines.append(f"tokens a step of speculation: {', '.join(steps)}")
    if knee := result.report["knee"]:
        lines.append(f"knee (p95 TTFT within 5 s): {knee['tokens_per_second']:.0f} tok/s/node at {knee['rate']:g} rps")
    elif result.report["sweep"]:
        lines.append("no rate met the limit on TTFT")
    lines += [f"for reference, {figures}" for figures in result.references]
    lines += [*recipe.manifest.accept.lines(), f"report: {result.path}"]
    return Outcome(result.to_json(), lines, EXIT_CODES[result.verdict])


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
