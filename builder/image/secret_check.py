"""Keeping secrets out of an image: the one check that every file passes on its way in."""

from collections.abc import Iterable, Iterator, Sequence

from builder.image.layer_files import ContentItem
from builder.oci.layer import LayerEntry
from builder.recipe.accept import SECRET
from builder.recipe.sources.inputs import Inputs
from builder.support.errors import BadInput
from builder.support.files import code_hash, content_key, sha256
from builder.support.secret_files import secret_in_file
from builder.support.shorten import first_lines

NamedFile = tuple[str, bytes]  # its path, as the user knows it, and its content
_SHOWN = 10


def files_among(entries: Iterable[LayerEntry]) -> Iterator[NamedFile]:
    return ((entry.path, entry.data) for entry in entries if entry.kind == "file" and entry.data)


def files_in_items(items: Sequence[ContentItem]) -> Iterator[NamedFile]:
    """A file that a patch changes is upstream's but for the patch, which is among the item's own files."""
    for item in items:
        yield from files_among(item.files)
        for swap in item.swaps:
            if swap.after and not (swap.before and item.trees):
                yield swap.name, swap.after.data


def _is_allowed(path: str, inputs: Inputs) -> bool:
    names = (entry.match for entry in inputs.manifest.accept.findings if entry.kind == SECRET)
    return any(f"/{path}".endswith(f"/{name.lstrip('/')}") for name in names)


def refuse_secrets(files: Iterable[NamedFile], inputs: Inputs) -> None:
    to_check = [(path, data) for path, data in files if not _is_allowed(path, inputs)]
    if not to_check:
        return
    cache = inputs.context.cache
    key = content_key([(path, sha256(data)) for path, data in to_check], code_hash("support"))
    if cache.recall("no-secret", key):
        return
    with inputs.context.progress.task("looking for secrets"):
        found = [f"{path}: {what}" for path, data in to_check if (what := secret_in_file(path, data))]
    if found:
        raise BadInput(
            "a file looks like it holds a secret, and would be written into the image",
            details=first_lines(found, _SHOWN),
            hint="take it out, and mount it when the container starts. If it is no secret, add [[accept.findings]] "
            f'with kind = "{SECRET}", match = "the end of its path" and a reason to {inputs.manifest.path.name}',
        )
    cache.remember("no-secret", key, True)
