"""The merges that git does not make. Each comes with notes, which mark it for review."""

from builder.patches.merge.additions import merge_additions
from builder.patches.merge.names import newly_undefined
from builder.patches.merge.tree_merge import merge_python
from builder.patches.merge.upstream_changes import OtherFiles


def merge_beyond_git(
    path: str, base: bytes, upstream: bytes | None, patch: bytes, others: OtherFiles
) -> tuple[dict[str, bytes | None], list[str]] | None:
    is_python = path.endswith(".py")
    adds_a_class = is_python and patch.count(b"\nclass ") > base.count(b"\nclass ")  # which may need another header
    if (
        upstream is not None
        and not adds_a_class
        and (added := merge_additions(path, base, upstream, patch))
        and added[1]
    ):
        note = f"{path}: upstream changed the spot where the patch adds {added[1]}; both are kept"
        if not is_python or newly_undefined(added[0], upstream, patch) == []:
            return {path: added[0]}, [note]
    return merge_python(path, base, upstream, patch, others) if is_python else None
