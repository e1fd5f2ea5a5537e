"""`dayzero smoke`: which servers run, in which order, and the report on them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from builder.errors import BadInput, Unavailable
from builder.gate import full
from builder.gate.full import GATED_DEPTH, Limits, Observed
from builder.gate.logcheck import check_log, load_signatures
from builder.gate.quick import required_keys, run_quick
from builder.gate.report import Check, Report
from builder.moe.rules import JUNE_2026_RULES
from builder.moe.table import Key
from builder.pipeline.records import keep_report, report_folder
from builder.pipeline.tables import lookup_rules_of
from builder.pipeline.targets import is_loaded_here, open_target
from builder.recipe.manifest import Manifest, Profile
from builder.runners.workers import Pool, Worker
from builder.serving.client import RequestFailed, Server
from builder.serving.launching import NeverReady, launched, wait_until_ready
from builder.sources.inputs import Inputs
from builder.support.files import file_chunks, write_atomic
from builder.support.progress import Progress

_SHALLOW = GATED_DEPTH - 1


@dataclass(frozen=True)
class SmokeOptions:
    quick: bool = False
    image: str | None = None
    workers: Sequence[Worker] = (Worker(),)
    url: str | None = None
    baseline_urls: Sequence[str] = ()
    log: Path | None = None
    profiles: Sequence[Profile] = ()
    model: str | None = None
    depths: Sequence[int] = ()
    signatures: Sequence[Path] = ()
    allow_untuned: bool = False
    ready_seconds: float = 3600
    patience: float = 300
    limits: Limits = field(default_factory=Limits)
    out: Path | None = None


def at_depth(profile: Profile, depth: int) -> Profile:
    spec = profile.speculation
    if spec is None or depth == spec.steps:
        return profile
    return replace(profile, speculation=replace(spec, steps=depth, draft_tokens=depth + 1) if depth else None)


def default_profile(manifest: Manifest) -> Profile:
    if not manifest.profiles:
        raise BadInput(f"{manifest.path} has no serve profile", hint="add one under [profiles]")
    return min(manifest.profiles.values(), key=lambda profile: profile.speculation is None)


def _name(depth: int) -> str:
    return f"depth-{depth}" if depth else "no-speculation"


def run_smoke(inputs: Inputs, options: SmokeOptions) -> Report:
    """Where the GPU, the engine or the server is missing, the report says "not run"; it never raises for that."""
    manifest, context = inputs.manifest, inputs.context
    signatures = load_signatures([*manifest.log_signatures, *options.signatures])
    report = Report("quick" if options.quick else "full", manifest.name, report_folder(options.out, "smoke"))
    report.settings = {
        "gpu": manifest.gpu,
        "skipped_by_manifest": list(manifest.smoke_skip),
        "allow_untuned": options.allow_untuned,
    }

    required = _required_keys(inputs, report)

    def log_check(name: str, log: Path | None) -> Check:
        return check_log(f"{name}/log", log, signatures, lambda key: options.allow_untuned and key not in required)

    try:
        if options.url:
            _attach(manifest, options, report, log_check, context.progress)
        else:
            pool = Pool(options.workers, context.progress)
            report.hardware = {"gpus": []}
            report.checks += pool.run([partial(_quick, inputs, options, required, report)])[0]
            first = report.checks[0]
            report.hardware["device"] = first.detail if first.name == "gpu" and first.result != "not-run" else None
            if not options.quick and report.verdict == "fail":
                report.checks.append(Check("servers", "not-run", "the quick checks failed, so no model was loaded"))
            elif not options.quick:
                _launch_each(inputs, options, pool, report, log_check)
    except Unavailable as error:
        report.obstacle = error
        report.checks.append(
            Check("machine", "not-run", "; ".join(filter(None, [error.message, *error.details, error.hint])))
        )
    report.save()
    keep_report(report.to_json(), f"smoke-{report.level}", context.cache)
    return report


def _required_keys(inputs: Inputs, report: Report) -> list[Key]:
    if not any(inputs.manifest.required_tokens.values()):
        return []
    rules = lookup_rules_of(inputs)
    report.settings["lookup_rules"] = "read" if rules else "assumed"
    if rules is None:
        inputs.context.progress.say("warning: this aiter's lookup could not be read; assuming that of June 2026")
    return required_keys(inputs.manifest, rules or JUNE_2026_RULES)


def _depths(profile: Profile, options: SmokeOptions) -> list[int]:
    if profile.speculation is None:
        if options.depths and not options.url:
            raise BadInput(
                f"the profile {profile.name} has no speculation", hint="leave out --depth, or name another --profile"
            )
        return list(options.depths) or [0]
    return sorted(set(options.depths or (GATED_DEPTH, max(profile.speculation.steps, GATED_DEPTH))))


def _comparisons(deep: Observed, baselines: dict[int, Observed]) -> list[Check]:
    speeds = [full.compare_speed(deep, baselines.get(depth), _name(depth)) for depth in (_SHALLOW, 0)]
    return [full.compare_output(deep, baselines.get(0)), *speeds]


def _quick(inputs: Inputs, options: SmokeOptions, required: list[Key], report: Report, worker: Worker) -> list[Check]:
    manifest, context = inputs.manifest, inputs.context
    profiles = options.profiles or ([default_profile(manifest)] if manifest.profiles else [])
    on_cpu = bool(profiles) and all(profile.on_cpu for profile in profiles)
    # Without the GPU most checks cannot run, and the rest are not worth a download of tens of gigabytes.
    needs_gpu = not (on_cpu or is_loaded_here(manifest, options.image, worker, context))
    target = open_target(manifest, options.image, worker, context, needs_gpu=needs_gpu)
    report.image_digest, report.hardware["gpus"], report.obstacle = target.digest, target.gpus, target.no_gpu
    report.hardware["on_cpu"] = bool(target.no_gpu) or (on_cpu and not options.quick)
    with context.cache.scratch() as folder:
        log, no_gpu = report.folder / "quick.log", target.no_gpu.message if target.no_gpu else None
        return run_quick(
            target.runner, manifest, required, folder, log, options.ready_seconds, context.progress, no_gpu=no_gpu
        )


def _launch_each(
    inputs: Inputs, options: SmokeOptions, pool: Pool, report: Report, log_check: Callable[[str, Path], Check]
) -> None:
    manifest, progress = inputs.manifest, inputs.context.progress
    profiles, model = options.profiles or [default_profile(manifest)], options.model or manifest.model
    depths = {profile.name: _depths(profile, options) for profile in profiles}
    report.settings |= {
        "profile": ",".join(depths),
        "model": model,
        "depths": sorted({depth for own in depths.values() for depth in own}),
        "limits": vars(options.limits),
        "servers": {},
    }
    runs: dict[str, dict[int, Observed]] = {name: {} for name in depths}
    broken: set[str] = set()

    def examine(profile: Profile, depth: int, worker: Worker) -> list[Check]:
        if profile.name in broken:  # it would load the same weights, for minutes, to fail the same way
            return []
        name = (f"{profile.name}-" if len(profiles) > 1 else "") + _name(depth)
        log = report.folder / (re.sub(r"[^\w.-]", "_", name) + ".log")
        target = open_target(manifest, options.image, worker, inputs.context, needs_gpu=not profile.on_cpu)
        if target.digest != report.image_digest:
            raise Unavailable("the image changed while it was being tested", hint="name it by digest with --image")
        progress.say(f"starting {profile.name} ({_name(depth)}) on {worker.name}")
        served = at_depth(profile, depth)
        try:
            with launched(
                target.runner, served, model, log, options.ready_seconds, options.patience, progress
            ) as server:
                report.settings["servers"][name] = {**server.settings(), "worker": worker.name}
                with progress.task(f"examining {name}"):
                    observed = full.observe(name, server, [depth], options.limits)
        except (NeverReady, RequestFailed) as error:
            broken.add(profile.name)
            return [Check(f"{name}/starts", "fail", error.message), log_check(name, log)]
        runs[profile.name][depth] = observed
        broken.update([] if observed.decoded else [profile.name])
        return [Check(f"{name}/starts", "pass", "it became ready"), *observed.checks, log_check(name, log)]

    servers = [
        partial(examine, profile, depth)
        for profile in profiles
        for depth in [*depths[profile.name], *([_SHALLOW, 0] if any(depths[profile.name]) else [])]
    ]
    report.checks += [check for checks in pool.run(servers) for check in checks]
    for name, own in runs.items():
        gated = [] if name in broken else filter(None, depths[name])
        report.checks += [check for depth in gated for check in _comparisons(own[depth], own)]


def _attach(
    manifest: Manifest,
    options: SmokeOptions,
    report: Report,
    log_check: Callable[[str, Path | None], Check],
    progress: Progress,
) -> None:
    depths = _depths(next(iter(options.profiles), None) or default_profile(manifest), options)
    server, *others = (Server(url, options.patience) for url in (str(options.url), *options.baseline_urls))
    baselines: dict[int, Observed] = {}
    try:
        for each in (server, *others):
            wait_until_ready(each, options.ready_seconds, progress)
        report.settings |= {"depths": depths, "limits": vars(options.limits), "servers": {"server": server.settings()}}
        if any(full.depth_of(other) not in (0, _SHALLOW) for other in others):
            raise BadInput(
                f"a --baseline-url server runs neither at depth {_SHALLOW} nor without speculation",
                hint="start it as one of those",
            )
        with progress.task("examining the server"):
            observed = full.observe("server", server, depths, options.limits)
            for other in others:
                depth = full.depth_of(other)
                baselines[depth] = full.observe(_name(depth), other, [depth], options.limits)
    except (NeverReady, RequestFailed) as error:
        report.checks.append(Check("server/starts", "fail", error.message))
    else:
        report.checks += [check for run in (observed, *baselines.values()) for check in run.checks]
        report.checks += _comparisons(observed, baselines) if any(depths) else []
    report.checks.append(log_check("server", options.log))
    if options.log:
        write_atomic(report.folder / "server.log", file_chunks(options.log))
