"""A smoke report, as JSON and as JUnit."""

import re
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypedDict
from xml.etree import ElementTree

import msgspec

from builder.gate.cold_start import ColdStart
from builder.image.requirements.settings import GateSettings
from builder.recipe.accept import Accept
from builder.recipe.sources.weights import Weights
from builder.release.attached import FailureDelivery
from builder.support.errors import Unavailable
from builder.support.files import readable_json, write_atomic
from builder.support.secrets import redact, redact_document
from builder.support.verdicts import Check, Verdict, overall

SMOKE_FORMAT = 1


def log_name(server: str) -> str:
    """Of a server's log, in the report's folder."""
    return re.sub(r"[^\w.-]", "_", server) + ".log"


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


class Hardware(TypedDict, total=False):
    gpus: list[str] | None  # None until Slurm has chosen a node
    device: str | None
    on_cpu: bool


class ReleaseSummary(TypedDict, total=False):
    """What a run does for a release."""

    counts: bool  # whether it qualifies
    why_not: list[str]
    ready: bool  # whether the image's reports now meet its requirements
    missing: list[str]
    failures: list[str]
    lines: list[str]


@dataclass
class SmokeReport:
    level: str
    manifest: str
    folder: Path
    image_digest: str | None = None
    hardware: Hardware = field(default_factory=lambda: Hardware())
    settings: dict[str, Any] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    obstacle: Unavailable | None = None  # what kept the machine from running the checks
    gate_settings: GateSettings | None = None
    accept: Accept = field(default_factory=Accept)
    server_ids: dict[str, str] = field(default_factory=dict)  # by the name that this report gives the server
    log_findings: list[dict[str, Any]] = field(default_factory=list)
    cold_starts: list[ColdStart] = field(default_factory=list)
    started: str = field(default_factory=now)
    finished: str | None = None
    after: list[str] = field(default_factory=list)  # the reports on this image that were known when it began
    release: ReleaseSummary = field(default_factory=lambda: ReleaseSummary())
    weights: Weights | None = None
    delivery: FailureDelivery = field(default_factory=FailureDelivery)

    @property
    def verdict(self) -> Verdict:
        return overall({check.result for check in self.checks})

    def id_of(self, check: Check) -> str:
        server, slash, kind = check.name.rpartition("/")
        return self.server_ids.get(server, server) + slash + kind

    def to_json(self) -> dict[str, Any]:
        plain = ("level", "manifest", "image_digest", "hardware", "settings", "verdict", "started", "finished", "after")
        document = {
            "format": SMOKE_FORMAT,
            "kind": "smoke",
            **{name: getattr(self, name) for name in plain},
            "checks": [{**vars(check), "id": self.id_of(check)} for check in self.checks],
            "strength": self.gate_settings and self.gate_settings.to_json(),
            "accepted": self.accept.to_json(),
            "log_findings": self.log_findings,
            "cold_starts": [start.to_json() for start in self.cold_starts],
            "weights": msgspec.to_builtins(self.weights),
            "release": {**self.release, **self.delivery.to_json()},
        }
        return dict(redact_document(document))

    def to_junit(self) -> bytes:
        results = [check.result for check in self.checks]
        counts = {"tests": len(results), "failures": results.count("fail"), "skipped": results.count("not-run")}
        suite = ElementTree.Element(
            "testsuite", {key: str(count) for key, count in counts.items()}, name=f"smoke {self.level}"
        )
        properties = ElementTree.SubElement(suite, "properties")
        ElementTree.SubElement(properties, "property", name="image", value=str(self.image_digest))
        for line in self.accept.lines():
            ElementTree.SubElement(properties, "property", name="accepted", value=line)
        for check in self.checks:
            case = ElementTree.SubElement(suite, "testcase", classname=self.manifest, name=check.name)
            if check.result != "pass":
                message = re.sub(r"[\x00-\x1f]", " ", redact(check.detail))
                ElementTree.SubElement(case, "failure" if check.result == "fail" else "skipped", message=message)
        return bytes(ElementTree.tostring(suite, encoding="utf-8", xml_declaration=True))

    def save(self) -> None:
        write_atomic(self.folder / "junit.xml", self.to_junit())
        write_atomic(self.folder / "smoke.json", readable_json(self.to_json()))
