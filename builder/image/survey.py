"""What a layer must know about its base. It is learned once, and kept in the lock."""

import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from builder.image.aiter_modules import stale_builds, with_modules
from builder.image.stale_binaries import binaries_in
from builder.oci.filesystem import LayerStack
from builder.oci.model import Image
from builder.recipe.sources.base_python import require_python
from builder.recipe.sources.image_files import JIT_CACHE_PREFIX, ImageFilesystem
from builder.recipe.sources.installed import Installed, locate_packages, refuse_older_copies, state_of
from builder.recipe.upstreams import UPSTREAMS
from builder.support.context import Context
from builder.support.errors import CheckFailed
from builder.support.files import content_key, sha256
from builder.support.formats import as_stored
from builder.tables.aiter_files import files_in_image
from builder.tables.facts import MODEL_TABLES, TABLE_LIST_VARIABLE, merged_tables, read_facts
from builder.tables.merged_set import SetFacts, SetQuery, check_merged_set

_SURVEY_VERSION = 1
NEW_FOLDER_MODE = 0o755


@dataclass(frozen=True)
class SurveyQuery:
    """Files are named from their package's parent, as in sglang/srt/server_args.py."""

    files: tuple[str, ...]
    told_paths: Mapping[str, str]
    compute_units: int
    kernel_names: list[str] | None = None  # None when no table is baked
    patched_aiter: Mapping[str, bytes | None] = field(default_factory=dict)
    stale_modules: Mapping[str, bool] = field(default_factory=dict)  # for each of aiter's, if its kernels are patched
    base_packages: tuple[str, ...] = ()  # installed packages whose patches are made on the base's own files
    lower_layers: tuple[str, ...] = ()
    tables: SetQuery | None = None  # its key is kept apart, so that a released lock still fits

    @property
    def key(self) -> str:
        patched = {name: None if data is None else sha256(data) for name, data in self.patched_aiter.items()}
        asked = (self.files, self.told_paths, self.compute_units, self.kernel_names, patched)
        # An earlier survey took these kernels for unknown.
        parsed = [name for name in self.kernel_names or () if name.startswith(("flydsl_mxmoe_", "flydsl_moe2_layout_"))]
        more = (
            self.stale_modules,
            self.lower_layers,
            parsed,
        )  # left out where empty, so that a released lock still fits
        return content_key(_SURVEY_VERSION, *asked, *(more if any(more) else ()))


@dataclass(frozen=True)
class FoundFile:
    path: str  # with the symlinks among its folders resolved
    sha256: str | None  # None where the base has nothing
    uid: int = 0
    gid: int = 0


@dataclass(frozen=True)
class Survey:
    question: str
    packages: Mapping[str, Installed]
    files: Mapping[str, FoundFile]
    folders: Mapping[str, list[int]]  # mode, uid and gid of each folder above something that we write
    jit_builds: list[str]
    moe: Mapping[str, Any] | None = None
    stale_modules: Sequence[str] = ()  # aiter's prebuilt modules that the patches outdate
    stale_builds: Sequence[str] = ()  # and the folders that they were built in
    tables: SetFacts | None = None
    binaries: Sequence[str] | None = None  # in `jit_builds` and `stale_builds`; an earlier release did not list them

    def to_json(self) -> dict[str, Any]:
        stored = {
            key: value for key, value in asdict(self).items() if value or not key.startswith(("stale_", "tables"))
        }
        if self.binaries is None:
            del stored["binaries"]
        return stored

    @property
    def lists_its_binaries(self) -> bool:
        return self.binaries is not None or not (self.jit_builds or self.stale_builds)

    def answers(self, query: SurveyQuery) -> bool:
        """An earlier release looked only at the MoE tables, which does for a recipe that adds to no other."""
        if not self.lists_its_binaries:
            return False
        if self.question != query.key or query.tables is None:
            return self.question == query.key
        if self.tables:
            return self.tables.asked == query.tables.key
        return not query.tables.ours and not any(name.startswith("configs/") for name in query.patched_aiter)

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Survey":
        return as_stored(value, cls, "the stored survey of the base", "run: dayzero lock")


def assumed_survey(query: SurveyQuery) -> Survey:
    """For a layer without a base: the official image's paths, and no knowledge of what is there."""
    packages = {
        name: Installed(query.told_paths.get(name, upstream.official_path), None, None)
        for name, upstream in UPSTREAMS.items()
    }
    others = {name.partition("/")[0] for name in query.files} - packages.keys()
    packages |= {name: Installed(f"/site-packages/{name}", None, None) for name in sorted(others)}
    files = {name: FoundFile(posixpath.normpath(_place(name, packages)), None) for name in query.files}
    return Survey(query.key, packages, files, {}, [])


def _place(name: str, packages: Mapping[str, Installed]) -> str:
    package, _, inside = name.partition("/")
    return f"{packages[package].path}/{inside}"


def jit_builds_in(filesystem: LayerStack) -> list[str]:
    """sglang's cached kernels."""
    builds = (path for path, _ in filesystem.walk() if posixpath.basename(path).startswith(JIT_CACHE_PREFIX))
    return sorted(path for path in builds if JIT_CACHE_PREFIX not in posixpath.dirname(path))


def _find_packages(
    base: Image, name: str, query: SurveyQuery, context: Context
) -> tuple[ImageFilesystem, dict[str, Installed]]:
    needed = {"sglang", *(file.partition("/")[0] for file in query.files)}
    others = sorted(needed - UPSTREAMS.keys())
    is_whole = bool(others or query.stale_modules)
    filesystem = ImageFilesystem(base, context, packages=query.base_packages, whole=is_whole)
    upstreams = [UPSTREAMS[package] for package in sorted(needed) if package in UPSTREAMS]
    packages = locate_packages(filesystem, upstreams, query.told_paths, name)
    for package in others:
        packages[package] = Installed(str(require_python(filesystem, name).folder_of(package)), None, None)
    return filesystem, packages


