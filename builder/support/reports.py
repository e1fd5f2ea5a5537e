"""Reports of smoke, bench and eval, filed in the cache under their image's digest."""

import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from builder.support.cache import Cache
from builder.support.errors import BadInput, CheckFailed
from builder.support.files import content_key, hex_of, read_versioned_json, readable_json, write_atomic

_REPORT_KINDS = ("smoke", "bench", "eval")


def report_id(report: Mapping[str, Any]) -> str:
    """The same for a report's file, for what `--json` printed, and for its attached copy."""
    return content_key({name: value for name, value in report.items() if name not in ("report", "release")})[:16]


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
