"""What an image records about itself, in its labels and in dayzero's layer."""

import io
import json
import tarfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from builder.image.config_label import CONFIG_LABEL
from builder.image.labels import KIND_LABEL, LABELS_FORMAT
from builder.image.layer_files import HOME
from builder.image.lower_layers import RECORDS_LABEL
from builder.image.scripts import FIRST_VERSION, SCRIPTS_LABEL
from builder.image.survey import Survey
from builder.oci.layer import LayerEntry
from builder.oci.model import Descriptor, Image, manifest_for
from builder.recipe.manifest import Pin
from builder.recipe.sources.image_files import LOWER_LAYERS_LABEL
from builder.support.errors import BadInput, CheckFailed
from builder.support.files import MB, canonical_json

MAX_LAYER_SIZE = 1024 * MB


def table_hash(table: dict[str, Any]) -> str:
    return str(table.get("sha256") or table["rows_sha256"])


_DESCRIBED_BY: dict[str, Callable[[Any], object]] = {
    "patches": lambda patch: patch["upstream"] and patch["name"] and patch["sha256"],
    "tables": lambda table: table["name"] and table_hash(table),
}


def files_in(archive: tarfile.TarFile) -> dict[str, bytes]:
    return {f"/{m.name}": stream.read() for m in archive if m.isfile() and (stream := archive.extractfile(m))}


def entry_of(archive: tarfile.TarFile, member: tarfile.TarInfo) -> LayerEntry:
    entry = LayerEntry(f"/{member.name}", "folder", b"", member.mode, member.uid, member.gid)
    if member.issym():
        return entry._replace(kind="symlink", data=member.linkname.encode(errors="surrogateescape"))
    stream = archive.extractfile(member) if member.isfile() else None
    return entry._replace(kind="file", data=stream.read()) if stream else entry


class ImageRecord:
    def __init__(self, image: Image, name: str) -> None:
        self.image = image
        self.name = name
        if self.label("format") not in (None, LABELS_FORMAT):
            raise BadInput(f"{name} was built by a later dayzero", hint="upgrade dayzero")

    def require_ours(self) -> "ImageRecord":
        if KIND_LABEL not in self.image.labels:
            raise BadInput(f"{self.name} was not built by dayzero", hint="name an image that `dayzero build` made")
        return self

    def label(self, name: str) -> str | None:
        return self.image.labels.get(f"dayzero.{name}")

    def listed(self, name: str) -> list[dict[str, Any]]:
        def is_sound(entries: Any) -> bool:
            return isinstance(entries, list) and all(_DESCRIBED_BY[name](entry) for entry in entries)

        return list(self._json(self.label(name) or "[]", f"the label dayzero.{name}", is_sound))

    def _json(self, text: str | bytes, what: str, is_sound: Callable[[Any], bool]) -> Any:
        try:
            if not is_sound(value := json.loads(text)):
                raise ValueError
            return value
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise CheckFailed(f"{what} of {self.name} is damaged", hint="build and publish it again") from error

    @property
    def has_layer(self) -> bool:
        return self.label("method") == "layer" and bool(self.image.layers)

    @property
    def scripts_version(self) -> str:
        return self.image.labels.get(SCRIPTS_LABEL, FIRST_VERSION)

    @cached_property
    def files(self) -> dict[str, bytes]:
        """The files of our layer by absolute path; none for an image that was built another way."""
        if not self.has_layer:
            return {}
        with self._opened(self.image.layers[-1], "the top layer") as archive:
            return files_in(archive)

    @contextmanager
    def _opened(self, layer: Descriptor, what: str) -> Iterator[tarfile.TarFile]:
        try:
            if layer.size > MAX_LAYER_SIZE:
                raise tarfile.TarError("it is too large")
            with tarfile.open(fileobj=io.BytesIO(b"".join(self.image.read_blob(layer)))) as archive:
                if sum(member.size for member in archive) > MAX_LAYER_SIZE:
                    raise tarfile.TarError("it is too large")
                yield archive
        except (tarfile.TarError, EOFError, OSError) as error:
            raise CheckFailed(
                f"{what} of {self.name} is not dayzero's: {error}", hint="build and publish it again"
            ) from error

    @cached_property
    def lower_layers(self) -> list[str]:
        """The kinds of content whose layers lie between the base and our top layer, lowest first."""

        def is_sound(names: Any) -> bool:
            return isinstance(names, list) and len(set(names) & self.records.keys()) == len(names) < len(
                self.image.layers
            )

        label = self.image.labels.get(LOWER_LAYERS_LABEL)
        return self._json(label, f"the label {LOWER_LAYERS_LABEL}", is_sound) if label else []

    @cached_property
    def records(self) -> dict[str, Mapping[str, Any]]:
        """Of the kinds of content that have a layer of their own."""

        def is_sound(records: Any) -> bool:
            return all(isinstance(record, dict) for record in records.values())

        return dict(self._json(self.image.labels.get(RECORDS_LABEL, "{}"), f"the label {RECORDS_LABEL}", is_sound))

    @property
    def config_hashes(self) -> dict[str, str] | None:
        """As the build recorded them. None for a source build, and for an image of an earlier dayzero."""
        label = self.image.labels.get(CONFIG_LABEL)
        if label is None:
            return None
        return dict(self._json(label, f"the label {CONFIG_LABEL}", lambda hashes: isinstance(hashes, dict)))

    @property
    def base_layer_count(self) -> int:
        return len(self.image.layers) - 1 - len(self.lower_layers)

    def up_to(self, count: int) -> Image:
        """Its lowest layers, as an image to read files from."""
        image = self.image
        config = canonical_json({**image.config, "rootfs": {"type": "layers", "diff_ids": image.diff_ids[:count]}})
        return Image(manifest_for(image.family, config, image.manifest["layers"][:count]), config, image.store)

    def below_top_layer(self) -> Image:
        return self.up_to(len(self.image.layers) - 1)

    def lower_entries(self, name: str) -> list[LayerEntry]:
        if name not in self.lower_layers:
            return []
        layer = self.image.layers[self.base_layer_count + self.lower_layers.index(name)]
        with self._opened(layer, f"the layer of {name}") as archive:
            return [entry_of(archive, member) for member in archive]

    def document(self, name: str) -> dict[str, Any]:
        return dict(self._json(self.files.get(f"{HOME}/{name}", b"{}"), name, lambda value: isinstance(value, dict)))

    @property
    def survey(self) -> Survey:
        return Survey.from_json(self.document("contents.json")["survey"])

    def patch_text(self, patch: dict[str, Any]) -> bytes | None:
        return self.files.get(f"{HOME}/patches/{patch['upstream']}/{patch['name']}")

    def package_file(self, name: str) -> bytes | None:
        """One that our layer wrote, named from its package's parent."""
        paths = [file["path"] for file in self.document("contents.json").get("files", ()) if file["name"] == name]
        return self.files.get(paths[0]) if paths else None

    def pin(self, own: Pin) -> Pin:
        """The commit and release in the labels. `own` supplies the git URL where they hold none."""
        git, commit, release = (self.label(f"{own.upstream.name}.{part}") for part in ("git", "commit", "release"))
        return Pin(own.upstream, git or own.git, commit, release=release)

    def version_of(self, upstream: str) -> str:
        return self.label(f"{upstream}.release") or (self.label(f"{upstream}.commit") or "")[:12] or "unpinned"
