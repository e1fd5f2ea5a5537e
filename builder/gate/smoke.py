"""`dayzero smoke`: which servers run, in which order, and the report on them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from builder.gate import full
from builder.gate.cold_start import ColdStartWatch
from builder.gate.full import ServerResults, comparisons
from builder.gate.logcheck import AllowedFindings, examine_log
from builder.gate.quick import run_quick
from builder.gate.release_goal import ReleaseGoal, release_goal_for, release_summary
from builder.gate.report import SmokeReport, log_name, now
from builder.gate.server_checker import ServerChecker, can_be_shared, with_full_log
from builder.image.on_workers import is_loaded_here, open_target
from builder.image.recorded import ImageRecord
from builder.image.requirements.record import (
    BAKED_KERNELS_CHECK,
    GATE_EDITION,
    ReleaseRequirements,
    requirements_of_recipe,
)
from builder.image.requirements.servers import (
    SHALLOW,
    GateServer,
    at_depth,
    depth_name,
    gate_servers_for,
    own_depth,
    server_id,
)
from builder.image.requirements.settings import ALLOW_UNTUNED, GateSettings
from builder.image.requirements.signatures import read_signatures
from builder.image.started_server import StartedServer
from builder.oci.model import Image
from builder.recipe.manifest import Limits, Manifest, default_profile
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.weights import identify_weights
from builder.release.failures import attach_failures
from builder.runners.interface import Runner, Running
from builder.runners.server.client import RequestFailed, Server
from builder.runners.server.launch import NeverReady, launched, wait_until_ready
from builder.runners.server.profile import Profile
from builder.runners.server.timeouts import READY_SECONDS, REQUEST_SECONDS
from builder.runners.workers import Pool, Worker
from builder.support.context import Context
from builder.support.errors import BadInput, Unavailable
from builder.support.files import text_lines, write_atomic
from builder.support.reports import keep_report, report_folder
from builder.support.secrets import redact
from builder.support.verdicts import Check
from builder.tables.lookup import required_keys
from builder.tables.recipe_aiter import lookup_rules_of
from builder.tables.rules import JUNE_2026_RULES

RECIPES_LIMITS = Limits()  # this very object stands for the recipe's own, whatever they are


@dataclass(frozen=True)
class SmokeOptions:
    quick: bool = False
    image: str | None = None
    workers: Sequence[Worker] = (Worker(),)
    url: str | None = None
    baseline_urls: Sequence[str] = ()
    log: Path | None = None
    profiles: Sequence[Profile] = ()  # default: each that is for a GPU
    model: str | None = None
    depths: Sequence[int] = ()
    signatures: Sequence[Path] = ()
    allow_untuned: bool = False
    ready_seconds: float = READY_SECONDS
    request_timeout: float = REQUEST_SECONDS
    limits: Limits = RECIPES_LIMITS
    out: Path | None = None
    share: Callable[[StartedServer], None] | None = None


def requirements_for(inputs: Inputs) -> ReleaseRequirements:
    manifest = inputs.manifest
    rules = None
    if any(manifest.required_tokens.values()) and (rules := lookup_rules_of(inputs)) is None:
        inputs.context.progress.say("warning: this aiter's lookup could not be read; assuming that of June 2026")
    return requirements_of_recipe(
        manifest, required_keys(manifest, rules or JUNE_2026_RULES), "read" if rules else "assumed"
    )


def run_smoke(inputs: Inputs, options: SmokeOptions) -> SmokeReport:
    """Where the GPU, the engine or the server is missing, the report says "not run"; it never raises for that."""
    return _Smoke(inputs.manifest, requirements_for(inputs), options, inputs.context).run()


def smoke_image(requirements: ReleaseRequirements, options: SmokeOptions, context: Context) -> SmokeReport:
    """As `run_smoke`, with the recipe that `options.image` records. It needs no workspace."""
    return _Smoke(requirements, requirements, options, context).run()


def not_run(image: str, obstacle: Unavailable, *, quick: bool, out: Path | None) -> SmokeReport:
    """The report on an image that is out of reach."""
    report = SmokeReport("quick" if quick else "full", image, report_folder(out, "smoke"), hardware={"gpus": []})
    _note_obstacle(report, obstacle)
    report.finished = now()
    report.release = release_summary(report, None)
    report.save()
    return report


def _note_obstacle(report: SmokeReport, error: Unavailable) -> None:
    report.obstacle = error
    detail = "; ".join(filter(None, [error.message, *error.details, error.hint]))
    report.checks.append(Check("machine", "not-run", detail))


def _plan(
    requirements: ReleaseRequirements, recipe: Manifest | ReleaseRequirements, options: SmokeOptions
) -> ReleaseRequirements:
    """The need, as the options change it."""
    profiles = options.profiles or requirements.gated_profiles
    if not profiles and (requirements.profiles or not options.quick):
        profiles = [default_profile(recipe)]
    plan = replace(requirements, profiles={profile.name: profile for profile in profiles}, edition=GATE_EDITION)
    if options.quick:
        return plan
    return replace(
        plan,
        model=options.model or requirements.model,
        limits=requirements.limits if options.limits is RECIPES_LIMITS else options.limits,
        signatures=(*requirements.signatures, *read_signatures(options.signatures)),
    )


class _Smoke:
    def __init__(
        self,
        recipe: Manifest | ReleaseRequirements,
        requirements: ReleaseRequirements,
        options: SmokeOptions,
        context: Context,
    ) -> None:
        self._recipe = recipe
        self._options = options
        self._context = context
        self._requirements = requirements
        self._plan = plan = _plan(requirements, recipe, options)
        self._goal: ReleaseGoal | None = None
        self._image: Image | None = None
        if options.depths and not (options.url or options.quick):
            self._require_speculation()
        for profile in () if options.url or options.quick else plan.profiles.values():
            profile.require_one_server()
        self._gate_settings = self._settings_of_the_run()
        self._report = report = SmokeReport(
            "quick" if options.quick else "full", plan.name, report_folder(options.out, "smoke")
        )
        report.gate_settings = self._gate_settings
        report.accept = plan.accept
        report.settings = {
            "gpu": plan.gpu,
            "skipped_by_manifest": list(plan.smoke_skip),
            "allow_untuned": options.allow_untuned,
            **({"lookup_rules": plan.lookup_rules} if plan.keys else {}),
        }
        self._checker = ServerChecker(plan.limits, context.progress, plan.smoke_skip)

    def _check_log(self, name: str, log: Path | None) -> Check:
        plan = self._plan
        allowed = AllowedFindings(plan.accept, frozenset(plan.keys), lambda shape: self._options.allow_untuned)
        check, matches = examine_log(f"{name}/log", log, plan.all_signatures, allowed)
        self._report.log_findings += [{"server": name, **match.to_json()} for match in matches]
        return check

    def _require_speculation(self) -> None:
        plain = [profile.name for profile in self._plan.profiles.values() if profile.speculation is None]
        if plain and (self._options.profiles or len(plain) == len(self._plan.profiles)):
            raise BadInput(
                f"the profile {plain[0]} has no speculation", hint="leave out --depth, or name another --profile"
            )

    def _settings_of_the_run(self) -> GateSettings:
        gate_settings = self._plan.gate_settings
        if self._options.allow_untuned and not self._options.quick:
            return replace(gate_settings, excuses=gate_settings.excuses | {ALLOW_UNTUNED})
        return gate_settings

    def run(self) -> SmokeReport:
        report = self._report
        options = self._options
        try:
            if options.url:
                self._attach()
            else:
                self._in_the_image()
        except Unavailable as error:
            _note_obstacle(report, error)
        except BaseException:
            # A failure that was seen is kept, however the run ends.
            if report.verdict == "fail":
                report.checks.append(Check("run", "not-run", "it was cut short"))
                self._keep_unfinished(report)
            raise
        self._keep(report)
        return report

    def _keep(self, report: SmokeReport) -> None:
        report.finished = now()
        report.release = release_summary(report, self._goal)
        keep_report(report.to_json(), f"smoke-{report.level}", self._context.cache)
        report.save()
        if self._image:
            report.delivery = attach_failures(self._image, self._context)
            report.save()

    def _keep_unfinished(self, report: SmokeReport) -> None:
        self._keep(report)
        for line in report.delivery.lines():
            self._context.progress.say(line)

    def _identify_weights(self) -> None:
        """A folder that holds the recipe's model counts as that model."""
        options = self._options
        context = self._context
        needs_gpu = not all(profile.on_cpu for profile in self._plan.profiles.values())

        def runner_on(worker: Worker) -> Runner:
            return open_target(self._recipe, options.image, worker, context, needs_gpu=needs_gpu).runner

        weights = self._report.weights = identify_weights(
            options.model, self._requirements, options.workers, runner_on, context
        )
        if weights.why_not:
            context.progress.say(f"warning: {weights.why_not}")
        model = weights.model or f"an unknown one in {weights.folder}"
        self._gate_settings = self._report.gate_settings = replace(
            self._gate_settings, setup={**self._gate_settings.setup, "model": model}
        )

    def _in_the_image(self) -> None:
        report = self._report
        pool = Pool(self._options.workers, self._context.progress)
        report.hardware = {"gpus": []}
        if not self._options.quick:
            self._identify_weights()
        report.checks += pool.run([self._quick])[0]
        first = report.checks[0]
        report.hardware["device"] = first.detail if first.name == "gpu" and first.result != "not-run" else None
        if self._options.quick:
            return
        if report.verdict == "fail":
            report.checks.append(Check("servers", "not-run", "the quick checks failed, so no model was loaded"))
        else:
            self._launch_each(pool)

    def _quick(self, worker: Worker) -> list[Check]:
        report = self._report
        options = self._options
        context = self._context
        profiles = self._plan.profiles.values()
        on_cpu = bool(profiles) and all(profile.on_cpu for profile in profiles)
        # Without the GPU most checks cannot run, and the rest are not worth a download of tens of gigabytes.
        needs_gpu = not (on_cpu or is_loaded_here(self._recipe, options.image, worker, context))
        target = open_target(self._recipe, options.image, worker, context, needs_gpu=needs_gpu)
        report.image_digest = target.digest
        report.hardware["gpus"] = target.gpus
        report.obstacle = target.no_gpu
        report.hardware["on_cpu"] = bool(target.no_gpu) or (on_cpu and not options.quick)
        self._image = target.image
        self._goal = release_goal_for(target.image, self._gate_settings, context) if target.image else None
        report.after = self._goal.earlier_ids if self._goal else []
        with context.cache.scratch() as folder:
            log = report.folder / "quick.log"
            no_gpu = target.no_gpu.message if target.no_gpu else None
            keys = list(self._plan.keys)
            seconds = options.ready_seconds
            return run_quick(target.runner, self._recipe, keys, folder, log, seconds, context.progress, no_gpu=no_gpu)

    def _name(self, profile: Profile, depth: int) -> str:
        """Unless several profiles were asked for by name, the first one's checks go without its name."""
        is_bare = profile.name == next(iter(self._plan.profiles)) and len(self._options.profiles) < 2
        return depth_name(depth) if is_bare else f"{profile.name}-{depth_name(depth)}"

    def _launch_each(self, pool: Pool) -> None:
        report = self._report
        plan = self._plan
        planned_servers = [
            (profile, planned)
            for profile in plan.profiles.values()
            for planned in gate_servers_for(profile, plan.accept, self._options.depths)
        ]
        report.server_ids = {self._name(p, each.depth): server_id(p.name, each.depth) for p, each in planned_servers}
        report.settings |= {
            "profile": ",".join(plan.profiles),
            "model": plan.model,
            "depths": sorted({planned.depth for _, planned in planned_servers if planned.is_gated}),
            "limits": vars(plan.limits),
            "servers": {},
        }
        runs: dict[str, dict[int, ServerResults]] = {name: {} for name in plan.profiles}
        broken: set[str] = set()
        results: dict[int, list[Check]] = {}

        def examine(place: int, advance: Callable[[int], None], worker: Worker) -> None:
            profile, planned = planned_servers[place]
            if profile.name in broken:  # it would load the same weights, for minutes, to fail the same way
                return
            to_score = list(runs[profile.name].values()) if planned.scores_others else []
            has_failed = any(check.result == "fail" for checks in list(results.values()) for check in checks)
            is_shared = planned.depth == own_depth(profile) and can_be_shared(profile) and not has_failed
            observed = self._serve(profile, planned, worker, to_score, is_shared=is_shared, is_cold=place in cold)
            advance(1)
            results[place] = observed.checks
            runs[profile.name][planned.depth] = observed
            broken.update([] if observed.decoded else [profile.name])
            # The other servers may take hours, in which this process can be killed, or the image be promoted.
            if len(results) < len(planned_servers) and any(check.result == "fail" for check in observed.checks):
                so_far = [*report.checks, *observed.checks, Check("run", "not-run", "it had not ended")]
                self._keep_unfinished(replace(report, checks=so_far))

        last = [place for place, (_, planned) in enumerate(planned_servers) if planned.scores_others]
        first = [place for place in range(len(planned_servers)) if place not in last]
        if self._options.share:  # that takes long, so the other depths show their faults before it
            first.sort(key=lambda place: planned_servers[place][1].is_soaked)
        # Each profile's own server must find its baked kernels. Without any, the first one's serve the others.
        own_servers = [
            place for place in first if planned_servers[place][1].depth == own_depth(planned_servers[place][0])
        ]
        cold = own_servers if plan.bakes_kernels and own_servers else first[:1]
        try:
            with self._context.progress.counting("the gate's servers", len(planned_servers)) as advance:
                pool.run([partial(examine, place, advance) for place in first])
                pool.run([partial(examine, place, advance) for place in last])
        finally:  # a lost node takes back nothing that the other servers have shown
            report.checks += [check for _, checks in sorted(results.items()) for check in checks]
            for profile, planned in planned_servers:
                if profile.name not in broken and planned.depth in (own := runs[profile.name]):
                    report.checks += comparisons(own[planned.depth], planned, own)

    def _serve(
        self,
        profile: Profile,
        planned: GateServer,
        worker: Worker,
        to_score: Sequence[ServerResults],
        *,
        is_shared: bool,
        is_cold: bool,
    ) -> ServerResults:
        report = self._report
        options = self._options
        progress = self._context.progress
        name = self._name(profile, planned.depth)
        log = report.folder / log_name(name)
        target = open_target(self._recipe, options.image, worker, self._context, needs_gpu=not profile.on_cpu)
        if target.digest != report.image_digest:
            raise Unavailable("the image changed while it was being tested", hint="name it by digest with --image")
        progress.say(f"starting {profile.name} ({depth_name(planned.depth)}) on {worker.name}")
        served = with_full_log(at_depth(profile, planned.depth))
        watch = ColdStartWatch(name, ImageRecord(target.image, self._plan.name) if target.image else None)
        is_cold = is_cold and target.image is not None  # otherwise the caches are the machine's own
        at_the_end: list[Check] = []

        def before_stop(running: Running) -> None:
            at_the_end.append(self._check_log(name, log))
            if is_cold and observed.decoded:
                report.cold_starts.append(watch.finish())
            if self._plan.bakes_kernels and planned.depth == own_depth(profile) and observed.decoded:
                at_the_end.append(
                    watch.check(f"{name}/{BAKED_KERNELS_CHECK}", profile.name, self._plan.accept, report.folder)
                )
            if is_shared and options.share and all(each.result != "fail" for each in (*observed.checks, *at_the_end)):
                options.share(StartedServer(server, worker, target, report.weights, running.settle))

        try:
            with launched(
                target.runner,
                served,
                self._plan.model,
                log,
                options.ready_seconds,
                options.request_timeout,
                progress,
                before_stop,
                start_with="image" if is_cold else "kept",
                when_ready=watch.when_ready,
            ) as server:
                if is_cold:
                    with suppress(RequestFailed):  # the checks that follow say what is wrong
                        watch.ask_for_a_token(server)
                report.settings["servers"][name] = {**server.settings(), "worker": worker.name}
                observed = self._checker.examine(name, server, planned, to_score=to_score)
        except (NeverReady, RequestFailed) as error:
            return ServerResults(name, [Check(f"{name}/starts", "fail", error.message), self._check_log(name, log)], [])
        checks = [Check(f"{name}/starts", "pass", "it became ready"), *observed.checks, *at_the_end]
        return replace(observed, checks=checks)

    def _attach(self) -> None:
        report = self._report
        options = self._options
        checker = self._checker
        profile = next(iter(self._plan.profiles.values()))
        planned_servers = gate_servers_for(profile, self._plan.accept)
        depths = list(options.depths) or [planned.depth for planned in planned_servers if planned.is_gated]
        server, *others = (Server(url, options.request_timeout) for url in (str(options.url), *options.baseline_urls))
        baselines: dict[int, ServerResults] = {}
        try:
            for each in (server, *others):
                wait_until_ready(each, options.ready_seconds, self._context.progress)
            report.settings |= {"depths": sorted(depths), "limits": vars(self._plan.limits)}
            report.settings["servers"] = {"server": server.settings()}
            if any(full.depth_of(other) not in (0, SHALLOW) for other in others):
                raise BadInput(
                    f"a --baseline-url server runs neither at depth {SHALLOW} nor without speculation",
                    hint="start it as one of those",
                )
            found = full.depth_of(server)
            planned = GateServer(found if found in depths else max(depths), is_gated=True, is_soaked=True)
            observed = checker.examine("server", server, planned, depths)
            for other in others:
                depth = full.depth_of(other)
                baseline = GateServer(depth, is_gated=False, is_soaked=False)
                baselines[depth] = checker.examine(depth_name(depth), other, baseline, to_score=[observed])
        except (NeverReady, RequestFailed) as error:
            report.checks.append(Check("server/starts", "fail", error.message))
        else:
            report.checks += [check for run in (observed, *baselines.values()) for check in run.checks]
            report.checks += comparisons(observed, planned, baselines)
        report.checks.append(self._check_log("server", options.log))
        if options.log:
            write_atomic(report.folder / "server.log", (redact(line).encode() for line in text_lines(options.log)))
