"""The full gate as far as the simulated GPU can take it: its servers, their requests, and the check of their logs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from builder.audit.shapes import for_model
from builder.dryrun.analysis import analyse_run
from builder.dryrun.model_files import ModelFiles
from builder.dryrun.record import DryRun
from builder.dryrun.runner import DryRunner
from builder.dryrun.simulator.events import JobFinished, LogKept
from builder.gate.logcheck import AllowedFindings, examine_log
from builder.gate.report import log_name
from builder.gate.server_checker import with_full_log
from builder.gate.smoke import requirements_for
from builder.image.requirements.servers import at_depth, depth_name, gate_servers_for, own_depth
from builder.recipe.accept import Shape, shape_text
from builder.recipe.sources.inputs import Inputs
from builder.runners.server.profile import Profile
from builder.ship import rehearsed_requests
from builder.ship.plan import BENCH, ShipOptions
from builder.ship.state import ShipStep
from builder.support.files import readable_json, write_atomic
from builder.support.json_records import as_json
from builder.support.shorten import counted, first_lines
from builder.support.verdicts import Check

_SHOWN = 10


@dataclass(frozen=True)
class RehearsedGate:
    inputs: Inputs
    ship_options: ShipOptions
    model: ModelFiles
    runner: DryRunner

    def _serve(self, profile: Profile) -> list[DryRun]:
        manifest = self.inputs.manifest
        (profile,) = for_model([profile], self.model.checkpoint)
        planned = {each.depth: each for each in gate_servers_for(profile, manifest.accept)}
        settings = self.runner.run(self.model, profile, "resolved").settings

        def serve(served: Profile) -> DryRun:
            requests = rehearsed_requests.of_the_gate(planned[own_depth(served)], manifest.limits, settings)
            if not self.ship_options.skips(BENCH):
                requests |= rehearsed_requests.of_the_bench(self.ship_options.bench)
            return self.runner.serve(self.model, served, requests)

        servers = [with_full_log(at_depth(profile, depth)) for depth in planned]
        return self.runner.for_each(f"rehearsing the servers of {profile.name}", servers, serve)

    def run(
        self, name: str, profile: Profile, folder: Path, excuses: Callable[[Shape], bool], *, is_tuned: bool
    ) -> ShipStep:
        """A step with the checks and the log's findings as the gate's report has them."""
        requirements = requirements_for(self.inputs)
        allowed = AllowedFindings(requirements.accept, frozenset(requirements.keys if is_tuned else ()), excuses)
        checks: list[Check] = []
        findings = []
        not_rehearsed: list[str] = []
        runs = self._serve(profile)
        for run in runs:
            server = depth_name(own_depth(run.profile))
            analysis = analyse_run(run, self.model, self.runner)
            faults = [
                each for each in analysis.findings if not requirements.accept.reason_for_finding(each.kind, each.text)
            ]
            if is_tuned:  # the untuned server had none, and a real tuner drops a kernel that raises
                not_rehearsed += [f"with a kernel that won by a made-up time: {fault.message}" for fault in faults]
            else:
                checks += [Check(f"{server}/{fault.kind}", "fail", fault.message) for fault in faults]
            not_rehearsed += analysis.unchecked
            log = folder / log_name(server)
            write_atomic(log, (kept.text.encode() for kept in run.all(LogKept)))
            if run.all(JobFinished):
                check, matches = examine_log(f"{server}/log", log, requirements.all_signatures, allowed)
                findings += [{"server": server, **match.to_json()} for match in matches]
            else:  # it ends in the traceback of a fault that is named above, or is the simulator's
                check = Check(f"{server}/log", "not-run", "the server did not get to its last request")
            checks.append(check)
        data = {
            "checks": as_json(checks),
            "log_findings": findings,
            "not_rehearsed": not_rehearsed,
            "weight_bytes": runs[0].weight_bytes * profile.tp,
        }
        report = folder / "logs.json"
        write_atomic(report, readable_json(data))
        untuned = {shape_text(each["shape"]) for each in findings if each["shape"]}
        summary = f"the logs of {counted(len(runs), 'server')} pass, with {counted(len(untuned), 'untuned shape')}"
        step = ShipStep(name, "ok", summary, [], profile.name, str(report), data)
        for result in ("fail", "not-run"):
            if others := [check for check in checks if check.result == result]:
                details = first_lines([f"{check.name}: {check.detail}" for check in others], _SHOWN)
                words = "fails" if result == "fail" else "could not run"
                return replace(step, status=result, summary=f"{others[0].name} {words}", details=details)
        return step
