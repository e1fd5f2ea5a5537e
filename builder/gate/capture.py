"""Serving a profile with the gate's requests, to keep the kernels that it compiles."""

from pathlib import Path

from builder.gate.cold_start import ColdStart, ColdStartWatch
from builder.gate.server_checker import ServerChecker, with_full_log
from builder.gate.smoke import SmokeOptions
from builder.image.kernels.capture import Capture, profile_hash
from builder.image.on_workers import open_target
from builder.image.recorded import ImageRecord
from builder.image.requirements.servers import GateServer, own_depth
from builder.recipe.sources.inputs import Inputs
from builder.runners.interface import Running
from builder.runners.server.launch import launched
from builder.runners.server.profile import Profile
from builder.runners.workers import Worker
from builder.support.errors import CheckFailed, Unavailable


def capture_kernels(
    inputs: Inputs, profile: Profile, options: SmokeOptions, log: Path, worker: Worker
) -> tuple[Capture, ColdStart]:
    """Its answers are not judged: that is for the gate, on the image that is released."""
    manifest = inputs.manifest
    progress = inputs.context.progress
    target = open_target(manifest, options.image, worker, inputs.context, needs_gpu=not profile.on_cpu)
    assert target.image
    watch = ColdStartWatch(profile.name, ImageRecord(target.image, str(options.image)))
    captures = []

    def keep(running: Running) -> None:
        if watch.finish().compiled_at_start is None:
            raise Unavailable(watch.start.summary(), hint=f"read {log}")
        captures.append(watch.capture({profile.name: profile_hash(profile, manifest.model)}))

    progress.say(f"starting {profile.name} on {worker.name}, to capture its kernels")
    with launched(
        target.runner,
        with_full_log(profile),
        options.model or manifest.model,
        log,
        options.ready_seconds,
        options.request_timeout,
        progress,
        keep,
        start_with="capture",
        when_ready=watch.when_ready,
    ) as server:
        watch.ask_for_a_token(server)
        planned = GateServer(own_depth(profile), is_gated=True, is_soaked=True)
        observed = ServerChecker(manifest.limits, progress, manifest.smoke_skip).examine(profile.name, server, planned)
        if not observed.decoded:
            raise CheckFailed(f"the server stopped answering: {observed.checks[-1].detail}", hint=f"read {log}")
    return captures[0], watch.start
