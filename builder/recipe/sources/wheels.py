"""Hash-pinned wheels, unpacked as source trees."""

import shutil
import zipfile
from dataclasses import asdict
from pathlib import Path

from builder.recipe.lock import Wheel
from builder.recipe.sources.tree import SourceTree
from builder.recipe.upstreams import Upstream
from builder.support.context import Context
from builder.support.errors import BadInput, CheckFailed
from builder.support.files import MB, content_key, file_chunks, sha256_file, stays_inside
from builder.support.seals import sealed_folder

MAX_UNPACKED_SIZE = 4096 * MB


def find_wheel(distribution: str, release: str, context: Context, *, refresh: bool = False) -> Wheel:
    """The wheel of a release that no lock pins yet. A release never changes, so the answer is remembered."""
    key = content_key(distribution, release)
    if not refresh and (known := context.cache.recall("wheel", key)):
        return Wheel(**known)
    pattern = f"{distribution.replace('-', '_')}-{release}-*.whl"
    mirrored = [] if refresh else [file for mirror in context.mirrors for file in sorted(mirror.glob(pattern))]
    if mirrored:
        wheel = Wheel(mirrored[0].name, sha256_file(mirrored[0]))
        context.cache.add_blob(wheel.sha256, file_chunks(mirrored[0]), wheel.filename)
    else:
        from builder.recipe.sources.index import download_wheel

        wheel = download_wheel(distribution, release, context)
    context.cache.remember("wheel", key, asdict(wheel))
    return wheel


def fetch_wheel(wheel: Wheel, context: Context) -> Path:
    if found := context.find_pinned(wheel.sha256, wheel.filename):
        return found
    from builder.recipe.sources.index import download_wheel

    distribution, release = wheel.filename.split("-")[:2]
    downloaded = download_wheel(distribution, release, context, wheel.filename)
    if downloaded.sha256 != wheel.sha256:
        raise CheckFailed(
            f"the package index sent a {downloaded.filename} that is not the pinned wheel",
            details=[f"pinned sha256 {wheel.sha256}", f"found  sha256 {downloaded.sha256}"],
            hint="check which index pip uses; if the change is expected, run: dayzero lock",
        )
    return context.cache.blob_path(wheel.sha256)


def unpack_wheel(file: Path, name: str, prefix: str, target: Path) -> None:
    """Write the wheel's files under `prefix` into `target`."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = [info for info in archive.infolist() if info.filename.startswith(prefix) and not info.is_dir()]
            if not members or sum(info.file_size for info in members) > MAX_UNPACKED_SIZE:
                raise zipfile.BadZipFile(f"it holds no {prefix}, or over {MAX_UNPACKED_SIZE // MB} MB")
            made: set[Path] = set()
            for info in members:
                if not stays_inside(info.filename):
                    raise zipfile.BadZipFile(f"{info.filename!r} leaves the tree")
                path = target / info.filename.removeprefix(prefix)
                if path.parent not in made:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    made.add(path.parent)
                with archive.open(info) as source, path.open("wb") as output:
                    shutil.copyfileobj(source, output)
                if (info.external_attr >> 16) & 0o100:
                    path.chmod(0o755)
    except zipfile.BadZipFile as error:
        raise BadInput(f"{name} is not a usable wheel: {error}", hint="pin another release") from error


def wheel_tree(upstream: Upstream, wheel: Wheel, context: Context, commit: str | None = None) -> SourceTree:
    def fill(folder: Path) -> None:
        unpack_wheel(fetch_wheel(wheel, context), wheel.filename, f"{upstream.name}/", folder / upstream.package)

    part = "" if upstream.git else f"-{upstream.name}"  # another package's wheel may hold several
    identity = f"wheel-{wheel.sha256}{part}"
    release = wheel.filename.split("-")[1]
    root = sealed_folder(context, "trees", identity, fill)
    return SourceTree(upstream, root, "wheel", identity, release, commit, release, package_only=True)
