"""The files of the compilers' caches: which kernels they hold, and moving them to another folder."""

import io
import json
import posixpath
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from builder.image.recorded import MAX_LAYER_SIZE
from builder.oci.layer import WHITEOUT, LayerEntry, packed, write_tar
from builder.runners.kernel_folders import SITE_FILE
from builder.support.errors import CheckFailed
from builder.support.files import MB, stays_inside

MAX_FILES = 100_000
MAX_SIZE = MAX_LAYER_SIZE
_TRITON_GROUP = "__grp__"
# For each cache, a file that shows that a compile was finished. `key` is the same if that kernel is compiled again.
_FINISHED = {
    "triton": r"(?P<key>[^/]+)/(?:__grp__(?P<name>[^/]+)\.json|(?P<other>[^/.]+)[^/]*\.(?:so|autotune\.json))",
    "flydsl": r"(?P<key>(?P<name>[^/]+?)(?:_[0-9a-f]+)?)/[^/]+\.pkl",
    "aiter": r"(?P<key>[^/]+)\.so",
    "aiter-templates": r"build/(?:gfx[^/]+/)?(?P<key>[^/]+)(?:/lib\.so|\.hsaco)",
    "tvm-ffi": r"(?:[^/]+/)?(?P<key>[^/]+?)(?:_[0-9a-f]{16})?\.so",
    "sglang-jit": r"[^/]+/(?P<key>[^/]+)/build-[^/]+/deps-[^/]+/[^/]+\.so",
    "tilelang": r"(?:.+/)?(?P<key>(?P<name>[0-9a-f]{12})[0-9a-f]*)/params\.pkl",
    "inductor": r"fxgraph/[^/]+/(?P<key>(?P<name>[^/]{1,12})[^/]*)/[^/]+",
}
# Its graphs hold the paths that they were made under. The Triton kernels that they launch are baked.
NOT_BAKED = "inductor"


class Kernel(NamedTuple):
    cache: str
    key: str
    name: str

    def __str__(self) -> str:
        return f"{self.name} ({self.cache})"


class KernelFiles(NamedTuple):
    files: Mapping[str, bytes]  # by CACHE/PATH
    site: str | None  # the image's site-packages; None if no cache was ever set


def kernel_finished_by(path: str) -> Kernel | None:
    cache, _, inside = path.partition("/")
    if cache not in _FINISHED or not (found := re.fullmatch(_FINISHED[cache], inside)):
        return None
    parts = found.groupdict()
    return Kernel(cache, parts["key"], parts.get("name") or parts.get("other") or parts["key"])


def kernels_in(paths: Iterable[str]) -> list[Kernel]:
    return sorted({kernel for path in paths if (kernel := kernel_finished_by(path))})


def by_kernel(files: Mapping[str, bytes]) -> dict[Kernel, dict[str, bytes]]:
    """Without what a compile left that failed, or was cut short."""
    companions = defaultdict(list)
    grouped: dict[Kernel, dict[str, bytes]] = defaultdict(dict)
    for path in files:
        if not kernel_finished_by(path):
            companions[posixpath.dirname(path)].append(path)
    for path in files:
        if kernel := kernel_finished_by(path):
            grouped[kernel] |= {each: files[each] for each in (path, *companions[posixpath.dirname(path)])}
    return dict(grouped)


def moved_to(folder: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The whole kernels among the files, as they must be under that folder. Triton lists its files by absolute path."""
    moved: dict[str, bytes] = {}
    for kernel, own in by_kernel(files).items():
        if kernel.cache != NOT_BAKED:
            moved |= own
    for path, data in moved.items():
        if posixpath.basename(path).startswith(_TRITON_GROUP):
            try:
                names = sorted(json.loads(data)["child_paths"])
            except (ValueError, KeyError, TypeError) as error:
                raise CheckFailed(f"{path} is not Triton's list of a kernel's files") from error
            paths = {name: f"{folder}/{posixpath.dirname(path)}/{name}" for name in names}
            moved[path] = json.dumps({"child_paths": paths}).encode()
    return moved


def require_within_limits(count: int, size: int, name: object) -> None:
    if count > MAX_FILES or size > MAX_SIZE:
        raise CheckFailed(
            f"{name} is over the limit of {MAX_FILES} files or {MAX_SIZE // MB} MB",
            hint="use a base that has aiter's modules built, or split the profiles among recipes",
        )


def read_archive(data: bytes, name: object) -> dict[str, bytes]:
    """A tar archive of plain files, compressed or not."""
    files: dict[str, bytes] = {}
    size = 0
    try:
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            for member in archive:
                size += member.size
                require_within_limits(len(files) + 1, size, name)
                is_sound = member.isfile() and stays_inside(member.name) and f"/{WHITEOUT}" not in f"/{member.name}"
                if not is_sound or (stream := archive.extractfile(member)) is None:
                    raise tarfile.TarError(f"{member.name!r} is no plain file of a cache")
                files[member.name] = stream.read()
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise CheckFailed(f"{name} is no archive of kernels: {str(error).splitlines()[0]}") from error
    return files


def write_archive(files: Mapping[str, bytes]) -> bytes:
    return packed(write_tar(LayerEntry(f"/{path}", data=data) for path, data in files.items()))


def unpack(data: bytes, name: object) -> KernelFiles:
    """What `kernel_folders.pack` wrote."""
    files = read_archive(data, name)
    site = files.pop(SITE_FILE, None)
    return KernelFiles(files, None if site is None else site.decode())
