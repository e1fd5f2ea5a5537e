"""What a kind of content must do, so that both build methods, `verify`, `diff` and `bisect` know it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from builder.image.layer_files import ContentItem
from builder.image.recorded import ImageRecord
from builder.oci.model import Image
from builder.patches.patched_tree import PatchedTree
from builder.recipe.manifest import Manifest
from builder.recipe.sources.inputs import Inputs
from builder.support.files import sha256
from builder.support.plugins import CONTENT_KINDS, content_kind
from builder.tables.bake import BakedFile
from builder.tables.loading import LoadedTable
from builder.tables.merged_set import SetFacts
from builder.tables.rules import LookupRules

Record = TypeVar("Record")
Identity = Mapping[str, Mapping[str, Any]]  # by section and name, the values that `diff` compares


class BakedTables(NamedTuple):
    files: Mapping[str, BakedFile]
    set_facts: SetFacts | None
    rules: LookupRules | None  # of the image's aiter, where they were needed and could be read


class BuildInputs(NamedTuple):
    """What a build has made ready."""

    inputs: Inputs
    patched: Mapping[str, PatchedTree]
    tables: Sequence[LoadedTable] = ()
    baked: BakedTables | None = None  # known once the base has been surveyed
    below: Image | None = None  # the base with our lower layers, in a layer build that has one


class ContentKind(ABC, Generic[Record]):
    """`Record` is what an image says of this content."""

    settings: ClassVar[Any] = None  # the type of its key in a manifest; the value is in `manifest.sections`
    follows_the_survey: ClassVar[bool] = False  # its item depends on what the base holds
    in_labels: ClassVar[tuple[str, ...]] = ()  # the sections of its identity that a source build shows too

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def item(self, build_inputs: BuildInputs) -> ContentItem | None:
        """None if the recipe has none of it."""

    def read(self, recorded: ImageRecord) -> Record | None:
        """By default, what its item recorded under the kind's name. None if the image has none of it."""
        record: Record | None = recorded.document("contents.json").get(self.name)
        return record

    @abstractmethod
    def remake(self, record: Record, recorded: ImageRecord, inputs: Inputs, notes: list[str]) -> ContentItem:
        """The item again, for `verify`. What it has to take on the image's word belongs in the notes."""

    @abstractmethod
    def identity(self, record: Record) -> Identity: ...

    def components(self, record: Record) -> list[dict[str, Any]]:
        """For the SBOM, as CycloneDX has them."""
        return []

    def fingerprint(self, inputs: Inputs) -> object:
        """By which `bisect` tells two recipes' settings apart: what they make, wherever their files lie."""
        item = self.item(BuildInputs(inputs, {})) or ContentItem()
        files = [(swap.name, swap.after and sha256(swap.after.data)) for swap in item.swaps]
        return [*files, *((file.path, sha256(file.data)) for file in item.files)], dict(item.record)

    @abstractmethod
    def restore(self, record: Record, manifest: Manifest, folder: Path) -> Manifest:
        """The manifest that would build it again, for `bisect`. The files that this needs go into `folder`."""


def content_kinds() -> list[ContentKind[Any]]:
    """In the order in which their items stand in a layer's record."""
    return sorted(map(content_kind, CONTENT_KINDS), key=lambda kind: kind.follows_the_survey)


def items_of(build_inputs: BuildInputs, *, after_the_survey: bool) -> list[ContentItem]:
    kinds = (kind for kind in content_kinds() if kind.follows_the_survey == after_the_survey)
    return [item for kind in kinds if (item := kind.item(build_inputs)) is not None]
