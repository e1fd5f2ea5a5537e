"""Running trials on a node: a server's start, a look at its answers, and `bench`'s workload."""

import random
import re
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from builder.gate import full
from builder.gate.logcheck import AllowedFindings, examine_log
from builder.gate.server_checker import ServerChecker, with_full_log
from builder.image.on_workers import open_target
from builder.image.requirements.servers import GateServer, at_depth, depth_name, own_depth
from builder.image.requirements.signatures import load_signatures
from builder.measure import load
from builder.measure.load import Workload
from builder.measure.prompts import Prompts, TextPrompts
from builder.measure.speed import MAX_REQUESTS_A_RATE, new_bench_report, with_costs
from builder.recipe.sources.opened_recipe import Recipe
from builder.runners.server.choice import ServerChoice
from builder.runners.server.client import RequestFailed, Server
from builder.runners.server.launch import launched
from builder.runners.server.profile import Profile
from builder.runners.site import Target
from builder.runners.workers import Worker
from builder.search.candidates import Aim
from builder.search.knee import LatencyLimit, knees
from builder.search.rounds import ServerTrial, TrialResult
from builder.search.sharing import Turns, at_once, side_by_side
from builder.search.state import Figures
from builder.support.errors import CheckFailed
from builder.support.files import readable_json, write_atomic
from builder.support.secrets import redact, redact_document
from builder.support.verdicts import Check

_FEWEST_REQUESTS = 2
_OF_SPEED = ("/steady", "/step-time", "/on-gpu", "/not-slower-than-depth-3", "/not-slower-than-no-speculation")
Measured = tuple[TrialResult, Figures | None]


@dataclass(frozen=True)
class SearchWorkload:
    aim: Aim
    workload: Workload
    limit: LatencyLimit
    seconds: float  # for which requests arrive at one rate
    requests: int  # in one measurement of a single stream
    text: str | None  # of the prompts; None for random tokens


