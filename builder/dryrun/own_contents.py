"""A recipe's own packages and files, as a dry run outside the image gets them."""

import shutil
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from builder.dryrun.hosts import DryRunHost, Interpreter
from builder.patches.patched_tree import PatchedTree
from builder.patches.series_inputs import folders_of_package_patches, patched_source
from builder.recipe.lock import LockedWheel
from builder.recipe.sources.gpu_packages import FOR_A_GPU, ROCM_BUILDS
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.plain_files import files_of
from builder.recipe.sources.tree import FileState
from builder.recipe.upstreams import SGLANG
from builder.support.context import Context
from builder.support.errors import Unavailable
from builder.support.files import content_key


class OwnContents(NamedTuple):
    sites: Sequence[str] = ()  # folders that come before the environment's own
    packages: Sequence[str] = ()  # by import name
    files: Sequence[str] = ()  # by their place in the image
    in_sglang: Mapping[str, FileState] = MappingProxyType({})  # those of them that go into its package


def _is_real_here(name: str) -> bool:
    return not (FOR_A_GPU.match(name) or ROCM_BUILDS.fullmatch(name))


def _installed(wheels: Sequence[LockedWheel], place: Interpreter, context: Context) -> Path:
    """A compiled wheel is for the base's Python, so this one gets its own build of the same version."""
    from builder.recipe.sources.package_wheels import wheel_file

    def fill(folder: Path) -> None:
        with (
            context.cache.scratch() as scratch,
            context.progress.task("installing the recipe's packages for the dry run"),
        ):
            pure = [wheel for wheel in wheels if wheel.filename.endswith("-none-any.whl")]
            files = [str(shutil.copy(wheel_file(wheel, context), scratch / wheel.filename)) for wheel in pure]
            compiled = [f"{wheel.name}=={wheel.version}" for wheel in wheels if wheel not in pure]
            if compiled:
                context.require_network(", ".join(compiled))
            if (finished := place.install([*files, *compiled], folder)).returncode != 0:
                raise Unavailable(f"they cannot be installed here: {' '.join(finished.last_lines(1))[:300]}")

    return context.cache.folder("dry-run-trees", content_key(place.identity, [wheel.sha256 for wheel in wheels]), fill)


def _import_names(wheel: LockedWheel, context: Context) -> set[str]:
    from builder.recipe.sources.package_wheels import wheel_file

    with zipfile.ZipFile(wheel_file(wheel, context)) as archive:
        tops = {name.partition("/")[0].removesuffix(".py") for name in archive.namelist()}
    return set(filter(str.isidentifier, tops))


def _patched(inputs: Inputs) -> dict[str, PatchedTree]:
    names = filter(_is_real_here, folders_of_package_patches(inputs.manifest))
    return {name: patched_source(inputs, name) for name in names if inputs.package_tree(name)}


def _site_of(patched: PatchedTree, context: Context) -> Path:
    folder = context.cache.folder(
        "dry-run-trees", str(patched.identity), lambda to: patched.tree.copy_to(to, patched.changes)
    )
    return (folder / patched.tree.upstream.package).parent


def own_contents(inputs: Inputs, place: DryRunHost, unchecked: list[str]) -> OwnContents:
    context = inputs.context
    files = files_of(inputs.manifest)
    package = inputs.manifest.package_paths.get("sglang", SGLANG.official_path)
    in_sglang = {
        SGLANG.package + path.removeprefix(package): state
        for path, state in files.items()
        if path.startswith(f"{package}/")
    }
    try:
        wheels = [wheel for wheel in inputs.wheels() if _is_real_here(wheel.name)]
        patched = _patched(inputs)
        names = sorted({*patched, *(name for wheel in wheels for name in _import_names(wheel, context))})
        if not isinstance(place, Interpreter):
            return OwnContents(packages=names)
        sites = [_site_of(tree, context) for tree in patched.values()]
        if wheels:
            sites.append(_installed(wheels, place, context))
    except Unavailable as error:
        unchecked.append(f"the recipe's Python packages and patches to them: {error.message}")
        return OwnContents((), (), list(files), in_sglang)
    return OwnContents(list(map(str, sites)), names, list(files), in_sglang)
