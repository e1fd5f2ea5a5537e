"""The patches, and the files that they change."""

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from builder.image.contents.kind import BuildInputs, ContentKind, Identity
from builder.image.contents.python_packages import wheels_in
from builder.image.layer_files import ContentItem, FileSwap, own_file
from builder.image.recorded import ImageRecord
from builder.oci.model import Image
from builder.patches.parser import parse_patch
from builder.patches.patched_tree import PatchedTree
from builder.patches.reach import is_aiter_kernel, reach_of
from builder.patches.series import write_series
from builder.recipe.manifest import Manifest, SeriesChoice
from builder.recipe.sources.base_python import require_python
from builder.recipe.sources.image_files import ImageFilesystem
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.installed import image_tree, package_tree
from builder.recipe.sources.tree import FileState, SourceTree
from builder.recipe.upstreams import UPSTREAMS
from builder.support.errors import CheckFailed, Unavailable
from builder.support.files import sha256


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
        if before != after and (reach_of(upstream, path) == "runtime" or is_aiter_kernel(upstream, path)):
            inside = path.removeprefix(upstream.package) if patched.tree.in_package(path) else f"/../{path}"
            yield FileSwap(upstream.name + inside, sha256(before.data) if before else None, after)


def _record_swaps(patched: Mapping[str, PatchedTree], below: Image, inputs: Inputs) -> Iterator[FileSwap]:
    """A patched package's RECORD follows its files, so that pip can check and remove them."""
    from builder.image.installing import updated_record

    python = require_python(ImageFilesystem(below, inputs.context, whole=True), inputs.manifest.base)
    site_of = {name: posixpath.dirname(str(python.folder_of(name))) for name in patched}
    owned: dict[str, list[str]] = {}
    for name in patched:
        if (owner := python.owner_of(name)) and python.files_of(owner) is not None:
            owned.setdefault(owner.folder, []).append(name)
    for folder, names in owned.items():
        site = site_of[names[0]]
        before = python.filesystem.read(f"{folder}/RECORD") or b""
        changes = {f"{site}/{swap.name}": swap.after for name in names for swap in _swaps_of(patched[name])}
        name = f"{names[0]}/../{posixpath.relpath(folder, site)}/RECORD"
        yield FileSwap(name, sha256(before), FileState(updated_record(before, site, changes)))


def _with_records(item: ContentItem, below: Image | None, inputs: Inputs) -> ContentItem:
    packages = {name: tree for name, tree in item.trees.items() if name not in UPSTREAMS and tree.changes}
    if not packages or below is None:
        return item
    return item._replace(swaps=[*item.swaps, *_record_swaps(packages, below, inputs)])


def patches_item(patched: Mapping[str, PatchedTree]) -> ContentItem:
    applied = [(upstream, each.patch) for upstream, tree in patched.items() for each in tree.applied]
    listed = [
        {"upstream": upstream, "name": patch.name, "sha256": sha256(patch.text)}
        | ({} if patch.strip is None else {"strip": patch.strip})
        for upstream, patch in applied
    ]
    texts = [own_file(f"patches/{upstream}/{patch.name}", patch.text) for upstream, patch in applied]
    return ContentItem(
        [swap for tree in patched.values() for swap in _swaps_of(tree)], texts, {"patches": listed}, patched
    )


def _source(recorded: ImageRecord, name: str, inputs: Inputs) -> SourceTree:
    """The recipe at hand only supplies a git URL where the image records none."""
    below = recorded.below_top_layer()
    if name not in UPSTREAMS:
        from builder.recipe.sources.package_wheels import tree_in_wheels

        others = sorted({patch["upstream"] for patch in recorded.listed("patches")})
        tree = tree_in_wheels(name, wheels_in(recorded.records.get("python", {})), inputs.context)
        if tree := tree or package_tree(name, below, recorded.name, others, inputs.context):
            return tree
        raise CheckFailed(f"{recorded.name} has patches to {name}, and no such package")
    own = inputs.manifest.pins[name]
    if recorded.label(f"{name}.from"):  # the base was checked to hold the very files that were patched
        told = {name: recorded.survey.packages[name].path}
        return image_tree(own.upstream, below, recorded.name, told, inputs.context)
    return inputs.varied(recorded.pin(own)).tree(name)


class Patches(ContentKind[list[RecordedPatch]]):
    in_labels = ("patches",)

    def item(self, build_inputs: BuildInputs) -> ContentItem:
        return _with_records(patches_item(build_inputs.patched), build_inputs.below, build_inputs.inputs)

    def read(self, recorded: ImageRecord) -> list[RecordedPatch]:
        return [
            RecordedPatch(
                entry["upstream"], entry["name"], entry["sha256"], entry.get("strip"), recorded.patch_text(entry)
            )
            for entry in recorded.listed("patches")
        ]

    def remake(
        self, record: list[RecordedPatch], recorded: ImageRecord, inputs: Inputs, notes: list[str]
    ) -> ContentItem:
        patched: dict[str, PatchedTree] = {}
        for each in record:
            if each.text is None or sha256(each.text) != each.sha256:
                raise CheckFailed(f"the layer's {each.name} is not the patch that the labels name")
            tree = patched.get(each.upstream) or PatchedTree(_source(recorded, each.upstream, inputs))
            patch = parse_patch(each.text, Path(each.name), each.strip)
            patched[each.upstream] = tree.with_patch(replace(patch, had_crlf=True))  # the record has plain line endings
        for tree in patched.values():
            if any(is_aiter_kernel(tree.tree.upstream, path) for each in tree.applied for path in each.absent):
                raise Unavailable("its patches to aiter's kernels were made on a folder that is not here")
        return _with_records(patches_item(patched), recorded.below_top_layer(), inputs)

    def identity(self, record: list[RecordedPatch]) -> Identity:
        return {"patches": {f"{patch.upstream}/{patch.name}": patch.sha256 for patch in record}}

    def restore(self, record: list[RecordedPatch], manifest: Manifest, folder: Path) -> Manifest:
        names = list(dict.fromkeys([*manifest.pins, *(patch.upstream for patch in record)]))
        for name in names:
            if not name.isidentifier():
                raise ValueError(name)
            write_series(folder / name, [(p.name, p.text or b"", p.strip) for p in record if p.upstream == name])
        return replace(manifest, series={name: SeriesChoice(folder / name) for name in names})
