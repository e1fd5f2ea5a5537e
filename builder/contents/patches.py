"""The patches, and the files that they change."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from builder.contents.kind import ContentKind, Identity, Ingredients
from builder.errors import CheckFailed
from builder.image.layer_files import FileSwap, Item, own_file
from builder.image.recorded import Recorded
from builder.oci.model import Image, manifest_for
from builder.patching.parser import parse_patch
from builder.patching.patched_tree import PatchedTree
from builder.patching.reach import reach_of
from builder.patching.series import write_series
from builder.recipe.manifest import Manifest, SeriesChoice
from builder.sources.inputs import Inputs
from builder.sources.installed import image_tree
from builder.sources.tree import SourceTree
from builder.support.files import canonical_json, sha256


class RecordedPatch(NamedTuple):
    upstream: str
    name: str
    sha256: str
    strip: int | None
    text: bytes | None  # a source build has no layer to read it from


def _swaps_of(patched: PatchedTree) -> Iterator[FileSwap]:
    upstream = patched.tree.upstream
    for path, after in sorted(patched.changes.items()):
        before = patched.tree.read(path)
        if reach_of(upstream, path) == "runtime" and before != after:
            yield FileSwap(
                upstream.name + path.removeprefix(upstream.package),
                sha256(before.data) if before else None,
                after,
            )


def patches_item(patched: Mapping[str, PatchedTree]) -> Item:
    applied = [(upstream, each.patch) for upstream, tree in patched.items() for each in tree.applied]
    listed = [
        {"upstream": upstream, "name": patch.name, "sha256": sha256(patch.text)}
        | ({} if patch.strip is None else {"strip": patch.strip})
        for upstream, patch in applied
    ]
    texts = [own_file(f"patches/{upstream}/{patch.name}", patch.text) for upstream, patch in applied]
    return Item([swap for tree in patched.values() for swap in _swaps_of(tree)], texts, {"patches": listed}, patched)


def _below_our_layer(image: Image) -> Image:
    config = canonical_json({**image.config, "rootfs": {"type": "layers", "diff_ids": image.diff_ids[:-1]}})
    return Image(manifest_for(image.family, config, image.manifest["layers"][:-1]), config, image.store)


def _source(recorded: Recorded, name: str, inputs: Inputs) -> SourceTree:
    """The recipe at hand only supplies a git URL where the image records none."""
    own = inputs.manifest.pins[name]
    if recorded.label(f"{name}.from"):  # the base was checked to hold the very files that were patched
        told = {name: recorded.survey.packages[name].path}
        return image_tree(own.upstream, _below_our_layer(recorded.image), recorded.name, told, inputs.context)
    return inputs.varied(recorded.pin(own)).tree(name)


class Patches(ContentKind[list[RecordedPatch]]):
    in_labels = ("patches",)

    def item(self, made_of: Ingredients) -> Item:
        return patches_item(made_of.patched)

    def read(self, recorded: Recorded) -> list[RecordedPatch]:
        return [
            RecordedPatch(
                entry["upstream"], entry["name"], entry["sha256"], entry.get("strip"), recorded.patch_text(entry)
            )
            for entry in recorded.listed("patches")
        ]

    def remake(self, record: list[RecordedPatch], recorded: Recorded, inputs: Inputs, notes: list[str]) -> Item:
        patched: dict[str, PatchedTree] = {}
        for each in record:
            if each.text is None or sha256(each.text) != each.sha256:
                raise CheckFailed(f"the layer's {each.name} is not the patch that the labels name")
            tree = patched.get(each.upstream) or PatchedTree(_source(recorded, each.upstream, inputs))
            patch = parse_patch(each.text, Path(each.name), each.strip)
            patched[each.upstream] = tree.with_patch(replace(patch, had_crlf=True))  # the record has plain line endings
        return patches_item(patched)

    def identity(self, record: list[RecordedPatch]) -> Identity:
        return {"patches": {f"{patch.upstream}/{patch.name}": patch.sha256 for patch in record}}

    def restore(self, record: list[RecordedPatch], manifest: Manifest, folder: Path) -> Manifest:
        for name in manifest.pins:
            write_series(folder / name, [(p.name, p.text or b"", p.strip) for p in record if p.upstream == name])
        return replace(manifest, series={name: SeriesChoice(folder / name) for name in manifest.pins})
