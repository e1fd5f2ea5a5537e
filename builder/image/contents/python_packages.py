"""[python] packages: wheels, installed into the base's Python."""

import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import msgspec

from builder.image.contents.kind import Identity
from builder.image.contents.layer_kind import LayerKind, LayerRecord
from builder.image.lower_layers import LowerLayer
from builder.image.recorded import ImageRecord
from builder.image.secret_check import NamedFile
from builder.oci.layer import LayerEntry
from builder.oci.model import Image
from builder.recipe.lock import LockedWheel
from builder.recipe.manifest import Manifest
from builder.recipe.python_section import PythonSection, python_section
from builder.recipe.sources.base_python import require_python
from builder.recipe.sources.image_files import ImageFilesystem
from builder.recipe.sources.inputs import Inputs


def wheels_in(record: LayerRecord) -> list[LockedWheel]:
    return msgspec.convert(record.get("wheels", []), list[LockedWheel])


def _installed(wheels: Sequence[LockedWheel], below: Image, inputs: Inputs) -> LowerLayer:
    from builder.image.installing import broken_by, installed_entries

    manifest = inputs.manifest
    python = require_python(ImageFilesystem(below, inputs.context, whole=True), manifest.base)
    details = [
        f"{wheel.name} {wheel.version}" + (f", in the place of {old.version}" if old else "")
        for wheel, old in ((wheel, python.installed.get(wheel.name)) for wheel in wheels)
    ]
    overlaid = {pin.upstream.distribution for name, pin in manifest.pins.items() if manifest.is_overlaid(name)}
    warnings = [words for name, words in broken_by(wheels, python) if name not in overlaid]
    record = {"wheels": [{key: value for key, value in asdict(wheel).items() if value} for wheel in wheels]}
    summary = f"{len(wheels)} installed for Python {python.version}" if wheels else "the base has them all already"
    return LowerLayer(installed_entries(wheels, python, inputs.context), record, summary, details, warnings)


class PythonPackages(LayerKind):
    settings = PythonSection
    in_labels = ("packages",)
    title = "packages"

    def is_wanted(self, manifest: Manifest) -> bool:
        return bool(python_section(manifest.sections).packages)

    def cache_key(self, inputs: Inputs) -> object:
        allowed = inputs.manifest.accept.to_json()
        return [
            list(map(asdict, inputs.wheels())),
            list(map(inputs.manifest.is_overlaid, inputs.manifest.pins)),
            allowed,
        ]

    def make_layer(self, below: Image, inputs: Inputs) -> LowerLayer:
        return _installed(inputs.wheels(), below, inputs)

    def unpublished_files(self, layer: LowerLayer, inputs: Inputs) -> Iterator[NamedFile]:
        """Of the wheels that no package index serves."""
        from builder.recipe.sources.package_wheels import wheel_file

        for wheel in inputs.wheels():
            if wheel.url:
                with zipfile.ZipFile(wheel_file(wheel, inputs.context)) as archive:
                    yield from ((f"{wheel.filename}/{name}", archive.read(name)) for name in archive.namelist())

    def remake_layer(
        self, record: LayerRecord, below: Image, recorded: ImageRecord, inputs: Inputs, notes: list[str]
    ) -> Sequence[LayerEntry]:
        return _installed(wheels_in(record), below, inputs).entries

    def identity(self, record: LayerRecord) -> Identity:
        wheels = {wheel.name: f"{wheel.version} ({(wheel.commit or wheel.sha256)[:12]})" for wheel in wheels_in(record)}
        return {"packages": {**dict.fromkeys(record.get("asked", ()), "as pip resolved it"), **wheels}}

    def components(self, record: LayerRecord) -> list[dict[str, Any]]:
        return [
            {"type": "library", "name": wheel.name, "version": wheel.version}
            | {"hashes": [{"alg": "SHA-256", "content": wheel.sha256}]}
            | ({} if wheel.url else {"purl": f"pkg:pypi/{wheel.name}@{wheel.version}"})
            for wheel in wheels_in(record)
        ] + [{"type": "library", "name": line} for line in record.get("asked", ())]

    def restore(self, record: LayerRecord, manifest: Manifest, folder: Path) -> Manifest:
        section = PythonSection([wheel.line for wheel in wheels_in(record)], {})
        return replace(manifest, sections={**manifest.sections, self.name: section})
