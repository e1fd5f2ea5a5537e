"""`sampling-ignored`: a profile that would take the top token whatever a request's temperature and top_p."""

from collections.abc import Iterator

from builder.dryrun.findings import Finding
from builder.dryrun.record import DryRun
from builder.dryrun.simulator.events import RequestServed, VerifyReadTemperature
from builder.recipe.manifest import Manifest


def ignored_sampling(run: DryRun, manifest: Manifest, unchecked: list[str]) -> Iterator[Finding]:
    profile = run.profile
    algorithm = run.settings.get("speculative_algorithm")
    if not algorithm or not run.has_started or run.all(VerifyReadTemperature):
        return
    if not any(served.name == "sampled" and served.verified_drafts for served in run.all(RequestServed)):
        unchecked.append(f"{profile.name}: whether it samples while it speculates: no sampled request was verified")
        return
    yield Finding(
        "sampling-ignored",
        str(manifest.path),
        1,
        f"{profile.name} ({profile.layout}): {algorithm} verifies drafts greedily, whatever the request asks for",
        "temperature and top_p are ignored with no error, and the gate's `sampling` check fails",
        "keep patch 0003 in the series; from sglang 0.5.21, use EAGLE with topk = 1 and no token map",
        {"profile": profile.name},
    )
