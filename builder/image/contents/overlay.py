"""An upstream's source, laid over the base's."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from builder.image.contents.kind import Identity
from builder.image.contents.layer_kind import LayerKind, LayerRecord
from builder.image.lower_layers import LowerLayer
from builder.image.recorded import ImageRecord
from builder.image.secret_check import NamedFile, files_among
from builder.oci.layer import LayerEntry
from builder.oci.model import Image
from builder.recipe.accept import Accept, AcceptedFinding
from builder.recipe.manifest import Manifest
from builder.recipe.sources.inputs import Inputs


class Overlay(LayerKind):
    title = "overlay"

    @property
    def upstream(self) -> str:
        return self.name.removesuffix("-overlay")

    def is_wanted(self, manifest: Manifest) -> bool:
        return manifest.is_overlaid(self.upstream)

    def cache_key(self, inputs: Inputs) -> object:
        manifest = inputs.manifest
        if manifest.pins[self.upstream].path:
            return None
        tree = inputs.tree(self.upstream)
        return [tree.identity, tree.version, manifest.package_paths, manifest.accept.to_json()]

    def make_layer(self, below: Image, inputs: Inputs) -> LowerLayer:
        from builder.image.overlaying import overlay

        return overlay(self.upstream, below, inputs)

    def unpublished_files(self, layer: LowerLayer, inputs: Inputs) -> Iterable[NamedFile]:
        is_public = inputs.tree(self.upstream).kind == "wheel" or inputs.manifest.pins[self.upstream].is_upstreams_own
        return () if is_public else files_among(layer.entries)

    def remake_layer(
        self, record: LayerRecord, below: Image, recorded: ImageRecord, inputs: Inputs, notes: list[str]
    ) -> Sequence[LayerEntry]:
        from builder.image.overlaying import overlay

        name = self.upstream
        own = inputs.manifest.pins[self.upstream]
        if record["from"] in ("wheel", "git") or (own.path and own.path.is_dir()):
            pin = own if record["from"] == "folder" else replace(recorded.pin(own), version=record["version"])
            paths = {name: held.path for name, held in recorded.survey.packages.items()}
            # What it accepted is shown beside the checks, and changes no byte.
            lenient = Accept(findings=(AcceptedFinding("compiled-code", "", "as it was built"),))
            again = inputs.varied(pin).manifest
            again_inputs = inputs.with_manifest(replace(again, package_paths=paths, accept=lenient))
            again_inputs.way = record["from"] if pin.is_remote else "auto"
            layer = overlay(name, below, again_inputs, removes_binaries="stale_binaries" in record)
            if pin.is_remote or layer.record == record:
                return layer.entries
        notes.append(
            f"its {name} was not made again, and is taken from the image: it came from a {record['from']} that is not here"
        )
        return recorded.lower_entries(self.name)

    def identity(self, record: LayerRecord) -> Identity:
        over = {self.upstream: f"{record['version'] or record['from']} over {record['over']}"}
        return {f"{self.upstream} overlay": {**over, **record.get("files", {})}}

    def restore(self, record: LayerRecord, manifest: Manifest, folder: Path) -> Manifest:
        return replace(manifest, overlays=manifest.overlays | {self.upstream})
