"""Points each compiler's cache at a writable folder, which starts with links to the kernels that the image holds.

No cache can be used where the image has it: FlyDSL opens a lock file even to read, and all of them write what they lack.
This file runs inside the image, on Python 3.10. A runner sends it along with a job, and an image with baked kernels has
it in site-packages.
"""

import glob
import importlib.util
import io
import os
import shutil
import site
import stat
import sys
import tempfile
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

BAKED = "/dayzero/kernels"
MODULE = "dayzero_kernels"  # this file's name in an image
FOLDER_VARIABLE = "DAYZERO_KERNEL_FOLDER"  # the processes of one server share it
SITE_FILE = "site-packages"  # it names that folder of the image, and shows that the caches were set


class KernelCache(NamedTuple):
    variable: str
    packages: tuple[str, ...]  # the variable must be set before any of these is imported
    usual_places: tuple[str, ...]
    patterns: tuple[str, ...]  # of the files that a hit reads


CACHES = {
    "triton": KernelCache(
        "TRITON_CACHE_DIR", ("sglang", "torch", "triton"), ("~/.triton/cache", "~/.cache/sglang/triton"), ("*/*.*",)
    ),
    "flydsl": KernelCache(
        "FLYDSL_RUNTIME_CACHE_DIR", ("aiter", "flydsl"), ("{aiter}/jit/flydsl_cache", "~/.flydsl/cache"), ("*/*.pkl",)
    ),
    # With its variable set, aiter looks for its modules nowhere else.
    "aiter": KernelCache("AITER_JIT_DIR", ("aiter",), ("{aiter}/jit",), ("*.so",)),
    "aiter-templates": KernelCache(
        "AITER_ROOT_DIR",
        ("sglang", "aiter"),
        ("~/.aiter",),
        ("build/*/lib.so", "build/gfx*/*.hsaco", "build/gfx*/*.json"),
    ),
    "tvm-ffi": KernelCache("TVM_FFI_CACHE_DIR", ("sglang", "tvm_ffi"), ("~/.cache/tvm-ffi",), ("*.so", "*/*.so")),
    "sglang-jit": KernelCache("SGLANG_JIT_CACHE_DIR", ("sglang",), ("~/.cache/sglang/jit",), ("*/*/build-*/deps-*/*",)),
    "tilelang": KernelCache(
        "TILELANG_CACHE_DIR", ("sglang", "tilelang"), ("~/.tilelang/cache", "~/.cache/sglang/tilelang"), ("**/*.*",)
    ),
    "inductor": KernelCache("TORCHINDUCTOR_CACHE_DIR", ("sglang", "torch"), (), ("fxgraph/*/*/*",)),
    "sglang": KernelCache("SGLANG_CACHE_DIR", ("sglang",), ("~/.cache/sglang",), ("**/*",)),
}


def _warn(message: str) -> None:
    print(f"dayzero job: warning: {message}", file=sys.stderr, flush=True)


def _files_in(folder: str, cache: KernelCache) -> list[str]:
    found = {name for pattern in cache.patterns for name in glob.glob(pattern, root_dir=folder, recursive=True)}
    return sorted(name for name in found if os.path.isfile(f"{folder}/{name}"))


def _any_user_can_read(path: str) -> bool:
    needed = stat.S_IROTH
    while path != "/":
        if not os.stat(path).st_mode & needed:
            return False
        needed = stat.S_IXOTH
        path = os.path.dirname(path)
    return True


def _places_of(name: str) -> Iterator[str]:
    yield f"{BAKED}/{name}"
    for place in CACHES[name].usual_places:
        if "{aiter}" not in place:
            yield os.path.expanduser(place)
        elif (spec := importlib.util.find_spec("aiter")) and spec.origin:
            yield place.format(aiter=os.path.abspath(os.path.dirname(spec.origin)))


def _link(name: str, folder: str, *, for_any_user: bool) -> None:
    """The folder appears whole, since the ranks of a server come here at the same time."""
    unfinished = tempfile.mkdtemp(prefix=".unfinished-", dir=os.path.dirname(folder))
    for place in _places_of(name):
        for file in _files_in(place, CACHES[name]):
            source = f"{place}/{file}"
            link = f"{unfinished}/{file}"
            if not os.path.lexists(link) and (not for_any_user or _any_user_can_read(source)):
                os.makedirs(os.path.dirname(link), exist_ok=True)
                os.symlink(source, link)
    try:
        os.rename(unfinished, folder)
    except OSError:
        shutil.rmtree(unfinished)
        if not os.path.isdir(folder):
            raise


