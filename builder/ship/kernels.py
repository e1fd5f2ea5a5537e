"""The steps of `ship` that capture what servers compile, and pin that in the manifest."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import tomlkit

from builder.gate.capture import capture_kernels
from builder.gate.smoke import SmokeOptions
from builder.image.kernels.capture import joined, profile_hash, read_capture, save_capture
from builder.image.kernels.layer import KernelsRecord
from builder.image.requirements.record import BAKED_KERNELS_CHECK
from builder.recipe.kernels_section import KERNELS, CapturePin, kernels_section
from builder.recipe.manifest import Manifest
from builder.recipe.manifest_writer import edited_manifest
from builder.recipe.sources.opened_recipe import Recipe
from builder.recipe.toml_files import read_toml
from builder.runners.server.profile import Profile
from builder.runners.targets import workers_for
from builder.runners.workers import Pool
from builder.ship.plan import ShipOptions
from builder.ship.state import ShipStep


def record_of(build: ShipStep) -> KernelsRecord | None:
    stored = build.data.get("contents", {}).get(KERNELS)
    return KernelsRecord.from_json(stored) if stored else None


def is_captured(profile: Profile, manifest: Manifest, record: KernelsRecord | None) -> bool:
    return record is not None and record.profiles.get(profile.name) == profile_hash(profile, manifest.model)


def capture(
    recipe: Recipe, ship_options: ShipOptions, image: str, folder: Path, name: str, profile: Profile
) -> ShipStep:
    options = SmokeOptions(
        image=image,
        model=ship_options.model_path,
        ready_seconds=ship_options.timeout,
        request_timeout=ship_options.request_timeout,
    )
    folder.mkdir(parents=True, exist_ok=True)
    serve = partial(capture_kernels, recipe.inputs, profile, options, folder / "server.log")
    captured, start = Pool(workers_for(ship_options.where), recipe.context.progress).run([serve])[0]
    start.capture = save_capture(captured, folder, KERNELS)
    return ShipStep(name, "ok", start.summary(), profile=profile.name, data={"cold_starts": [start.to_json()]})


def captures_in(step: ShipStep) -> list[CapturePin]:
    """Of a capture, or of a gate whose servers compiled kernels that the image lacks."""
    described = [start["capture"] for start in step.data.get("cold_starts", ())]
    return [CapturePin(Path(each["file"]), each["sha256"]) for each in described if each]


def lacks_only_kernels(gate: ShipStep) -> bool:
    others = [each["name"] for each in gate.data.get("checks", ()) if each["result"] != "pass"]
    return bool(captures_in(gate)) and all(name.endswith(f"/{BAKED_KERNELS_CHECK}") for name in others)


def add_captures(recipe: Recipe, pins: Sequence[CapturePin]) -> list[str]:
    """Joins them with the manifest's own, if that still fits. Returns what a user should know."""
    manifest = recipe.manifest
    section = kernels_section(manifest.sections)
    assert section
    earlier = section.captured
    whole = joined([read_capture(pin) for pin in (earlier, *pins) if pin])
    pin = save_capture(whole, manifest.path.parent / KERNELS, manifest.name)
    entry = tomlkit.inline_table()
    entry.update({"file": os.path.relpath(pin.file, manifest.path.parent), "sha256": pin.sha256})
    # A section of its own hides the one that it inherits.
    inherited = {} if KERNELS in read_toml(manifest.path) else {"ahead_of_time": list(section.ahead_of_time)}
    recipe.commit({manifest.path: edited_manifest(manifest.path, {KERNELS: {**inherited, "captured": entry}})})
    lines = [f"{manifest.path.name} pins {entry['file']}"]
    if earlier and earlier.sha256 != pin.sha256:
        lines.append(f"it no longer uses {earlier.file.name}")
    return lines
