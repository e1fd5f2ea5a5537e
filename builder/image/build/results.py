"""What a build is asked for, and what it reports."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from builder.image.build_records import BUILD_RECORD_FORMAT, keep_record
from builder.image.labels import Kind, tag_for
from builder.oci.model import Image
from builder.oci.push_records import record_push
from builder.oci.reference import RegistryReference, parse_registry_reference
from builder.recipe.manifest import Manifest
from builder.support.cache import Cache
from builder.support.context import Context

Status = Literal["ok", "warning", "not-run", "missing", "fail"]


class Push(NamedTuple):
    reference: RegistryReference
    # Raises if the tag must not move. It gets the target, and the new digest where that is known yet.
    guard: Callable[[RegistryReference, str | None, Context], None]


class BuildOptions(NamedTuple):
    method: Literal["layer", "source"] = "layer"
    layer_only: bool = False
    partial: bool = False
    out: Path | None = None
    push: Push | None = None
    load: bool = False
    proofs: bool = True
    engine: Literal["auto", "docker", "buildah"] = "auto"
    dry_run: bool | None = None  # None leaves the stage out, as for a bisection's trials


@dataclass(frozen=True)
class Stage:
    name: str
    status: Status
    summary: str
    details: tuple[str, ...] = ()
    routine: tuple[str, ...] = ()  # further details, which need no attention


@dataclass(frozen=True)
class Missing:
    what: str
    why: str


class SourceFacts(TypedDict):
    used: str  # its wheel, git, an image or a folder
    commit: str | None
    version: str | None


class PatchFacts(TypedDict):
    upstream: str
    name: str
    sha256: str
    left_out: list[str]  # its files that no image holds


class BaseFacts(TypedDict):
    image: str | None
    digest: str


class MoeFacts(TypedDict):
    rows: int
    left_out: list[dict[str, object]]
    untuned: dict[str, list[int]]  # token buckets, by profile
    not_checked: list[str]


class TableFacts(TypedDict):
    rows: dict[str, int]  # by kind
    left_out: list[dict[str, object]]
    warnings: list[str]
    not_checked: list[str]


class BuildFacts(TypedDict, total=False):
    """The keys that the stages add to a build's JSON."""

    sources: dict[str, SourceFacts]
    patches: list[PatchFacts]
    proofs: list[dict[str, Any]]
    contents: Mapping[str, Mapping[str, Any]]  # the record of each lower layer
    moe: MoeFacts | None
    tables: TableFacts
    base: BaseFacts | None
    accepted: Mapping[str, Any]
    image_id: str  # of a source build, in its engine
    smoke: dict[str, Any]


@dataclass
class Build:
    manifest: Manifest
    method: str
    kind: Kind = "complete"
    stages: list[Stage] = field(default_factory=list)
    missing: list[Missing] = field(default_factory=list)
    facts: BuildFacts = field(default_factory=lambda: BuildFacts())
    image: Image | None = None
    digest: str | None = None
    layout: Path | None = None
    pushed: str | None = None
    loaded: str | None = None
    not_attached: tuple[str, ...] = ()  # a line for each registry that a failure of the quick gate did not reach

    def add(self, name: str, status: Status, summary: str, *details: str, routine: Sequence[str] = ()) -> None:
        self.stages.append(Stage(name, status, summary, details, tuple(routine)))

    @property
    def verdict(self) -> Literal["pass", "fail"]:
        """Only the quick gate fails a build that has made its image. Any other failure is raised."""
        return "fail" if any(stage.status == "fail" for stage in self.stages) else "pass"

    @property
    def tag(self) -> str:
        return tag_for(re.sub(r"[^\w.-]|^[.-]", "_", self.manifest.name, flags=re.ASCII)[:100], self.kind)

    @property
    def engine_name(self) -> str:
        return f"localhost/dayzero:{self.tag}"

    def push_target(self, asked: RegistryReference) -> RegistryReference:
        return asked.tagged(tag_for(asked.tag or self.tag, self.kind))

    def to_json(self) -> dict[str, Any]:
        is_layer = self.image is not None and self.method == "layer"
        return {
            "format": BUILD_RECORD_FORMAT,
            "manifest": self.manifest.name,
            "method": self.method,
            "kind": self.kind,
            "digest": self.digest,
            "layer_digest": self.image.layers[-1].digest if self.image and is_layer else None,
            "layout": str(self.layout) if self.layout else None,
            "tag": self.tag,
            "pushed": self.pushed,
            "loaded": self.loaded,
            "missing": [vars(entry) for entry in self.missing],
            "stages": [
                {
                    "name": each.name,
                    "status": each.status,
                    "summary": each.summary,
                    "details": [*each.details, *each.routine],
                }
                for each in self.stages
            ],
            **self.facts,
        }


def save_record(build: Build, cache: Cache) -> None:
    keep_record(build.to_json(), cache)
    if build.pushed and build.digest:
        record_push(build.digest, parse_registry_reference(build.pushed), cache)