def note_site(folder: str) -> None:
    with open(f"{folder}/{SITE_FILE}", "w") as file:
        file.write(os.path.realpath(next(filter(os.path.isdir, site.getsitepackages()), "/")))


def use_cache(name: str, *, for_any_user: bool = False) -> None:
    """With `for_any_user`, what only root can read in the base is left out, so that it is compiled and captured."""
    if not os.environ.get(FOLDER_VARIABLE):
        os.environ[FOLDER_VARIABLE] = tempfile.mkdtemp(prefix="dayzero-kernels-")
    top = os.environ[FOLDER_VARIABLE]
    folder = f"{top}/{name}"
    variable = CACHES[name].variable
    if (os.environ.get(variable) or folder) != folder:
        if os.path.isdir(f"{BAKED}/{name}"):
            _warn(f"{variable} is set, so the image's kernels in {BAKED}/{name} are not used")
        return
    if not os.path.isdir(folder):
        _link(name, folder, for_any_user=for_any_user)
        note_site(top)
    os.environ[variable] = folder


class _BeforeImport:
    """A finder that finds nothing. A Python that imports no compiler pays nothing for the caches."""

    def __init__(self) -> None:
        self._waiting = dict(CACHES)

    def find_spec(self, package: str, *_: object) -> None:
        due = [name for name, cache in self._waiting.items() if package in cache.packages]
        for name in due:  # all of them first, since looking for aiter leads here again
            self._waiting.pop(name, None)
        try:
            for name in due:
                use_cache(name)
        except OSError as error:
            _warn(f"the image's kernels are not used, for want of a writable /tmp: {error}")


def install() -> None:
    """For the image's .pth file."""
    sys.meta_path.insert(0, _BeforeImport())


def compiled_in(folder: str) -> Iterator[str]:
    """The files that a job has made, as CACHE/PATH. What it got from the image is a link."""
    for name, cache in CACHES.items():
        for file in _files_in(f"{folder}/{name}", cache):
            if not os.path.islink(f"{folder}/{name}/{file}"):
                yield f"{name}/{file}"


def pack(folder: str, stream: BinaryIO, *, names_only: bool = False) -> None:
    """As a tar archive."""
    import tarfile

    with tarfile.open(fileobj=stream, mode="w|") as archive:
        if os.path.isfile(f"{folder}/{SITE_FILE}"):
            archive.add(f"{folder}/{SITE_FILE}", SITE_FILE)
        for name in compiled_in(folder):
            member = tarfile.TarInfo(name)
            with io.BytesIO() if names_only else open(f"{folder}/{name}", "rb") as file:
                member.size = file.seek(0, os.SEEK_END)
                file.seek(0)
                archive.addfile(member, file)


def _clear_locks(folder: str) -> None:
    """aiter waits for ever on a lock file that a stopped server left. No other job uses this folder now."""
    for pattern in ("lock", "lock_*", "*.lock"):
        for lock in glob.glob(f"aiter*/**/{pattern}", root_dir=folder, recursive=True):
            if os.path.isfile(path := f"{folder}/{lock}") and not os.path.getsize(path):
                os.unlink(path)


def start_job(folder: str, start_with: str) -> None:
    """`start_with` is that of the runners' `Job`."""
    sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__module__ != MODULE]
    os.makedirs(folder, exist_ok=True)
    for entry in os.scandir(folder) if start_with != "kept" else ():
        if entry.is_dir(follow_symlinks=False):
            shutil.rmtree(entry)
        else:
            os.unlink(entry)
    _clear_locks(folder)
    tempfile.TemporaryFile(dir=folder).close()  # if it cannot be written, the image is better off with its own
    os.environ[FOLDER_VARIABLE] = folder
    # Otherwise the image does this by itself, as it will for a user.
    if start_with == "capture" or not os.path.isdir(BAKED):
        for name in CACHES:
            use_cache(name, for_any_user=start_with == "capture")


def main(action: str, folder: str, option: str, *command: str) -> None:
    if action == "pack":
        pack(folder, sys.stdout.buffer, names_only=option == "names")
        return
    try:
        start_job(folder or tempfile.mkdtemp(), option)
    except OSError as error:
        _warn(f"compiled kernels are not kept for the next server: {error}")
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
