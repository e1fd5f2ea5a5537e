"""The tests that serve a candidate on GPUs: the smoke gate, and a figure of `bench`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from builder.bisect.candidates.workspaces import PreparedCandidate
from builder.bisect.search.noise import Noise
from builder.bisect.trials.judges import FAIL, PASS, Reading, measured
from builder.gate.smoke import SmokeOptions, run_smoke
from builder.image.on_workers import open_target
from builder.image.requirements.record import BAKED_KERNELS_CHECK
from builder.measure import load
from builder.measure.load import SINGLE_STREAM, SWEEP
from builder.measure.prompts import TextPrompts, read_text
from builder.recipe.manifest import Manifest, default_profile
from builder.runners.server.client import RequestFailed
from builder.runners.server.launch import NeverReady, launched
from builder.runners.workers import Worker
from builder.support.files import readable_json, write_atomic
from builder.support.verdicts import overall


class BenchMetric(NamedTuple):
    under_load: bool
    lower_is_better: bool
    path: tuple[str, ...]
    unit: str


BENCH_METRICS = {
    "throughput": BenchMetric(True, False, ("tokens_per_second",), "tok/s/node"),
    "decode": BenchMetric(False, False, ("decode_tokens_per_second",), "tok/s of one stream"),
    "ttft": BenchMetric(True, True, ("ttft", "p95"), "s to the first token, p95"),
    "inter-token": BenchMetric(True, True, ("inter_token", "p95"), "s between tokens, p95"),
}


def _lacks(manifest: Manifest, profile: str | None) -> Reading | None:
    return (None, f"it has no profile {profile}") if profile and profile not in manifest.profiles else None


@dataclass(frozen=True)
class SmokeJudge:
    options: SmokeOptions
    profile: str | None
    required_tokens: Mapping[str, tuple[int, ...]]
    noise: Noise

    def judge(self, prepared: PreparedCandidate, worker: Worker, folder: Path) -> Reading:
        manifest = prepared.inputs.manifest
        if skipped := _lacks(manifest, self.profile):
            return skipped
        required = {name: tokens for name, tokens in self.required_tokens.items() if name in manifest.profiles}
        profiles = [manifest.profiles[self.profile]] if self.profile else []
        if not profiles and manifest.profiles:  # one profile: a search runs the gate many times
            profiles = [default_profile(manifest)]
        options = replace(self.options, image=prepared.image, workers=[worker], profiles=profiles, out=folder)
        report = run_smoke(prepared.inputs.with_manifest(replace(manifest, required_tokens=required)), options)
        if report.obstacle:  # the machine's fault, not the candidate's
            raise report.obstacle
        # Captured kernels fit few candidates, and the others are no worse for that.
        checks = [c for c in report.checks if c.result != "not-run" or not c.name.endswith(BAKED_KERNELS_CHECK)]
        verdict = overall({check.result for check in checks})
        if verdict == "pass":
            return PASS, f"{len(checks)} checks pass"
        first = next(check for check in checks if check.result == verdict)
        return FAIL if verdict == "fail" else None, f"{first.name}: {first.detail}"


@dataclass(frozen=True)
class BenchJudge:
    metric: BenchMetric
    noise: Noise
    serving: SmokeOptions
    profile: str | None
    rate: float
    seconds: float
    input_tokens: int | None
    output_tokens: int | None
    random_prompts: bool = False

    def judge(self, prepared: PreparedCandidate, worker: Worker, folder: Path) -> Reading:
        manifest = prepared.inputs.manifest
        context = prepared.inputs.context
        if skipped := _lacks(manifest, self.profile):
            return skipped
        name = self.profile or ("throughput" if self.metric.under_load else "")
        profile = manifest.profiles.get(name) or default_profile(manifest)
        usual = SWEEP if self.metric.under_load else SINGLE_STREAM
        workload = usual.sized(self.input_tokens, self.output_tokens)
        serving = self.serving
        text = read_text(None, workload.input_tokens)  # on random tokens, speculation has another speed
        runner = open_target(manifest, prepared.image, worker, context, needs_gpu=not profile.on_cpu).runner
        model = serving.model or manifest.model
        log = folder / "server.log"
        try:
            with launched(
                runner, profile, model, log, serving.ready_seconds, serving.request_timeout, context.progress
            ) as server:
                prompts = load.RANDOM if self.random_prompts else TextPrompts(text, server)
                if self.metric.under_load:
                    point = load.open_loop(server, workload, self.rate, self.seconds, prompts)
                else:
                    point = load.single_stream(server, workload, load.SINGLE_STREAM_REQUESTS, prompts)
        except (NeverReady, RequestFailed) as error:
            return None, error.message
        write_atomic(folder / "measured.json", readable_json(point))
        if point["success_rate"] < 1:
            return None, point["problems"][0]
        value: Any = point
        for key in self.metric.path:
            value = value[key]
        return measured(value or 0.0, "; ".join([self.metric.unit, *point["problems"]]))
