"""What `ship` is asked for, and the steps that this comes to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from builder.gate.server_checker import can_be_shared
from builder.image.requirements.servers import gate_servers_for
from builder.measure.accuracy import profile_for
from builder.recipe.kernels_section import kernels_section
from builder.recipe.manifest import Manifest
from builder.runners.server.profile import Profile
from builder.runners.server.timeouts import READY_SECONDS, REQUEST_SECONDS
from builder.runners.workers import HERE, Where
from builder.ship.state import ShipStep

DRY_RUN = "dry run"
BUILD = "build"
REHEARSAL = "rehearsal"
WEIGHTS = "weights"
UNTUNED_LOG = "untuned servers"  # a rehearsal has this in the quick gate's place
QUICK_GATE = "quick gate"
SEARCH = "search"
TUNE = "tune"
ADD = "add tables"
REBUILD = "rebuild"
CAPTURE = "capture kernels"
BAKE = "bake kernels"
FULL_GATE = "full gate"
# These are added if that gate fails only on shapes or kernels that nothing had shown before.
FIRST_GATE = "first gate"
TUNE_AGAIN = "tune from the log"
ADD_AGAIN = "add those tables"
REBUILD_AGAIN = "rebuild again"
CAPTURE_AGAIN = "capture again"
BAKE_AGAIN = "bake again"
BENCH = "bench"
BASELINE = "bench untuned"
EVAL = "eval"
PUBLISH = "publish"
SKIPPABLE = {
    "audit": (DRY_RUN, REHEARSAL),
    "rehearsal": (REHEARSAL,),
    "tune": (TUNE, ADD, REBUILD),
    "capture": (CAPTURE, BAKE),
    "bench": (BENCH, BASELINE),
    "untuned": (BASELINE,),
}
_FOR_A_GPU = (DRY_RUN, REHEARSAL, TUNE, ADD, REBUILD)


@dataclass(frozen=True)
class ShipOptions:
    target: str | None  # a rehearsal needs none
    profiles: Sequence[Profile]
    skip: Sequence[str] = ()
    budget: float | None = None
    model_path: str | None = None
    python: str | Path | None = None
    timeout: float = READY_SECONDS
    request_timeout: float = REQUEST_SECONDS
    where: Where = HERE
    bench: Mapping[str, Any] = field(default_factory=dict)  # arguments of api.bench
    release: Mapping[str, Any] = field(default_factory=dict)  # and of api.publish
    search: bool = False
    search_budget: float | None = None

    def skips(self, name: str) -> bool:
        return self.why_skipped(name) is not None

    def why_skipped(self, name: str) -> str | None:
        if any(name in SKIPPABLE[word] for word in self.skip):
            return "left out by --skip"
        if name in _FOR_A_GPU and not self.gpu_profiles:
            return "no profile is for a GPU"
        return None

    @property
    def gpu_profiles(self) -> list[Profile]:
        return [profile for profile in self.profiles if not profile.on_cpu]


def captures_kernels(manifest: Manifest, ship_options: ShipOptions) -> bool:
    return kernels_section(manifest.sections) is not None and not ship_options.skips(CAPTURE)


def server_starts(manifest: Manifest, ship_options: ShipOptions, *, adds_rows: bool) -> int:
    """If no step fails, and without those of a search. The bench and the eval take the gate's server at the profile's own depth."""
    count = 0
    for profile in ship_options.profiles:
        count += len(gate_servers_for(profile, manifest.accept))
        count += captures_kernels(manifest, ship_options)
        count += not (ship_options.skips(BENCH) or can_be_shared(profile))
        count += adds_rows and not ship_options.skips(BASELINE)
    if manifest.evaluation:
        evaluated = profile_for(manifest.evaluation, manifest)
        count += not (evaluated in ship_options.profiles and can_be_shared(evaluated))
    return count


def with_a_second_round(steps: Sequence[ShipStep], *, tunes: bool) -> list[ShipStep]:
    """The full gates become the first, and are planned anew after more tuning, or with more kernels."""
    gates = [step for step in steps if step.name == FULL_GATE]
    start = steps.index(gates[0])
    captures = [step for step in steps if step.name == CAPTURE and step.status != "skipped"]
    more = []
    if tunes:
        more += [
            ShipStep(TUNE_AGAIN, "planned", "the shapes that the gate's servers looked up in vain"),
            ShipStep(ADD_AGAIN, "planned", "list any new table"),
            ShipStep(REBUILD_AGAIN, "planned", "with them"),
            *(ShipStep(CAPTURE_AGAIN, "planned", "with those rows", profile=step.profile) for step in captures),
        ]
    if captures:
        more.append(ShipStep(BAKE_AGAIN, "planned", "with the kernels that were lacking"))
    return [
        *steps[:start],
        *(replace(step, name=FIRST_GATE, status="ok" if step.status == "ok" else "warning") for step in gates),
        *more,
        *(ShipStep(FULL_GATE, "planned", "on the new image", profile=step.profile) for step in gates),
        *steps[start + len(gates) :],
    ]


def plan_of(manifest: Manifest, ship_options: ShipOptions) -> list[ShipStep]:
    profiles = ship_options.profiles
    asked = manifest.evaluation
    of_kernels: list[tuple[str, str | None, str]] = [
        *((CAPTURE, each.name, "serve it, and keep what it compiles") for each in profiles),
        (BAKE, None, f"pin them in {manifest.path.name}, and build again"),
    ]
    limit = f"for at most {ship_options.budget / 60:g} min" if ship_options.budget else "with no limit of time"
    steps: list[tuple[str, str | None, str]] = [
        (DRY_RUN, None, "find what would break the server, with no GPU"),
        (BUILD, None, f"lay {manifest.name} on {manifest.base}"),
        (REHEARSAL, None, "the tuners and the servers' logs, on the simulated GPU"),
        (WEIGHTS, None, "onto each node, in a job with no GPU"),
        (QUICK_GATE, None, "one GPU and no weights"),
        *((SEARCH, each.name, "for a faster layout or depth") for each in profiles if ship_options.search),
        (TUNE, None, f"the shapes that lack a row, those with the most work first, {limit}"),
        (ADD, None, f"list the new tables in {manifest.path.name}"),
        (REBUILD, None, "with them"),
        *(of_kernels if kernels_section(manifest.sections) else []),
        *((FULL_GATE, each.name, f"{each.layout}, on {each.gpus} GPUs") for each in profiles),
        *((BENCH, each.name, f"a single stream and a sweep at {each.layout}") for each in profiles),
        *((BASELINE, each.name, "the same on the first image, if tuning changed it") for each in profiles),
        *([(EVAL, None, str(asked.data or ", ".join(asked.tasks or ["gsm8k"])))] if asked else []),
        (PUBLISH, None, f"release it as {ship_options.target}"),
    ]
    return _planned(steps, ship_options)


def plan_of_a_rehearsal(ship_options: ShipOptions) -> list[ShipStep]:
    profiles = ship_options.gpu_profiles
    steps: list[tuple[str, str | None, str]] = [
        (DRY_RUN, None, "find what would break the server"),
        (BUILD, None, "the real one, if the base is in reach"),
        *((UNTUNED_LOG, each.name, "the gate's check of each depth's log") for each in profiles),
        (TUNE, None, "aiter's tuners, with made-up times"),
        (ADD, None, "to a copy of the recipe"),
        (REBUILD, None, "the build's checks of those tables"),
        *((FULL_GATE, each.name, "the gate's check of each depth's log") for each in profiles),
    ]
    return _planned(steps, ship_options)


def _planned(steps: Sequence[tuple[str, str | None, str]], ship_options: ShipOptions) -> list[ShipStep]:
    return [
        ShipStep(name, "skipped", why, profile=profile)
        if (why := ship_options.why_skipped(name))
        else ShipStep(name, "planned", words, profile=profile)
        for name, profile, words in steps
    ]