def _refuse_second_copies(
    filesystem: ImageFilesystem, packages: Mapping[str, Installed], query: SurveyQuery, name: str, context: Context
) -> None:
    untold = [UPSTREAMS[package] for package in packages if package in UPSTREAMS and package not in query.told_paths]
    if unread := refuse_older_copies(filesystem, untold, name):
        context.progress.say(
            f"not checked: whether the base's {unread} older layers hold another sglang or aiter; "
            "the gate's patched-files check shows which one Python imports"
        )


def survey_base(base: Image, name: str, query: SurveyQuery, context: Context) -> Survey:
    key = content_key(base.digest, query.key, query.tables and query.tables.key)
    if (known := context.cache.recall("survey", key)) and (survey := Survey.from_json(known)).lists_its_binaries:
        return survey
    filesystem, packages = _find_packages(base, name, query, context)
    stale = stale_builds(query.stale_modules, filesystem, packages["aiter"].path if "aiter" in packages else "")
    if kernels := [file for file in query.files if file.startswith("aiter/../")]:
        filesystem.take_in(filesystem.resolve(_place(file, packages)) for file in kernels)
    moe = None if query.kernel_names is None else _survey_tables(filesystem, packages["aiter"].path, query, context)
    tables = None
    if query.tables and (aiter := _aiter_to_examine(filesystem, packages, query, name)):
        tables = check_merged_set(
            files_in_image(filesystem, aiter, query.patched_aiter, stale.modules), query.tables, context
        )
        stale = with_modules(stale, tables.rebuilt, filesystem, aiter)
    jit_builds = jit_builds_in(filesystem)
    folders: dict[str, list[int]] = {}
    files = {file: _survey_file(filesystem, _place(file, packages), folders) for file in query.files}
    for build in (*jit_builds, *stale.modules, *stale.folders):
        _survey_folders(filesystem, posixpath.dirname(build), folders)
    builds = [*jit_builds, *stale.folders]
    binaries = binaries_in(builds, filesystem) if builds else None
    survey = Survey(query.key, packages, files, folders, jit_builds, moe, *stale, tables, binaries)
    _refuse_second_copies(filesystem, packages, query, name, context)
    context.cache.remember("survey", key, survey.to_json())
    return survey


def _aiter_to_examine(
    filesystem: ImageFilesystem, packages: Mapping[str, Installed], query: SurveyQuery, name: str
) -> str | None:
    """Finding it can take gigabytes more of the base, so it is left alone where nothing is added to its tables."""
    if "aiter" in packages:
        return packages["aiter"].path
    if query.lower_layers or (query.tables and query.tables.sglangs):
        with suppress(CheckFailed):  # an image need not have aiter
            return locate_packages(filesystem, [UPSTREAMS["aiter"]], query.told_paths, name)["aiter"].path
    return None


def _survey_folders(filesystem: ImageFilesystem, folder: str, folders: dict[str, list[int]]) -> list[int]:
    """Record the folder and those above it; return the owner of the nearest one that the base describes."""
    path = ""
    owner = [0, 0]
    for part in filter(None, folder.split("/")):
        path += f"/{part}"
        node = filesystem.find(path)
        if node is None:
            folders[path] = [NEW_FOLDER_MODE, *owner]
        elif not node.is_folder:
            raise CheckFailed(f"{path} in the base is not a folder", hint="use a base that holds the pinned sources")
        elif node.entry:  # one that the base's layers leave implicit stays implicit in ours
            owner = [node.entry.uid, node.entry.gid]
            folders[path] = [node.entry.mode, *owner]
    return owner


def _survey_file(filesystem: ImageFilesystem, spelled: str, folders: dict[str, list[int]]) -> FoundFile:
    folder = filesystem.resolve(posixpath.dirname(spelled))
    path = f"{folder}/{posixpath.basename(spelled)}"
    owner = _survey_folders(filesystem, folder, folders)
    node = filesystem.find(path, follow=False)
    if node is None:
        return FoundFile(path, None, *owner)
    if node.entry and node.entry.sha256:
        return FoundFile(path, node.entry.sha256, node.entry.uid, node.entry.gid)
    state = state_of(node)
    if state is None or node.entry is None:
        raise CheckFailed(f"{path} in the base is not a file that can be compared", hint="use --method source")
    return FoundFile(path, sha256(state.data), node.entry.uid, node.entry.gid)


def _survey_tables(filesystem: ImageFilesystem, aiter: str, query: SurveyQuery, context: Context) -> dict[str, Any]:
    def read(path: str) -> bytes | None:
        if path in query.patched_aiter:
            return query.patched_aiter[path]
        return filesystem.read(posixpath.join(aiter, path))

    if listed := filesystem.image.environment.get(TABLE_LIST_VARIABLE):
        tables = listed.split(":")
        while not all(map(read, tables)) and filesystem.read_deeper():
            pass
        if unread := [path for path in tables if not read(path)]:
            raise CheckFailed(
                f"the base's {TABLE_LIST_VARIABLE} names tables that cannot be read, so ours might collide with them",
                details=unread,
                hint="use a base without that variable, or one whose tables are named *fmoe*.csv",
            )
    else:
        folder = filesystem.find(f"{aiter}/{MODEL_TABLES}")
        added = [posixpath.basename(path) for path in query.patched_aiter if posixpath.dirname(path) == MODEL_TABLES]
        tables = merged_tables([*(folder.children if folder else ()), *added])
    gpu = query.tables.gpu if query.tables else None
    return read_facts("", read, tables, query.kernel_names or [], query.compute_units, context, gpu).to_json()
