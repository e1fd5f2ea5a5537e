"""Putting the layer on a base, or on nothing."""

from collections.abc import Iterable, Mapping

from builder.image.layer_files import Item, layer_entries
from builder.image.survey import Survey
from builder.oci.layer import packed, write_tar
from builder.oci.model import Image, append_layer, digest_of, empty_image


def assemble(
    base: Image | None, contents: Iterable[Item], survey: Survey, labels: Mapping[str, str], env: Mapping[str, str]
) -> Image:
    base = base or empty_image()
    for item in contents:
        env = {**env, **item.environment(base.environment, survey)}
    tar = write_tar(layer_entries(contents, survey))
    comment = "dayzero build: patches, tuned MoE tables and serve profiles"
    return append_layer(base, packed(tar), digest_of(tar), labels=labels, env=env, comment=comment)
