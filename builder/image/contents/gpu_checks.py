"""A team's own checks for the quick gate."""

from collections.abc import Mapping
from pathlib import Path

from builder.image.contents.kind import BuildInputs, ContentKind, Identity
from builder.image.layer_files import HOME, ContentItem, own_file
from builder.image.recorded import ImageRecord
from builder.proofs.gpu_checks import own_checks_of
from builder.recipe.manifest import Manifest
from builder.recipe.sources.inputs import Inputs
from builder.support.files import sha256

CheckFiles = Mapping[str, bytes]  # by their path under /dayzero


def _item(files: CheckFiles) -> ContentItem:
    return ContentItem(files=[own_file(name, data) for name, data in files.items()])


def _files_of(manifest: Manifest) -> CheckFiles:
    checks = own_checks_of(manifest).values()
    return {f"checks/{check.name}/{name}": data for check in checks for name, data in check.files.items()}


class GpuChecks(ContentKind[CheckFiles]):
    def item(self, build_inputs: BuildInputs) -> ContentItem:
        return _item(_files_of(build_inputs.inputs.manifest))

    def read(self, recorded: ImageRecord) -> CheckFiles | None:
        held = (path for path in recorded.files if path.startswith(f"{HOME}/checks/"))
        return {path.removeprefix(f"{HOME}/"): recorded.files[path] for path in held} or None

    def remake(self, record: CheckFiles, recorded: ImageRecord, inputs: Inputs, notes: list[str]) -> ContentItem:
        if record != _files_of(inputs.manifest):
            notes.append(
                "its own checks were not made again, and are taken from the image: they are not this workspace's"
            )
        return _item(record)

    def identity(self, record: CheckFiles) -> Identity:
        return {"checks": {name.removeprefix("checks/"): sha256(data) for name, data in record.items()}}

    def restore(self, record: CheckFiles, manifest: Manifest, folder: Path) -> Manifest:
        return manifest  # a bisection has one test for all candidates, so the workspace's checks stay
