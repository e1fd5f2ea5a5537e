"""The files of an image that dayzero may need: the upstream packages, the tables that they load, and JIT caches."""

from builder.oci.filesystem import LayerStack
from builder.oci.model import Image
from builder.oci.scan import Interest
from builder.support.context import Context

PACKAGES = frozenset({"sglang", "aiter"})
JIT_CACHE_PREFIX = "sgl_kernel_jit_"
_BULK_FOLDERS = frozenset({"__pycache__", "3rdparty", "node_modules", "target", "objects", "build"})
_BULK_SUFFIXES = (".so", ".o", ".a", ".co", ".hsaco", ".pyc", ".whl", ".pack")


def is_of_interest(path: str) -> bool:
    """Whether a path may belong to an upstream package, to a table it loads, or to a JIT cache."""
    parts = path.split("/")
    if f"/{JIT_CACHE_PREFIX}" in path or (parts[-1].endswith(".csv") and "fmoe" in parts[-1]):
        return True
    inside = [index for index, part in enumerate(parts) if part in PACKAGES]
    return bool(inside) and _BULK_FOLDERS.isdisjoint(parts[inside[0] :]) and not path.endswith(_BULK_SUFFIXES)


UPSTREAM_FILES = Interest("1", "sglang and aiter", is_of_interest, lambda path: JIT_CACHE_PREFIX not in path)


class ImageFilesystem(LayerStack):
    def __init__(self, image: Image, context: Context) -> None:
        super().__init__(image, context, UPSTREAM_FILES)
