"""The files of an image that dayzero may need: the upstream packages, the tables that they load, and JIT caches."""

import re
from collections.abc import Collection

from builder.oci.filesystem import LayerStack
from builder.oci.model import Descriptor, Image
from builder.oci.scan import ScanFilter
from builder.support.context import Context
from builder.support.files import content_key

PACKAGES = frozenset({"sglang", "aiter"})
JIT_CACHE_PREFIX = "sgl_kernel_jit_"
_BULK_FOLDERS = frozenset({"__pycache__", "3rdparty", "node_modules", "target", "objects", "build"})
_BULK_SUFFIXES = (".so", ".o", ".a", ".co", ".hsaco", ".pyc", ".whl", ".pack")


LOWER_LAYERS_LABEL = "dayzero.layers"
_ABOUT_PYTHON = re.compile(
    r".*(\.(dist|egg)-info(/(METADATA|PKG-INFO|RECORD))?|/pyvenv\.cfg|/(site|dist)-packages|/bin/python[\d.]*"
    r"|/libc(\.so\.6|-2\.\d+\.so)|/\.aiter/build)"
)
_UPSTREAMS_METADATA = re.compile(r"/(sglang|(amd_)?aiter)-[^/]*\.dist-info/")
_MAY_BE_ABOUT_PYTHON = (
    *("-info", "METADATA", "PKG-INFO", "RECORD", "pyvenv.cfg", "-packages", "/python", "/python3", "/libc.so.6"),
    *(f"/python3.{minor}" for minor in range(8, 20)),
    *(f"/libc-2.{minor}.so" for minor in range(17, 34)),
    "/.aiter/build",
)


def is_of_interest(path: str) -> bool:
    """Whether a path may belong to an upstream package, to a table it loads, or to a JIT cache."""
    if f"/{JIT_CACHE_PREFIX}" in path or (path.endswith(".csv") and "fmoe" in path.rpartition("/")[2]):
        return True
    if "/sglang" not in path and "/aiter" not in path:
        return False
    parts = path.split("/")
    inside = [index for index, part in enumerate(parts) if part in PACKAGES or part == "aiter_meta"]
    return bool(inside) and _BULK_FOLDERS.isdisjoint(parts[inside[0] :]) and not path.endswith(_BULK_SUFFIXES)


def _is_listed(path: str) -> bool:
    if path.endswith(_MAY_BE_ABOUT_PYTHON) and _ABOUT_PYTHON.fullmatch(path):
        return True
    return is_of_interest(path) or (".dist-info/" in path and _UPSTREAMS_METADATA.search(path) is not None)


def _is_kept(path: str) -> bool:
    return JIT_CACHE_PREFIX not in path and "/bin/python" not in path


UPSTREAM_FILES = ScanFilter("2", "sglang and aiter", _is_listed, _is_kept, lambda path: path.endswith(".co"))

_ALL_FILES = ScanFilter("all", "", lambda path: True, lambda path: True)  # of a layer that we have just made


def interest_in(packages: Collection[str]) -> ScanFilter:
    """With the files of these installed packages too. Each other set of them means another reading of the base."""
    if not (others := sorted(set(packages) - PACKAGES)):
        return UPSTREAM_FILES
    theirs = re.compile(rf"-packages/({'|'.join(map(re.escape, others))})(/|$)(?!.*(__pycache__|\.so$))")
    key = f"{UPSTREAM_FILES.key}-{content_key(others)[:12]}"
    return UPSTREAM_FILES._replace(key=key, lists=lambda path: _is_listed(path) or theirs.search(path) is not None)


class ImageFilesystem(LayerStack):
    def __init__(self, image: Image, context: Context, *, packages: Collection[str] = (), whole: bool = False) -> None:
        """An image with our lower layers is always read whole: they hold parts of packages, which can look complete."""
        is_whole = whole or LOWER_LAYERS_LABEL in image.labels
        interest = interest_in(packages)
        super().__init__(image, context, interest._replace(sought="all of its files") if is_whole else interest)
        while is_whole and self.read_deeper():
            pass

    def interest_for(self, layer: Descriptor) -> ScanFilter:
        return _ALL_FILES if layer.digest in self.image.own_blobs else super().interest_for(layer)
