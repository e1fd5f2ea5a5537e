"""Build records in the cache, by image digest, and each manifest's latest."""

import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from builder.errors import BadInput, CheckFailed
from builder.gate.report import report_id
from builder.oci.model import hex_of
from builder.pipeline.results import BUILD_RECORD_FORMAT, Build
from builder.recipe.manifest import Manifest
from builder.support.cache import Cache
from builder.support.files import content_key, read_versioned_json, readable_json, write_atomic

_REBUILD = "run: dayzero build"
_REPORT_KINDS = ("smoke", "bench", "eval")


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
    """File a report under its image's digest, beside all earlier ones. Of runs on the CPU, only failures are evidence."""
    hardware = report.get("hardware")
    on_cpu = isinstance(hardware, dict) and hardware.get("on_cpu")
    if report["image_digest"] and (not on_cpu or report.get("verdict") == "fail"):
        path = cache.root / "reports" / hex_of(report["image_digest"]) / f"{name}-{report_id(report)}.json"
        if not path.exists():
            write_atomic(path, readable_json(report))


def kept_reports(digest: str, cache: Cache) -> list[Path]:
    return sorted((cache.root / "reports" / hex_of(digest)).glob("[!.]*.json"))


def read_report(path: Path, digest: str) -> dict[str, Any]:
    hint = "give a report of smoke, bench or eval"
    report = read_versioned_json(path, newest=1, hint=hint)
    if report.get("kind") not in _REPORT_KINDS:
        raise BadInput(f"{path} is not a report: its kind is {report.get('kind')!r:.40}", hint=hint)
    if report.get("image_digest") != digest:
        raise CheckFailed(
            f"{path} is about {report.get('image_digest') or 'an unknown image'}, not {digest}",
            hint="run it on this image",
        )
    return {name: value for name, value in report.items() if name != "report"}  # `--json` adds the file's path


def local_reports(digest: str, cache: Cache) -> list[dict[str, Any]]:
    return [read_report(path, digest) for path in kept_reports(digest, cache)]


def report_folder(out: Path | None, kind: str) -> Path:
    if out is None:
        Path("reports").mkdir(exist_ok=True)
        out = Path(tempfile.mkdtemp(prefix=time.strftime(f"{kind}-%Y%m%d-%H%M%S-"), dir="reports"))
        out.chmod(0o755)
    out.mkdir(parents=True, exist_ok=True)
    return out.absolute()
