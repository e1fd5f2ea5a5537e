"""Installing wheels into a base's Python as pip would, without running it."""

import csv
import io
import posixpath
import zipfile
from base64 import urlsafe_b64encode
from collections.abc import Iterator, Sequence
from hashlib import sha256
from pathlib import Path

import installer
from installer.destinations import SchemeDictionaryDestination
from installer.sources import WheelFile
from packaging.utils import canonicalize_name

from builder.image.changes import ImageChanges, bytecode_folders, entries_for, real_path
from builder.oci.layer import LayerEntry
from builder.recipe.lock import LockedWheel
from builder.recipe.sources.base_python import BasePython, Distribution, requirements_in
from builder.recipe.sources.gpu_packages import ROCM_BUILDS, as_installed
from builder.recipe.sources.package_wheels import wheel_file
from builder.recipe.sources.tree import EXECUTABLE, REGULAR, FileState
from builder.support.context import Context
from builder.support.errors import BadInput, CheckFailed
from builder.support.files import canonical_json


def _origin(wheel: LockedWheel) -> dict[str, bytes]:
    """direct_url.json, from which `pip freeze` tells where a package came from."""
    if not wheel.url:
        return {}
    address = wheel.line.partition(" @ ")[2].removeprefix("git+").partition("#")[0]
    if wheel.commit:
        origin = {"url": address.rpartition("@")[0], "vcs_info": {"vcs": "git", "commit_id": wheel.commit}}
    else:
        origin = {"url": address, "archive_info": {"hashes": {"sha256": wheel.sha256}}}
    return {"direct_url.json": canonical_json(origin)}


def _installed_files(wheel: LockedWheel, python: BasePython, context: Context) -> Iterator[tuple[str, FileState]]:
    site = python.sites[0]
    prefix = python.prefix
    scheme = {"purelib": site, "platlib": site, "scripts": f"{prefix}/bin", "data": prefix}
    scheme["headers"] = f"{prefix}/include/site/python{python.version}/{wheel.name}"
    with context.cache.scratch() as folder:
        (file := folder / wheel.filename).symlink_to(wheel_file(wheel, context))
        root = folder / "root"
        try:
            with WheelFile.open(file) as source:
                destination = SchemeDictionaryDestination(scheme, python.interpreter, "posix", destdir=str(root))
                installer.install(source, destination, {"INSTALLER": b"dayzero\n", **_origin(wheel)})
        except (
            installer.exceptions.InstallerError,
            ValueError,
            KeyError,
            FileExistsError,
            zipfile.BadZipFile,
        ) as error:
            raise BadInput(f"{wheel.filename} cannot be installed: {error}", hint="choose another version") from error
        for path in filter(Path.is_file, root.rglob("*")):
            place = f"/{path.relative_to(root)}"
            is_program = path.stat().st_mode & 0o100 or posixpath.dirname(place) == scheme["scripts"]
            yield place, FileState(path.read_bytes(), EXECUTABLE if is_program else REGULAR)


def _old_files(name: str, python: BasePython) -> list[str]:
    """As pip does, leave alone what lies in the system's own folder: the new version comes before it."""
    old = as_installed(name, python.installed)
    if old is None or posixpath.dirname(old.folder) != python.sites[0]:
        return []
    if (files := python.files_of(old)) is None:
        raise CheckFailed(
            f"the base's {name} {old.version} has no RECORD, so its files cannot be told from others'",
            hint="leave it at that version, or use --method source",
        )
    return [*files, old.folder]


def _refuse_to_touch_rocm(wheel: LockedWheel, paths: Sequence[str], python: BasePython) -> None:
    tops = {path.removeprefix(f"{python.sites[0]}/").partition("/")[0] for path in paths}
    if not ROCM_BUILDS.fullmatch(wheel.name) and (ours := sorted(filter(ROCM_BUILDS.fullmatch, tops))):
        raise CheckFailed(
            f"{wheel.filename} would write into the package {ours[0]}, which the base has built for ROCm",
            hint=f"leave {wheel.name} out of python.packages, or choose a version that does not need it",
        )


def installed_entries(wheels: Sequence[LockedWheel], python: BasePython, context: Context) -> list[LayerEntry]:
    filesystem = python.filesystem
    site = python.sites[0]
    spelled: dict[str, FileState | None] = {path: None for wheel in wheels for path in _old_files(wheel.name, python)}
    for wheel in wheels:
        files = dict(_installed_files(wheel, python, context))
        _refuse_to_touch_rocm(wheel, list(files), python)
        if clash := [path for path, state in files.items() if spelled.get(path) not in (None, state)]:
            raise CheckFailed(f"{wheel.filename} and another wheel both write {clash[0]}", hint="keep one of them")
        spelled |= files
    changes = {real_path(filesystem, path): state for path, state in spelled.items()}
    tops = {"/".join(path.split("/")[: site.count("/") + 2]) for path in changes if path.startswith(f"{site}/")}
    others = [path for path in changes if not path.startswith(f"{site}/")]
    filesystem.take_in([*tops, f"{site}/__pycache__", *others, *bytecode_folders(others)])
    for path in [path for path in changes if path.endswith(".dist-info")]:  # it may hold more than its RECORD lists
        changes |= {
            inside: None for inside, node in filesystem.walk(path) if inside not in changes and not node.is_folder
        }
    return entries_for(changes, filesystem, within=tops)


def broken_by(wheels: Sequence[LockedWheel], python: BasePython) -> Iterator[tuple[str, str]]:
    """Each of the base's packages that was content and no longer is, with pip's words for it."""
    new = {wheel.name: Distribution(wheel.name, wheel.version, "", "") for wheel in wheels}
    for each in python.installed.values():
        for requirement in requirements_in(each.metadata) if each.name not in new else ():
            name = canonicalize_name(requirement.name)
            if name in new and python.wants(requirement) and not new[name].satisfies(requirement):
                yield each.name, f"{each.name} {each.version} requires {requirement}, and gets {new[name].version}"


def updated_record(record: bytes, site: str, changes: ImageChanges) -> bytes:
    """A RECORD that lists the files as they will be, so that pip can check and remove them."""
    rows = {row[0]: row for row in csv.reader(record.decode(errors="surrogateescape").splitlines()) if row}
    for path, state in sorted(changes.items()):
        name = posixpath.relpath(path, site)
        rows.pop(name, None)
        if state:
            digest = urlsafe_b64encode(sha256(state.data).digest()).decode().rstrip("=")
            if name.endswith("-info/RECORD"):
                rows[name] = [name, "", ""]
            else:
                rows[name] = [name, f"sha256={digest}", str(len(state.data))]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(sorted(rows.values()))
    return text.getvalue().encode(errors="surrogateescape")