@dataclass(frozen=True)
class TrialRunner:
    recipe: Recipe
    work: SearchWorkload
    choice: ServerChoice
    profiles: Mapping[str, Profile]  # by candidate
    folder: Path
    price: float | None

    def _target(self, profile: Profile, worker: Worker) -> Target:
        recipe = self.recipe
        return open_target(recipe.manifest, self.choice.image, worker, recipe.context, needs_gpu=not profile.on_cpu)

    def gpus_of(self, trial: ServerTrial, worker: Worker) -> list[str]:
        return self._target(self.profiles[trial.candidate], worker).gpus or []

    def _folder_of(self, trial: ServerTrial) -> Path:
        stage = re.sub(r"\W+", "-", trial.stage.partition(" of ")[0])
        rival = self.profiles.get(trial.stage.partition(" of ")[2])
        return self.folder / self.profiles[trial.candidate].name / (f"{stage}-of-{rival.name}" if rival else stage)

    def _started(
        self, profile: Profile, target: Target, log: Path, began: list[float]
    ) -> AbstractContextManager[Server]:
        """`began` gains the moment at which it had its node."""
        choice = self.choice
        log.parent.mkdir(parents=True, exist_ok=True)
        return launched(
            target.runner,
            profile,
            choice.model_path or self.recipe.manifest.model,
            log,
            choice.timeout,
            choice.request_timeout,
            self.recipe.context.progress,
            when_started=lambda: began.append(time.monotonic()),
        )

    def _single_stream(
        self, server: Server, trial: ServerTrial, report: dict[str, Any]
    ) -> tuple[list[float], dict[str, Any]]:
        work = self.work
        count = trial.measurements * work.requests
        point = load.single_stream(server, work.workload, count, self._prompts(server), seed=trial.stage)
        report["single_stream"] = with_costs(point, self.price)
        if point["success_rate"] < 1:
            raise RequestFailed(point["problems"][0])
        seconds = point["samples"]["seconds"]
        groups = [seconds[start : start + work.requests] for start in range(0, count, work.requests)]
        return [work.workload.output_tokens / statistics.fmean(group) for group in groups], point

    def _throughput(
        self, server: Server, trial: ServerTrial, report: dict[str, Any], rate: float
    ) -> tuple[list[float], dict[str, Any]]:
        work = self.work
        prompts = self._prompts(server)

        def run(rate: float) -> dict[str, Any]:
            point = with_costs(load.open_loop(server, work.workload, round(rate, 4), work.seconds, prompts), self.price)
            report["sweep"].append(point)
            return point

        # A rate fixes when its requests arrive, so each trial begins at another.
        rate *= random.Random(str(trial)).uniform(0.95, 1.05)
        possible = (_FEWEST_REQUESTS / work.seconds, MAX_REQUESTS_A_RATE / work.seconds)
        if not (found := knees(run, work.limit, rate, trial.measurements, possible)):
            raise CheckFailed("it misses the limit on latency at every rate")
        report["knee"] = load.knee_of(report["sweep"])
        meeting = [point for point in report["sweep"] if work.limit.is_met_by(point)]
        nearest = min(meeting, key=lambda point: abs(point["rate"] - found[-1].rate))
        return [knee.tokens_per_second for knee in found], nearest

    def _prompts(self, server: Server) -> Prompts:
        return TextPrompts(self.work.text, server) if self.work.text else load.RANDOM

    def _measure(
        self, server: Server, trial: ServerTrial, target: Target, rate: float
    ) -> tuple[tuple[float, ...], Figures]:
        if wrong := full.wrong_answers(server):
            raise CheckFailed(f"it answers wrongly: {wrong}")
        work = self.work
        report = new_bench_report(self.recipe, work.workload, work.workload, work.seconds, work.text)
        report |= {"image_digest": target.digest, "hardware": {"gpus": target.gpus, "on_cpu": server.is_on_cpu()}}
        report["servers"][trial.candidate] = server.settings()
        if work.aim == "throughput":
            scores, point = self._throughput(server, trial, report, rate)
        else:
            scores, point = self._single_stream(server, trial, report)
        path = self._folder_of(trial) / "bench.json"
        write_atomic(path, readable_json(redact_document(report)))
        pace = point["decode_tokens_per_second"]
        return tuple(scores), Figures(point["ttft"]["p95"], pace and 1 / pace, point.get("rate"), str(path))

    def _trial(self, trial: ServerTrial, profile: Profile, worker: Worker, rate: float, turn: Turns) -> Measured:
        began: list[float] = []
        try:
            target = self._target(profile, worker)
            with self._started(profile, target, self._folder_of(trial) / "server.log", began) as server:
                start_seconds = time.monotonic() - began[0]
                turn.wait_for_the_others()
                scores, figures = self._measure(server, trial, target, rate)
                turn.wait_for_the_others()
        except CheckFailed as error:
            seconds = (time.monotonic() - began[0]) / turn.count if began else 0.0
            return TrialResult(trial, seconds=seconds, failure=redact(error.message)), None
        finally:
            turn.leave()
        seconds = time.monotonic() - began[0]
        return TrialResult(trial, scores, seconds / turn.count, start_seconds / turn.count), figures

    def measure(self, trials: Sequence[ServerTrial], worker: Worker, rate: float) -> list[Measured]:
        """Several share the node. None is measured while another loads its weights or is stopped."""
        profiles = side_by_side([self.profiles[trial.candidate] for trial in trials])
        turns = Turns(len(trials))
        self._target(profiles[0], worker)  # the image is brought there once
        tasks = [
            partial(self._trial, trial, profile, worker, rate, turns)
            for trial, profile in zip(trials, profiles, strict=True)
        ]
        return at_once(tasks)

    def check(self, trial: ServerTrial, worker: Worker) -> Measured:
        """The gate's checks on tokens and on the log. Its report is not the gate's, so a failure is not the image's."""
        manifest = self.recipe.manifest
        profile = with_full_log(self.profiles[trial.candidate])
        target = self._target(profile, worker)
        checker = ServerChecker(manifest.limits, self.recipe.context.progress, manifest.smoke_skip)
        allowed = AllowedFindings(manifest.accept, frozenset(), lambda shape: True)
        planned = GateServer(own_depth(profile), is_gated=True, is_soaked=False)
        observed: dict[int, full.ServerResults] = {}
        checks: list[Check] = []
        seconds = 0.0
        for depth in dict.fromkeys([planned.depth, 0]):
            name = depth_name(depth)
            log = self._folder_of(trial) / f"{name}.log"
            began: list[float] = []
            try:
                with self._started(at_depth(profile, depth), target, log, began) as server:
                    role = planned if depth == planned.depth else GateServer(0, is_gated=False, is_soaked=False)
                    observed[depth] = checker.examine(name, server, role, to_score=list(observed.values()))
                    signatures = load_signatures(manifest.log_signatures)
                    checks += [*observed[depth].checks, examine_log(f"{name}/log", log, signatures, allowed)[0]]
            except CheckFailed as error:
                return TrialResult(trial, seconds=seconds, failure=redact(f"{name}: {error.message}")), None
            seconds += time.monotonic() - began[0]
        checks += full.comparisons(observed[planned.depth], planned, observed)
        others = [check for check in checks if check.result != "pass" and not check.name.endswith(_OF_SPEED)]
        others.sort(key=lambda check: check.result != "fail")
        failure = redact(f"the gate's {others[0].name}: {others[0].detail}") if others else None
        return TrialResult(trial, seconds=seconds, failure=failure), None
