"""Whether a sglang has a model's architecture, and the first release that does."""

import bisect
import re

from packaging.version import Version

from builder.patches.patched_tree import PatchedTree
from builder.recipe.sources.index import list_releases
from builder.recipe.sources.tree import SourceTree
from builder.recipe.sources.wheels import find_wheel, wheel_tree
from builder.support.context import Context


def module_of(source: PatchedTree, architecture: str) -> str | None:
    """The module whose EntryClass lists the architecture; sglang's registry goes by that."""
    folder = f"{source.tree.upstream.package}/srt/models/"
    paths = {folder + file.name for file in source.tree.locate(folder).glob("*.py")} | {
        p for p in source.changes if p.startswith(folder)
    }
    listed = re.compile(rb"^EntryClass\b[^\n\[(]*([\[(][^\])]*)?\b%s\b" % architecture.encode(), re.MULTILINE)
    for path in sorted(paths):
        if (state := source.read(path)) and architecture.encode() in state.data and listed.search(state.data):
            return "sglang.srt.models." + path.removeprefix(folder).removesuffix(".py")
    return None


def first_release_with(architecture: str, tree: SourceTree, context: Context) -> str | None:
    """Among the releases after this tree, by bisection: each look costs a wheel."""
    later = [
        r for r in list_releases(tree.upstream.distribution, context) if Version(r) > Version(tree.version or "0.5.8")
    ]

    def has_it(release: str) -> bool:
        wheel = find_wheel(tree.upstream.distribution, release, context)
        return module_of(PatchedTree(wheel_tree(tree.upstream, wheel, context)), architecture) is not None

    return later[bisect.bisect_left(later, True, key=has_it)] if later and has_it(later[-1]) else None
