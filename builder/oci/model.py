"""One immutable, lazy image value, whatever store it came from."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from builder.oci.reference import DIGEST
from builder.support.errors import BadInput
from builder.support.files import MB, canonical_json, parse_json_object, sha256

MAX_DOCUMENT_SIZE = 16 * MB
MAX_INDEX_DEPTH = 4
PLATFORM = {"os": "linux", "architecture": "amd64"}

OCI_INDEX = "application/vnd.oci.image.index.v1+json"
DOCKER_INDEX = "application/vnd.docker.distribution.manifest.list.v2+json"


class MediaTypes(NamedTuple):
    """Media types that belong together; engines refuse an image that mixes families."""

    manifest: str
    config: str
    layer: str


OCI = MediaTypes(
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.oci.image.layer.v1.tar+gzip",
)
DOCKER = MediaTypes(
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.container.image.v1+json",
    "application/vnd.docker.image.rootfs.diff.tar.gzip",
)
MANIFEST_TYPES = (OCI.manifest, DOCKER.manifest, OCI_INDEX, DOCKER_INDEX)


def digest_of(data: bytes) -> str:
    return f"sha256:{sha256(data)}"


class Descriptor(NamedTuple):
    media_type: str
    digest: str
    size: int

    @classmethod
    def of(cls, media_type: str, data: bytes) -> "Descriptor":
        return cls(media_type, digest_of(data), len(data))

    @classmethod
    def from_json(cls, value: Any) -> "Descriptor":
        # The digest becomes a file name and part of a URL, so its form is checked here, once.
        if not (
            isinstance(value, dict)
            and DIGEST.fullmatch(str(value.get("digest")))
            and isinstance(value.get("size"), int)
        ):
            raise BadInput(
                f"an image holds a malformed descriptor: {str(value)[:200]}",
                hint="use an image whose parts have sha256 digests and sizes",
            )
        return cls(str(value.get("mediaType", "")), value["digest"], value["size"])

    def to_json(self) -> dict[str, Any]:
        return {"mediaType": self.media_type, "digest": self.digest, "size": self.size}


class Store(Protocol):
    """A place where images live."""

    def read_document(self, descriptor: Descriptor) -> bytes:
        """A manifest, index or config, checked against its digest."""

    def read_blob(self, descriptor: Descriptor) -> Iterator[bytes]:
        """A blob's chunks; a wrong digest raises before the last one is given."""


@dataclass(frozen=True)
class Image:
    manifest_bytes: bytes
    config_bytes: bytes
    store: Store | None = None
    own_blobs: Mapping[str, bytes] = field(default_factory=dict)

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return parse_json_object(self.manifest_bytes, "the image's manifest", "copy the image again")

    @cached_property
    def config(self) -> dict[str, Any]:
        return parse_json_object(self.config_bytes, "the image's config", "copy the image again")

    @property
    def digest(self) -> str:
        return digest_of(self.manifest_bytes)

    @property
    def family(self) -> MediaTypes:
        return DOCKER if self.manifest.get("mediaType") == DOCKER.manifest else OCI

    @property
    def descriptor(self) -> Descriptor:
        return Descriptor.of(self.family.manifest, self.manifest_bytes)

    @property
    def config_descriptor(self) -> Descriptor:
        return Descriptor.from_json(self.manifest.get("config"))

    @property
    def layers(self) -> list[Descriptor]:
        return [Descriptor.from_json(layer) for layer in self.manifest.get("layers") or []]

    @property
    def diff_ids(self) -> list[str]:
        return list((self.config.get("rootfs") or {}).get("diff_ids") or [])

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.config.get("config") or {})

    @property
    def labels(self) -> dict[str, str]:
        return dict(self.settings.get("Labels") or {})

    @property
    def environment(self) -> dict[str, str]:
        return {name: value for name, _, value in (e.partition("=") for e in self.settings.get("Env") or [])}

    def read_blob(self, descriptor: Descriptor) -> Iterator[bytes]:
        if descriptor.digest == digest_of(self.config_bytes):
            return iter([self.config_bytes])
        if descriptor.digest in self.own_blobs:
            return iter([self.own_blobs[descriptor.digest]])
        assert self.store is not None
        return self.store.read_blob(descriptor)


def empty_image() -> Image:
    config = canonical_json({**PLATFORM, "rootfs": {"type": "layers", "diff_ids": []}})
    return Image(manifest_for(OCI, config, []), config)


def manifest_for(family: MediaTypes, config: bytes, layers: list[dict[str, Any]]) -> bytes:
    return canonical_json(
        {
            "schemaVersion": 2,
            "mediaType": family.manifest,
            "config": Descriptor.of(family.config, config).to_json(),
            "layers": layers,
        }
    )


def _platform_of(value: Mapping[str, Any]) -> str:
    return f"{value.get('os')}/{value.get('architecture')}"


def load_image(store: Store, document: bytes, name: str) -> Image:
    """The linux/amd64 image behind a manifest or a multi-platform index."""
    wanted = _platform_of(PLATFORM)
    for _ in range(MAX_INDEX_DEPTH):
        parsed = parse_json_object(document, f"the manifest of {name}", "copy the image again")
        if "manifests" not in parsed:
            break
        entries = [entry for entry in parsed["manifests"] or [] if isinstance(entry, dict)]
        platforms = [_platform_of(entry.get("platform") or PLATFORM) for entry in entries]
        if wanted not in platforms:
            raise BadInput(f"{name} has no {wanted} image", details=platforms, hint=f"use a {wanted} base")
        document = store.read_document(Descriptor.from_json(entries[platforms.index(wanted)]))
    if "config" not in parsed:
        raise BadInput(
            f"{name} is not an OCI or Docker schema 2 image, or nests indexes over {MAX_INDEX_DEPTH} deep",
            hint="convert it with: skopeo copy --format oci",
        )
    image = Image(document, store.read_document(Descriptor.from_json(parsed["config"])), store)
    if _platform_of(image.config) != wanted:
        raise BadInput(f"{name} is for {_platform_of(image.config)}", hint=f"use a {wanted} image")
    if len(image.diff_ids) != len(image.layers):
        raise BadInput(f"the manifest and config of {name} disagree on its layers", hint="copy the image again")
    return image


def append_layer(
    base: Image,
    layer: bytes,
    diff_id: str,
    *,
    labels: Mapping[str, str],
    env: Mapping[str, str],
    comment: str,
) -> Image:
    """A new image: the base, untouched, with one gzip layer on top. No clock is read."""
    config = json.loads(base.config_bytes)
    config["rootfs"]["diff_ids"] = [*base.diff_ids, diff_id]
    settings = config["config"] = base.settings
    settings["Labels"] = {**base.labels, **labels}
    if env:
        settings["Env"] = [f"{name}={value}" for name, value in {**base.environment, **env}.items()]
    # Engines pair layers with history entries, so a base without history gets blank ones.
    history = config.get("history") or [{} for _ in base.layers]
    created = {"created": config["created"]} if "created" in config else {}
    config["history"] = [*history, {**created, "created_by": comment}]
    config_bytes = canonical_json(config)
    descriptor = Descriptor.of(base.family.layer, layer)
    layers = [*(base.manifest.get("layers") or []), descriptor.to_json()]
    manifest = manifest_for(base.family, config_bytes, layers)
    return Image(manifest, config_bytes, base.store, {**base.own_blobs, descriptor.digest: layer})
