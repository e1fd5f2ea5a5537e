"""The aiter that the recipe's image will hold, for the commands that build nothing."""

from typing import NamedTuple

from builder.patches.patched_tree import PatchedTree
from builder.recipe.sources.image_files import ImageFilesystem
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.installed import locate_packages
from builder.recipe.upstreams import AITER
from builder.support.errors import Unavailable
from builder.tables.aiter_files import AiterFiles, changes_in, files_in_image, files_in_source
from builder.tables.aiter_tables import AiterTables
from builder.tables.pinned_aiter import aiter_table_source


class AiterInReach(NamedTuple):
    files: AiterFiles | None
    obstacle: str = ""  # why there are none, or why they are not the base's


def _in_base(inputs: Inputs, patched: PatchedTree | None) -> AiterFiles:
    manifest = inputs.manifest
    filesystem = ImageFilesystem(inputs.image(), inputs.context)
    found = locate_packages(filesystem, [AITER], manifest.package_paths, manifest.base)
    stale = (inputs.lock.images["base"].survey or {}).get("stale_modules", ())
    return files_in_image(filesystem, found[AITER.name].path, changes_in(patched), stale)


def _in_source(inputs: Inputs, patched: PatchedTree | None) -> AiterInReach:
    try:
        return AiterInReach(files_in_source(patched or PatchedTree(aiter_table_source(inputs))))
    except Unavailable as error:
        return AiterInReach(None, error.message)


def is_the_bases(inputs: Inputs) -> bool:
    """Whether a build has looked at the base, and found the aiter that is pinned now."""
    survey = inputs.lock.images["base"].survey or {}
    pin = inputs.manifest.pins[AITER.name]
    installed = survey.get("packages", {}).get(AITER.name)
    locked = inputs.lock.sources.get(AITER.name)
    if not installed or inputs.manifest.is_overlaid(AITER.name) or pin.image:
        return False
    return locked is None or installed["commit"] in (None, locked.commit)


def image_aiter(inputs: Inputs, patched: PatchedTree | None) -> AiterInReach:
    """The base's, once it has been surveyed. The source does as well if its tables are the same, and is far smaller."""
    manifest = inputs.manifest
    if manifest.pins[AITER.name].from_base and not manifest.is_overlaid(AITER.name):
        source = AiterInReach(None)
    else:
        source = _in_source(inputs, patched)
        if not is_the_bases(inputs):
            return source
        surveyed = (inputs.lock.images["base"].survey or {}).get("tables") or {}
        digest = source.files and AiterTables(source.files, manifest.gpu, manifest.compute_units).digest
        if digest and digest == surveyed.get("digest") and not _is_at_hand(inputs):
            return source
    try:
        return AiterInReach(_in_base(inputs, patched))
    except Unavailable as error:
        return AiterInReach(source.files, f"the base's own aiter: {error.message}")


def _is_at_hand(inputs: Inputs) -> bool:
    """Only the base says what it has compiled, so it is preferred where reading it costs no download."""
    try:
        filesystem = ImageFilesystem(inputs.image(), inputs.context)
    except Unavailable:
        return False
    path = (inputs.lock.images["base"].survey or {})["packages"][AITER.name]["path"]
    while not filesystem.find(f"{path}/configs/tuned_fmoe.csv"):
        if not filesystem.read_deeper_at_hand():
            return False
    return True
