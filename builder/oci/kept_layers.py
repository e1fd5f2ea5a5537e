"""Keeping a registry's blobs in the cache as they pass, so that none is fetched twice and a cut download goes on."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from builder.oci.model import Descriptor
from builder.support.context import Context
from builder.support.errors import BadInput, CheckFailed, Unavailable
from builder.support.files import file_chunks, hex_of
from builder.support.streams import verified

Download = Callable[[int], Iterator[bytes]]  # from this byte on


def _through(partial: Path, size: int, download: Download, context: Context) -> Iterator[bytes]:
    """What an earlier run got, and then the rest, which is added to it."""
    if partial.is_file() and partial.stat().st_size > size:
        partial.unlink()
    held = partial.stat().st_size if partial.is_file() else 0
    if held:
        yield from file_chunks(partial)
    is_kept = True
    for chunk in download(held) if held < size else ():
        try:
            if is_kept:
                with partial.open("ab") as file:
                    file.write(chunk)
        except OSError as error:
            is_kept = False
            partial.unlink(missing_ok=True)
            context.progress.say(f"warning: a layer is not kept in {context.cache.root}: {error.strerror}")
        yield chunk


def kept(blob: Descriptor, name: str, download: Download, context: Context) -> Iterator[bytes]:
    cache = context.cache
    sha256 = hex_of(blob.digest)
    with ExitStack() as stack:
        try:
            stack.enter_context(cache.lock(f"blob-{sha256}", Unavailable("in use")))
            partial = cache.new_entry("blobs/sha256", f"{sha256}.partial")
            partial.parent.mkdir(parents=True, exist_ok=True)
        except (Unavailable, BadInput, OSError):  # another reader is keeping it, or the cache is read-only
            yield from verified(download(0), sha256, name)
            return
        try:
            yield from verified(_through(partial, blob.size, download, context), sha256, name)
        except CheckFailed:
            partial.unlink(missing_ok=True)
            raise
        if partial.is_file():
            os.replace(partial, cache.new_entry("blobs/sha256", sha256))
