"""What an image records about itself, in its labels and in dayzero's layer."""

import io
import json
import tarfile
from collections.abc import Callable
from functools import cached_property
from typing import Any

from builder.errors import BadInput, CheckFailed
from builder.image.labels import LABELS_FORMAT
from builder.image.layer_files import BAKED_FILE, HOME
from builder.image.scripts import FIRST_VERSION, SCRIPTS_LABEL
from builder.image.survey import Survey
from builder.oci.model import Image
from builder.recipe.manifest import Pin
from builder.records.builds import KIND_LABEL
from builder.support.files import MB

MAX_LAYER_SIZE = 512 * MB


def table_hash(table: dict[str, Any]) -> str:
    return str(table.get("sha256") or table["rows_sha256"])


_DESCRIBED_BY: dict[str, Callable[[Any], object]] = {
    "patches": lambda patch: patch["upstream"] and patch["name"] and patch["sha256"],
    "tables": lambda table: table["name"] and table_hash(table),
}


def files_in(archive: tarfile.TarFile) -> dict[str, bytes]:
    return {f"/{m.name}": stream.read() for m in archive if m.isfile() and (stream := archive.extractfile(m))}


class Recorded:
    def __init__(self, image: Image, name: str) -> None:
        self.image, self.name = image, name
        if self.label("format") not in (None, LABELS_FORMAT):
            raise BadInput(f"{name} was built by a later dayzero", hint="upgrade dayzero")

    def require_ours(self) -> "Recorded":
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
        layer = self.image.layers[-1]
        try:
            if layer.size > MAX_LAYER_SIZE:
                raise tarfile.TarError("it is too large")
            with tarfile.open(fileobj=io.BytesIO(b"".join(self.image.read_blob(layer)))) as archive:
                if sum(member.size for member in archive) > MAX_LAYER_SIZE:
                    raise tarfile.TarError("it is too large")
                return files_in(archive)
        except (tarfile.TarError, EOFError, OSError) as error:
            raise CheckFailed(
                f"the top layer of {self.name} is not dayzero's: {error}", hint="build and publish it again"
            ) from error

    def document(self, name: str) -> dict[str, Any]:
        return dict(self._json(self.files.get(f"{HOME}/{name}", b"{}"), name, lambda value: isinstance(value, dict)))

    @property
    def survey(self) -> Survey:
        return Survey.from_json(self.document("contents.json")["survey"])

    def patch_text(self, patch: dict[str, Any]) -> bytes | None:
        return self.files.get(f"{HOME}/patches/{patch['upstream']}/{patch['name']}")

    @property
    def table(self) -> bytes | None:
        paths = [file["path"] for file in self.document("contents.json").get("files", ()) if file["name"] == BAKED_FILE]
        return self.files.get(paths[0]) if paths else None

    def pin(self, own: Pin) -> Pin:
        """The commit and release in the labels. `own` supplies the git URL where they hold none."""
        git, commit, release = (self.label(f"{own.upstream.name}.{part}") for part in ("git", "commit", "release"))
        return Pin(own.upstream, git or own.git, commit, release=release)

    def version_of(self, upstream: str) -> str:
        return self.label(f"{upstream}.release") or (self.label(f"{upstream}.commit") or "")[:12] or "unpinned"
