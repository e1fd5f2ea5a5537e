"""Reading a recipe back from an image, for `verify`, `diff` and `bisect`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from builder.image.contents.kind import ContentKind, content_kinds
from builder.image.recorded import ImageRecord
from builder.support.errors import CheckFailed


@contextmanager
def sound_record(recorded: ImageRecord) -> Iterator[None]:
    """An image's record is anyone's text, so a value of another shape is damage."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, msgspec.ValidationError) as error:
        raise CheckFailed(
            f"the record in {recorded.name} does not fit its content: {error!r}", hint="build and publish it again"
        ) from error


def recipe_in(recorded: ImageRecord) -> list[tuple[ContentKind[Any], Any]]:
    """Each kind of content that the image has, with its record. Nothing is fetched but the image's own layer."""
    with sound_record(recorded):
        return [(kind, record) for kind in content_kinds() if (record := kind.read(recorded)) is not None]
