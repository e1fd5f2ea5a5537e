"""Build records in the cache, by image digest, and each manifest's latest."""

import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from builder.errors import BadInput
from builder.oci.model import hex_of
from builder.pipeline.results import BUILD_RECORD_FORMAT, Build
from builder.recipe.manifest import Manifest
from builder.support.cache import Cache
from builder.support.files import content_key, read_versioned_json, readable_json, write_atomic

_REBUILD = "run: dayzero build"


def _latest_name(manifest: Manifest) -> str:
    return f"latest-{content_key(str(manifest.path))}"


def save_record(build: Build, cache: Cache) -> None:
    for name in filter(None, (build.digest and hex_of(build.digest), _latest_name(build.manifest))):
        write_atomic(cache.root / "builds" / f"{name}.json", readable_json(build.to_json()))


def _read(name: str, cache: Cache) -> dict[str, Any] | None:
    path = cache.root / "builds" / f"{name}.json"
    return read_versioned_json(path, newest=BUILD_RECORD_FORMAT, hint=_REBUILD) if path.is_file() else None


def record_of(digest: str, cache: Cache) -> dict[str, Any] | None:
    return _read(hex_of(digest), cache)


def latest_record(manifest: Manifest, cache: Cache) -> dict[str, Any]:
    record = _read(_latest_name(manifest), cache)
    if record is None:
        raise BadInput(
            f"{manifest.name} has not been built on this machine",
            hint=f"{_REBUILD}, or name an image with --image",
        )
    return record


def keep_report(report: Mapping[str, Any], name: str, cache: Cache) -> None:
    """File a report under its image's digest, where `publish` looks for evidence. A run on the CPU is none."""
    if report["image_digest"] and not report.get("hardware", {}).get("on_cpu"):
        write_atomic(cache.root / "reports" / hex_of(report["image_digest"]) / f"{name}.json", readable_json(report))


def kept_reports(digest: str, cache: Cache) -> list[Path]:
    return sorted((cache.root / "reports" / hex_of(digest)).glob("*.json"))


def report_folder(out: Path | None, kind: str) -> Path:
    if out is None:
        Path("reports").mkdir(exist_ok=True)
        out = Path(tempfile.mkdtemp(prefix=time.strftime(f"{kind}-%Y%m%d-%H%M%S-"), dir="reports"))
        out.chmod(0o755)
    out.mkdir(parents=True, exist_ok=True)
    return out.absolute()
