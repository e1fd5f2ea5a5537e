"""Putting the layer on a base, or on nothing."""

from collections.abc import Iterable, Mapping
from functools import partial

from builder.image.config_label import config_label
from builder.image.layer_files import ContentItem, layer_entries
from builder.image.survey import Survey
from builder.oci.layer import packed, write_tar
from builder.oci.model import Image, append_layer, digest_of, empty_image


def assemble(
    base: Image | None,
    contents: Iterable[ContentItem],
    survey: Survey,
    labels: Mapping[str, str],
    env: Mapping[str, str],
) -> Image:
    base = base or empty_image()
    for item in contents:
        env = {**env, **item.environment(base.environment, survey)}
    tar = write_tar(layer_entries(contents, survey))
    comment = "dayzero build: patches, tuned MoE tables and serve profiles"
    with_layer = partial(append_layer, base, packed(tar), digest_of(tar), env=env, comment=comment)
    return with_layer(labels={**labels, **config_label(with_layer(labels=labels))})
