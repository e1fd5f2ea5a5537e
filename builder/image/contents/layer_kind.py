"""A kind of content that has a layer of its own, under the patches. Its record is in a label."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from builder.image.contents.kind import BuildInputs, ContentKind, content_kinds
from builder.image.layer_files import ContentItem
from builder.image.lower_layers import LowerLayer
from builder.image.recorded import ImageRecord
from builder.image.secret_check import NamedFile, files_among
from builder.oci.layer import LayerEntry
from builder.oci.model import Image
from builder.recipe.manifest import Manifest
from builder.recipe.sources.inputs import Inputs

LayerRecord = Mapping[str, Any]


class LayerKind(ContentKind[LayerRecord]):
    title: str  # of its row in a build's report
    # `make_layer` then gets the image with its patches. Its layer still goes under them, above the other kinds'.
    is_made_from_the_image: ClassVar[bool] = False

    @abstractmethod
    def is_wanted(self, manifest: Manifest) -> bool: ...

    @abstractmethod
    def make_layer(self, below: Image, inputs: Inputs) -> LowerLayer: ...

    def unpublished_files(self, layer: LowerLayer, inputs: Inputs) -> Iterable[NamedFile]:
        """Those to be checked for secrets. What upstream itself has published holds none of the user's."""
        return files_among(layer.entries)

    def cache_key(self, inputs: Inputs) -> object:
        """All that `make_layer` depends on but the image below, so that its result can be kept. None if that is not known."""
        return None

    @abstractmethod
    def remake_layer(
        self, record: LayerRecord, below: Image, recorded: ImageRecord, inputs: Inputs, notes: list[str]
    ) -> Sequence[LayerEntry]:
        """For `verify`. What it has to take on the image's word belongs in the notes."""

    def item(self, build_inputs: BuildInputs) -> None:
        return None

    def read(self, recorded: ImageRecord) -> LayerRecord | None:
        return recorded.records.get(self.name)

    def remake(self, record: LayerRecord, recorded: ImageRecord, inputs: Inputs, notes: list[str]) -> ContentItem:
        return ContentItem()


def layer_kinds() -> list[LayerKind]:
    """Lowest first."""
    return [kind for kind in content_kinds() if isinstance(kind, LayerKind)]
