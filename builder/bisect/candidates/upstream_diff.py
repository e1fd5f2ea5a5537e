"""Bringing a base's source to a candidate's commit with a patch, so that the candidate is a layer."""

import os

from builder.bisect.candidates.base_images import BaseContents, commit_of
from builder.bisect.candidates.candidate import Base
from builder.patches.reach import reach_of
from builder.recipe.manifest import Pin
from builder.recipe.sources.history import History
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.repos import git_in
from builder.recipe.sources.tree import SourceTree, write_state
from builder.support.context import Context


class NeedsSourceBuild(Exception):
    pass


def upstream_patch(inputs: Inputs, base: Base, pin: Pin, base_contents: BaseContents) -> bytes:
    """It is empty if the commits differ in nothing that a server reads."""
    context = inputs.context
    name = pin.upstream.name
    if (held := base_contents.held(base, pin)) is None:
        raise NeedsSourceBuild(f"the base does not say which {name} commit it holds")
    old = str(commit_of(held, context))
    new = str(commit_of(pin, context))
    paths = History(pin.git, [old, new], context).changed_paths(old, new)
    if compiled := [path for path in paths if reach_of(pin.upstream, path) == "compiled"]:
        raise NeedsSourceBuild(f"{compiled[0]} differs from the base's")
    before = inputs.varied(pin.in_base()).tree(name)
    after = inputs.varied(Pin(pin.upstream, pin.git, new)).tree(name)
    diff = _diff(before, after, [path for path in paths if reach_of(pin.upstream, path) == "runtime"], context)
    return diff and f"Subject: [PATCH] Bring {name} from {old} to {new}\n\n".encode() + diff


def _diff(before: SourceTree, after: SourceTree, paths: list[str], context: Context) -> bytes:
    with context.cache.scratch() as folder:
        git = git_in(folder)
        trees = []
        git.init("--quiet", "--template=")
        for tree in (before, after):
            states = {path: tree.read(path) for path in paths}
            for path, state in sorted(states.items(), key=lambda pair: pair[1] is not None):
                if state or os.path.lexists(folder / path):
                    write_state(folder / path, state)
            git.add("--all", "--force")
            trees.append(git.write_tree())
        patch = git.diff_tree("--patch", "--binary", *trees, stdout_as_string=False, strip_newline_in_stdout=False)
    return bytes(patch)
