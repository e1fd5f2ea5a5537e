"""Whether a manifest's latest build is still what its workspace would make."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from builder.image.build_records import find_latest_record, reference_in
from builder.patches.series import load_series
from builder.proofs.gpu_checks import own_checks_of
from builder.recipe.constraints import constraints_path
from builder.recipe.lock import Lock
from builder.recipe.manifest import Manifest, Pin, SeriesChoice
from builder.recipe.sources.opened_recipe import Recipe
from builder.recipe.sources.plain_files import files_of
from builder.recipe.sources.tree import folder_tree
from builder.support.errors import BadInput, CheckFailed
from builder.support.files import content_key, sha256, sha256_file
from builder.support.formats import as_stored

# The gate, bench and eval take these from the manifest, so they can be tried on an image that was built before.
_SERVING = "profiles or gate settings"


class BuiltFrom(Struct):
    """The state of the workspace that a build began with."""

    parts: dict[str, str]  # a hash of each
    locked: dict[str, str]
    overrides: list[str]  # the options that took the place of something in the manifest


def _described(value: Any) -> Any:
    """As JSON, with what a file holds in the place of its path."""
    if isinstance(value, Path):
        return sha256_file(value) if value.is_file() else None
    if isinstance(value, bytes):
        return sha256(value)
    if isinstance(value, SeriesChoice):
        try:
            series = load_series(value)
        except BadInput:  # a folder of patches/ that is no series; the build says so if it is needed
            return None
        return [(patch.name, sha256(patch.text), patch.strip, patch.name in series.skipped) for patch in series.patches]
    if isinstance(value, Pin) and value.path:
        tree = folder_tree(value.upstream, value.path)
        return [value.version, _described({path: tree.read(path) for path in sorted(tree.paths(tree.package_only))})]
    if isinstance(value, Pin):
        return [value.git, value.label, value.commit, value.version]
    if isinstance(value, Struct):
        return _described(msgspec.structs.asdict(value))
    if is_dataclass(value):
        return {field.name: _described(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return [(name, _described(item)) for name, item in value.items()]
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    return value


def workspace_parts(recipe: Recipe, method: str) -> dict[str, str]:
    manifest: Manifest = recipe.manifest
    parts: dict[str, object] = {
        "sources": [manifest.pins, manifest.overlays],
        "patches": manifest.series,
        "base": [manifest.base, manifest.package_paths, manifest.gpu, manifest.compute_units],
        "tables": manifest.tables,
        "env": manifest.env,
        "packages or files": {**manifest.sections, "files": files_of(manifest)},
    }
    if method == "source":
        constraints = list(map(constraints_path, (manifest.path, *manifest.parents)))
        dockerfile = recipe.workspace.dockerfile("source.Dockerfile")
        parts["source build"] = [manifest.source_base, manifest.source_packages, dockerfile, constraints]
    # Whatever is not named above, so that a new field of the manifest is covered too.
    nothing: dict[str, Any] = dict.fromkeys(["pins", "series", "tables", "sections", "path", "parents", "quantize"])
    parts[_SERVING] = [replace(manifest, **nothing), own_checks_of(manifest)]
    return {name: content_key(_described(part)) for name, part in parts.items()}


def locked_values(lock: Lock) -> dict[str, str]:
    return {name: value for name, value in lock.values().items() if value and not name.startswith("quantize.")}


def _why_outdated(recipe: Recipe, record: Mapping[str, Any], to_publish: bool) -> str | None:
    if "built_from" not in record:
        return "an earlier dayzero made it, which did not record from what" if to_publish else None
    built_from = as_stored(record["built_from"], BuiltFrom, "the record of the latest build", "run: dayzero build")
    if to_publish and built_from.overrides:
        return f"it was built with {' and '.join(built_from.overrides)}"
    parts = workspace_parts(recipe, str(record.get("method")))
    changed = [name for name, value in parts.items() if built_from.parts.get(name) != value]
    if _SERVING in changed and (len(changed) > 1 or not to_publish):
        changed.remove(_SERVING)
    locked = locked_values(recipe.inputs.lock)
    if not changed and any(locked.get(name, value) != value for name, value in built_from.locked.items()):
        changed.append("lock")
    return f"its {', '.join(changed)} changed since" if changed else None


def require_current_build(recipe: Recipe, *, to_publish: bool) -> None:
    """To be tested, a build may have had options such as --sglang. To be published, it must be the manifest's own."""
    record = find_latest_record(recipe.manifest, recipe.context.cache)
    if record and (cause := _why_outdated(recipe, record, to_publish)):
        reference = reference_in(record) or f"docker-daemon:{record['loaded']}"
        raise CheckFailed(
            f"the latest build of {recipe.manifest.name} does not match the workspace: {cause}",
            hint=f"run `dayzero build`, or name that image with --image {reference}",
        )
