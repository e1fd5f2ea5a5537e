"""`dayzero bench`."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from builder.image.started_server import StartedServer
from builder.measure import load
from builder.measure.load import SINGLE_STREAM, SWEEP, Workload
from builder.measure.measured_server import Measurement, new_report, ready_server, save_report
from builder.measure.power import sampling_watts
from builder.measure.prompts import Prompts, TextPrompts, read_text
from builder.measure.references import references_for
from builder.recipe.manifest import Manifest, default_profile, profiles_named
from builder.recipe.sources.opened_recipe import Recipe
from builder.runners.server.choice import ServerChoice
from builder.runners.server.client import Server
from builder.runners.server.profile import Profile
from builder.runners.server.timeouts import READY_SECONDS, REQUEST_SECONDS
from builder.runners.targets import site_of, workers_for
from builder.runners.workers import HERE, Where
from builder.support.errors import BadInput, CheckFailed, DayzeroError, Unavailable
from builder.support.files import readable_json, sha256, write_atomic
from builder.support.http import host_of, is_loopback
from builder.support.reports import report_folder
from builder.support.secrets import redact_document
from builder.support.verdicts import Verdict

MAX_REQUESTS_A_RATE = 20_000


def _measured(measure: Callable[[], dict[str, Any]], server: ServerChoice, price: float | None) -> dict[str, Any]:
    # amd-smi sees this machine's GPUs, which say nothing of a server elsewhere.
    is_here = is_loopback(host_of(server.url)) if server.url else site_of(workers_for(server.where)[0]).is_this_machine
    with sampling_watts(is_here) as watts:
        point = measure()
    return with_costs(point, price, watts)


def with_costs(point: Mapping[str, Any], price: float | None, watts: Sequence[float] = ()) -> dict[str, Any]:
    rate = point["tokens_per_second"]
    return {
        **point,
        "tokens_per_dollar": rate * 3600 / price if price else None,
        "tokens_per_joule": rate / statistics.fmean(watts) if any(watts) else None,
    }


def new_bench_report(
    recipe: Recipe, single: Workload, sweep: Workload, seconds: float, text: str | None
) -> dict[str, Any]:
    settings: dict[str, object] = {"single_stream": vars(single), "sweep": vars(sweep), "seconds": seconds}
    if text:
        settings["text"] = sha256(text.encode())[:16]
    nothing_yet: dict[str, Any] = {"single_stream": None, "sweep": [], "knee": None, "stopped": None}
    return {**new_report("bench", recipe), "settings": settings, **nothing_yet}


def points_of(report: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    single = {"single": report["single_stream"]} if report["single_stream"] else {}
    return single | {f"{point['rate']:g} rps": point for point in report["sweep"]}


def check_workload(
    *,
    rates: Sequence[float] = load.SWEEP_RATES,
    seconds: float = load.SECONDS_A_RATE,
    requests: int = load.SINGLE_STREAM_REQUESTS,
    cache_hit_rate: float = SWEEP.cache_hit_rate,
    input_tokens: int | None = None,
    workload: str = "all",
    prompts: str = "text",
    data: str | Path | None = None,
    **others: object,
) -> str | None:
    """Takes the arguments of `bench`. Returns the text of its prompts, if they are of text."""
    if not (0 <= cache_hit_rate < 1 and requests > 0 and 0 < max(rates, default=0) * seconds <= MAX_REQUESTS_A_RATE):
        raise BadInput(
            "the workload is out of range",
            hint=f"use a hit rate from 0 to below 1, and 1 to {MAX_REQUESTS_A_RATE} requests a rate",
        )
    longest = input_tokens or (SINGLE_STREAM if workload == "single-stream" else SWEEP).input_tokens
    return read_text(data, longest) if data or prompts == "text" else None


def _profiles_to_measure(manifest: Manifest, name: str | None) -> tuple[Profile, Profile]:
    """For the single stream, and for the sweep."""
    if name:
        (profile,) = profiles_named(manifest, [name])
        return profile, profile
    default = default_profile(manifest)
    return default, manifest.profiles.get("throughput", default)


def _measurement(
    report: dict[str, Any], path: Path, obstacle: DayzeroError | None, references: Sequence[str]
) -> Measurement:
    problems = [f"{name}: {problem}" for name, point in points_of(report).items() for problem in point["problems"]]
    verdict: Verdict = "pass"
    if problems or isinstance(obstacle, CheckFailed):
        verdict = "fail"
    elif obstacle:
        verdict = "not-run"
    if obstacle:
        problems.append(f"stopped before the end: {obstacle.message}")
    return Measurement(report, path, verdict, problems, references)


def bench(
    recipe: Recipe,
    *,
    workload: Literal["all", "single-stream", "sweep"] = "all",
    rates: Sequence[float] = load.SWEEP_RATES,
    seconds: float = load.SECONDS_A_RATE,
    requests: int = load.SINGLE_STREAM_REQUESTS,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    cache_hit_rate: float = SWEEP.cache_hit_rate,
    price: float | None = None,
    prompts: Literal["random", "text"] = "text",
    data: str | Path | None = None,
    profile: str | None = None,
    image: str | None = None,
    url: str | None = None,
    model_path: str | None = None,
    timeout: float = READY_SECONDS,
    request_timeout: float = REQUEST_SECONDS,
    where: Where = HERE,
    out: str | Path | None = None,
    started: StartedServer | None = None,
) -> Measurement:
    """Measure a single stream and a sweep of request rates. Finished results are kept if the server dies.

    `started` is a server of `profile` that the gate has running.
    """
    choice = ServerChoice(image, url, model_path, timeout, request_timeout, where)
    text = check_workload(
        rates=rates,
        seconds=seconds,
        requests=requests,
        cache_hit_rate=cache_hit_rate,
        input_tokens=input_tokens,
        workload=workload,
        prompts=prompts,
        data=data,
    )
    manifest = recipe.manifest
    progress = recipe.context.progress
    latency, throughput = _profiles_to_measure(manifest, profile)
    single, sweep = load.workloads(input_tokens, output_tokens, cache_hit_rate)
    references = references_for(manifest.model, recipe.workspace) if (single, sweep) == (SINGLE_STREAM, SWEEP) else []
    folder = report_folder(Path(out) if out else None, "bench")
    report = new_bench_report(recipe, single, sweep, seconds, text)

    def save_so_far() -> None:
        write_atomic(folder / "bench.json", readable_json(redact_document(report | {"stopped": "it has not ended"})))

    def measure_single(server: Server, made: Prompts) -> None:
        with progress.counting("single stream", requests) as advance:
            report["single_stream"] = _measured(
                partial(load.single_stream, server, single, requests, made, advance), choice, price
            )
        save_so_far()

    def measure_sweep(server: Server, made: Prompts) -> None:
        for rate in sorted(set(rates)):
            with progress.lasting(f"{rate:g} requests a second", seconds):
                report["sweep"].append(
                    _measured(partial(load.open_loop, server, sweep, rate, seconds, made), choice, price)
                )
            report["knee"] = load.knee_of(report["sweep"])
            save_so_far()

    work: dict[str, list[Callable[[Server, Prompts], None]]] = {}  # by profile, since a server takes minutes to start
    if workload != "sweep":
        work[latency.name] = [measure_single]
    if workload != "single-stream":
        work.setdefault(throughput.name, []).append(measure_sweep)
    obstacle = None
    try:
        for name, measures in work.items():
            with ready_server(
                recipe, choice, latency if name == latency.name else throughput, folder, report, started
            ) as server:
                if not text and server.info().get("speculative_algorithm"):
                    progress.say("warning: speculation on random token ids runs at another speed than on real text")
                made = TextPrompts(text, server) if text else load.RANDOM
                for measure in measures:
                    measure(server, made)
    except (CheckFailed, Unavailable) as error:
        if not (report["single_stream"] or report["sweep"]):
            raise
        obstacle = error
        report["stopped"] = error.message
    path = save_report(report, folder, recipe)

    return _measurement(report, path, obstacle, references)
