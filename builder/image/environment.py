"""The variables that a build sets in the image."""

from collections.abc import Mapping

from builder.patches.patched_tree import PatchedTree
from builder.recipe.manifest import Manifest

PREFIX_CACHE = "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"
_BUILD_MODE = "SGLANG_RUST_BUILD_MODE"


def added_variables(manifest: Manifest, sglang: PatchedTree, of_the_base: Mapping[str, str]) -> dict[str, str]:
    """Beyond the manifest's own.

    In a checkout, sglang 0.5.23 builds the Rust core of its prefix cache with cargo at each container's start, which
    needs the network (srt/rust_extensions/loader.py). A recipe or a base that sets either variable has made its choice.
    """
    settings = sglang.read(f"{sglang.tree.upstream.package}/srt/environ.py")
    if settings is None or _BUILD_MODE.encode() not in settings.data or PREFIX_CACHE.encode() not in settings.data:
        return {}
    if {PREFIX_CACHE, _BUILD_MODE} & {*manifest.env, *of_the_base}:
        return {}
    return {PREFIX_CACHE: "python"}
