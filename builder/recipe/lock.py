"""The lock beside a manifest: what its refs, releases and tags stood for. Unknown values are null."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Struct

from builder.oci.reference import DIGEST, LocalReference, parse_reference
from builder.recipe.manifest import Manifest, Pin
from builder.recipe.python_section import python_section
from builder.recipe.quantize_section import QUARK_VERSION
from builder.recipe.workspace import Workspace
from builder.support.cache import Cache
from builder.support.files import content_key, readable_json, write_atomic
from builder.support.formats import read_stored, text

LOCK_FORMAT = 1
_RELOCK = "restore it from git, or delete it and run: dayzero lock"


@dataclass(frozen=True)
class Wheel:
    filename: Annotated[str, text("a wheel's name", r"\w[\w.+!]*(-[\w.+!]+){4,5}\.whl")]
    sha256: Annotated[str, text("a SHA-256", r"[0-9a-f]{64}")]


@dataclass(frozen=True)
class LockedWheel(Wheel):
    url: str | None = None  # where it is not from the index
    commit: Annotated[str, text("a commit", r"[0-9a-f]{40}")] | None = None
    built_with: Annotated[str, text("a tool and its version", r"[\w-]+==[\w.]+")] | None = None

    @property
    def name(self) -> str:
        return re.sub(r"[-_.]+", "-", self.filename.split("-")[0]).lower()

    @property
    def version(self) -> str:
        return self.filename.split("-")[1]

    @property
    def line(self) -> str:
        """The requirement that only this wheel meets."""
        if self.url and self.commit:
            address, mark, fragment = self.url.partition("#")
            return f"{self.name} @ {re.sub(r'(://[^/]*/[^@]*)@.*', lambda found: found[1], address)}@{self.commit}{mark}{fragment}"
        return f"{self.name} @ {self.url}" if self.url else f"{self.name}=={self.version}"


@dataclass(frozen=True)
class LockedPackages:
    asked: tuple[str, ...]
    base: str | None = None  # the digest of the image that they were resolved for; None until then
    wheels: tuple[LockedWheel, ...] = ()


@dataclass(frozen=True)
class LockedSource:
    asked: Mapping[str, str]  # the manifest's words, to tell when the entry is out of date
    commit: Annotated[str, text("a commit", r"[0-9a-f]{40}")] | None = None
    wheel: Wheel | None = None


@dataclass(frozen=True)
class LockedImage:
    image: str
    digest: Annotated[str, text("a digest", DIGEST.pattern)] | None = None
    survey: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class LockedQuantize:
    source: str | None  # a hub id; a folder has no revision, and the output records its hashes
    quark: Annotated[str, text("a version", r"\d[\w.]*")]
    revision: Annotated[str, text("a commit", r"[0-9a-f]{40}")] | None = None


@dataclass(frozen=True)
class Lock:
    sources: Mapping[str, LockedSource] = field(default_factory=dict)
    images: Mapping[str, LockedImage] = field(default_factory=dict)
    python: LockedPackages | None = None
    quantize: LockedQuantize | None = None

    def with_source(self, name: str, source: LockedSource) -> "Lock":
        return replace(self, sources={**self.sources, name: source})

    def with_image(self, name: str, image: LockedImage) -> "Lock":
        return replace(self, images={**self.images, name: image})

    def values(self) -> dict[str, str | None]:
        """Each locked value by its dotted name."""
        values: dict[str, str | None] = {}
        for name, source in self.sources.items():
            values[f"{name}.commit"] = source.commit
            if "release" in source.asked:
                values[f"{name}.wheel"] = source.wheel.sha256 if source.wheel else None
        if self.python:
            values |= {f"python.{wheel.name}": f"{wheel.version} {wheel.sha256}" for wheel in self.python.wheels}
            if not self.python.base:
                values["python.packages"] = None
        if self.quantize:
            values["quantize.quark"] = self.quantize.quark
            if self.quantize.source:
                values["quantize.revision"] = self.quantize.revision
        return values | {f"{name}.digest": image.digest for name, image in self.images.items()}

    @property
    def unresolved(self) -> list[str]:
        return sorted(name for name, value in self.values().items() if value is None)

    def to_bytes(self) -> bytes:
        given = {key: value for key, value in asdict(self).items() if value is not None}
        return readable_json({"format": LOCK_FORMAT, **given, "unresolved": self.unresolved})


def lock_path(manifest_path: Path) -> Path:
    return manifest_path.with_suffix(".lock.json")


def asked_of(pin: Pin) -> dict[str, str]:
    words = {"commit": pin.commit, "ref": pin.ref, "release": pin.release}
    return {key: value for key, value in words.items() if value}


def wanted_images(manifest: Manifest) -> dict[str, str]:
    """The images that a manifest names, by their name in the lock."""
    images = {"base": manifest.base, "source_base": manifest.source_base}
    images |= {f"{name}_image": pin.image for name, pin in manifest.pins.items()}
    return {name: image for name, image in images.items() if image}


def _portable(image: str, manifest: Manifest) -> str:
    reference = parse_reference(image)
    if isinstance(reference, LocalReference):
        return str(replace(reference, path=Path(os.path.relpath(reference.path, manifest.path.parent))))
    return image


class _LockFile(Struct):
    sources: dict[str, LockedSource]
    images: dict[str, LockedImage]
    python: LockedPackages | None = None
    quantize: LockedQuantize | None = None


def read_lock(path: Path) -> Lock:
    stored = read_stored(path, _LockFile, newest=LOCK_FORMAT, hint=_RELOCK)
    return Lock(stored.sources, stored.images, stored.python, stored.quantize)


def _known_source(name: str, pin: Pin, known: list[Lock]) -> LockedSource:
    asked = asked_of(pin)
    for lock in known:
        if name in lock.sources and lock.sources[name].asked == asked:
            return lock.sources[name]
    return LockedSource(asked, pin.commit)


def _known_image(name: str, image: str, known: list[Lock]) -> LockedImage:
    for lock in known:
        if name in lock.images and lock.images[name].image == image:
            return lock.images[name]
    return LockedImage(image)


def _known_packages(packages: tuple[str, ...], base_digest: str | None, known: list[Lock]) -> LockedPackages:
    for lock in known:
        if lock.python and lock.python.asked == packages and lock.python.base == base_digest:
            return lock.python
    return LockedPackages(packages)


def fit_lock(manifest: Manifest, known: list[Lock]) -> Lock:
    """A lock for the manifest as it is now, from those entries of the known locks that still fit it."""
    lock = Lock()
    for name, pin in manifest.pins.items():
        if pin.is_remote:
            lock = lock.with_source(name, _known_source(name, pin, known))
    for name, image in wanted_images(manifest).items():
        lock = lock.with_image(name, _known_image(name, _portable(image, manifest), known))
    if packages := tuple(python_section(manifest.sections).packages):
        lock = replace(lock, python=_known_packages(packages, lock.images["base"].digest, known))
    if settings := manifest.quantize:
        same = (other.quantize for other in known if other.quantize and other.quantize.source == settings.hub_id)
        kept = next(same, LockedQuantize(settings.hub_id, QUARK_VERSION))
        lock = replace(lock, quantize=replace(kept, quark=settings.quark or kept.quark))
    return lock


class LockFile:
    """A manifest's lock. For our shipped recipes, which are not ours to write to, changes go to the cache."""

    def __init__(self, manifest: Manifest, workspace: Workspace, cache: Cache) -> None:
        self._manifest = manifest
        self.path = self._beside = lock_path(manifest.path)
        if workspace.is_read_only and manifest.path.is_relative_to(workspace.root):
            key = content_key(manifest.path.read_text(errors="replace"))[:16]
            self.path = cache.root / "recipes" / f"{key}-{self._beside.name}"

    def stored(self) -> Lock | None:
        path = next((path for path in (self.path, self._beside) if path.exists()), None)
        return read_lock(path) if path else None

    def current(self) -> Lock:
        inherited = [read_lock(path) for path in map(lock_path, self._manifest.parents) if path.exists()]
        return fit_lock(self._manifest, [*filter(None, [self.stored()]), *inherited])

    def save(self, lock: Lock) -> bool:
        """Write the lock if it differs from the stored one, and say whether it did."""
        if lock == self.stored():
            return False
        write_atomic(self.path, lock.to_bytes())
        return True
