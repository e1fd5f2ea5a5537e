"""Opening an image by reference, wherever it lives."""

from functools import cache
from typing import TYPE_CHECKING

from builder.oci.archive import read_archive
from builder.oci.layout import read_layout
from builder.oci.model import Image, Store
from builder.oci.reference import EngineReference, Reference, RegistryReference, parse_reference
from builder.oci.registry import RegistryStore, read_registry
from builder.support.context import Context

if TYPE_CHECKING:
    from builder.oci.scan import ScanFilter


def open_image(reference: Reference, context: Context, interest: "ScanFilter | None" = None) -> Image:
    """With `interest`, an image that can be read only whole is scanned as it passes."""
    if isinstance(reference, RegistryReference):
        return read_registry(reference, context)
    if isinstance(reference, EngineReference):
        from builder.oci.daemon import read_daemon

        return read_daemon(reference, context, interest)
    if reference.transport == "docker-archive":
        return read_archive(reference.path, reference.tag)

    @cache
    def open_base_store(location: str) -> Store:
        base = parse_reference(location)
        store = RegistryStore(base, context) if isinstance(base, RegistryReference) else open_image(base, context).store
        assert store is not None
        return store

    return read_layout(reference.path, reference.tag, open_base_store)
