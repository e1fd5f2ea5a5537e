"""What ship.html shows of a run of `ship`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from builder.measure.charts import SweepCharts, sweep_charts
from builder.measure.compare import Comparison
from builder.recipe.manifest import Manifest
from builder.recipe.upstreams import UPSTREAMS
from builder.ship import plan
from builder.ship.state import ShipStep, step_that_stopped
from builder.support.pages import render
from builder.support.shorten import human_time


class _ImagePart(NamedTuple):
    name: str
    summary: str
    details: Sequence[str] = ()


class _TuningGain(NamedTuple):
    untuned: ShipStep
    comparison: Comparison | None = None
    sweeps: SweepCharts | None = None


def _in_words(status: str) -> str:
    return {"planned": "not reached", "not-run": "not run"}.get(status, status)


def _time_of(step: ShipStep) -> str:
    if step.status in ("planned", "skipped"):
        return ""
    taken = human_time(step.seconds)
    return f"{taken}, earlier" if step.resumed else taken


def _contents(build: Mapping[str, Any], manifest: Manifest) -> Iterator[_ImagePart]:
    labels = build["labels"]
    yield _ImagePart("image", build["digest"])
    yield _ImagePart("base", build["base"]["image"], [build["base"]["digest"]])
    for name in UPSTREAMS:
        pin = (labels.get(f"dayzero.{name}.{part}") for part in ("release", "commit", "from"))
        yield _ImagePart(name, ", ".join(filter(None, pin)))
    for stage in build["stages"]:
        if stage["name"] not in (*UPSTREAMS, "base", "image", "lock", "gate", "dry run"):
            yield _ImagePart(stage["name"], stage["summary"], stage["details"])
    if tables := json.loads(labels.get("dayzero.tables", "[]")):
        names = (f"{each['name']} at {each['commit'][:12]}" if "commit" in each else each["name"] for each in tables)
        yield _ImagePart("rows from", ", ".join(names))
    for profile in manifest.profiles.values():
        yield _ImagePart(f"serve {profile.name}", profile.layout, [" ".join(profile.server_args(manifest.model))])
    if accepted := manifest.accept.lines():
        yield _ImagePart("known gaps", f"{len(accepted)} are accepted", accepted)


def _tuning_gains(steps: Sequence[ShipStep], comparisons: Mapping[str, Comparison]) -> Iterator[_TuningGain]:
    tuned = {step.profile: step.data for step in steps if step.name == plan.BENCH}
    for untuned in (step for step in steps if step.name == plan.BASELINE):
        if comparison := comparisons.get(str(untuned.profile)):
            sweeps = sweep_charts(["untuned", "tuned"], [untuned.data, tuned[untuned.profile]])
            yield _TuningGain(untuned, comparison, sweeps)
        else:
            yield _TuningGain(untuned)


def _figures(report: Mapping[str, Any]) -> dict[str, str]:
    single = report["single_stream"]
    knee = report["knee"]
    figures = {"single stream, tok/s": f"{single['tokens_per_second']:.1f}"} if single else {}
    if report["sweep"]:
        if knee:
            figures["at the knee, tok/s/node"] = f"{knee['tokens_per_second']:.0f} at {knee['rate']:g} rps"
        else:
            figures["at the knee, tok/s/node"] = "no knee"
    for point in report["sweep"]:
        wait = "no reply" if point["ttft"]["p95"] is None else f"TTFT p95 {point['ttft']['p95']:.2f} s"
        figures[f"{point['rate']:g} rps, tok/s/node"] = f"{point['tokens_per_second']:.0f} ({wait})"
    return figures


def _headline(manifest: Manifest, steps: Sequence[ShipStep]) -> tuple[str, str]:
    if steps[-1].status == "ok":
        return f"{manifest.name} is released", steps[-1].summary
    if last := step_that_stopped(steps):
        return (
            f"{manifest.name} is not released",
            f"It stopped at {last.title} ({_in_words(last.status)}): {last.summary}",
        )
    return f"{manifest.name} is not released", "The run was interrupted."


def ship_page(manifest: Manifest, steps: Sequence[ShipStep], comparisons: Mapping[str, Comparison]) -> str:
    def finished(*names: str) -> list[ShipStep]:
        return [step for step in steps if step.name in names and step.data]

    headline, outcome = _headline(manifest, steps)
    builds = finished(plan.BUILD, plan.REBUILD, plan.BAKE, plan.REBUILD_AGAIN, plan.BAKE_AGAIN)
    benches = finished(plan.BENCH)
    labels = [f"{step.profile} ({manifest.profiles[str(step.profile)].layout})" for step in benches]
    figures = [_figures(step.data) for step in benches]
    return render(
        "ship/templates/ship.html",
        headline=headline,
        outcome=outcome,
        manifest=manifest,
        steps=steps,
        contents=list(_contents(builds[-1].data, manifest)) if builds else [],
        gates=finished(plan.QUICK_GATE, plan.FULL_GATE),
        tuning=list(_tuning_gains(steps, comparisons)),
        profiles=sweep_charts(labels, [step.data for step in benches]),
        figures=figures,
        measures=list(dict.fromkeys(name for each in figures for name in each)),
        evals=finished(plan.EVAL),
        in_words=_in_words,
        time_of=_time_of,
    )
