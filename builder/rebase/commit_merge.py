"""Carrying one commit: git's merge first, then the two kinds of conflict that we can settle."""

from dataclasses import dataclass, field

from builder.patching.patched_tree import Changes, PatchedTree
from builder.rebase.additions import merge_additions
from builder.rebase.moves import merge_moved_functions
from builder.rebase.workrepo import WorkRepo
from builder.sources.tree import REGULAR, FileState, write_state


@dataclass
class Picked:
    changes: Changes = field(default_factory=dict)
    conflicts: list[str] = field(default_factory=list)  # if any, the work tree is left as git leaves it
    review: list[str] = field(default_factory=list)


def pick(repo: WorkRepo, commit: str, old: PatchedTree) -> Picked:
    """Cherry-pick onto HEAD. `old` is what the commit was made on."""
    status, _, complaint = repo.git.cherry_pick(
        "--allow-empty", "--keep-redundant-commits", commit, with_extended_output=True, with_exceptions=False
    )
    picked = Picked()
    if status:
        conflicts = repo.conflicts()
        for path, versions in conflicts.items():
            if not _settle(repo, commit, old, path, versions, set(conflicts), picked.review):
                picked.conflicts.append(path)
        if not conflicts:
            picked.conflicts.append(complaint.strip().partition("\n")[0])
        if picked.conflicts:
            return picked
        repo.git.commit("--quiet", "--allow-empty", "--reuse-message", commit)
    picked.changes = repo.changes_between("HEAD~1", "HEAD")
    return picked


def _settle(
    repo: WorkRepo,
    commit: str,
    old: PatchedTree,
    path: str,
    versions: dict[int, bytes],
    unmerged: set[str],
    review: list[str],
) -> bool:
    base, upstream, patch = (versions.get(stage) for stage in (1, 2, 3))
    if base is None or patch is None or (repo.path / path).is_symlink():
        return False

    def read_old(name: str) -> bytes | None:
        state = old.read(name)
        return state.data if state else None

    def read_new(name: str) -> bytes | None:
        return (repo.path / name).read_bytes() if (repo.path / name).is_file() else None

    files: dict[str, bytes | None]
    if upstream is not None and (merged := merge_additions(path, base, upstream, patch)) and merged[1]:
        files, notes = (
            {path: merged[0]},
            [f"{path}: upstream changed the spot where the patch adds {merged[1]}; both are kept"],
        )
    elif path.endswith(".py"):
        listing = repo.git.diff_tree(
            "-r", "-z", "--name-only", "--no-renames", "--diff-filter=AM", f"{commit}~1", "HEAD"
        )
        candidates = [name for name in listing.split("\0") if name not in unmerged]
        moved = merge_moved_functions(path, base, upstream, patch, candidates, read_old, read_new)
        if moved is None:
            return False
        files, notes = moved
    else:
        return False
    for name, data in files.items():
        mode = (repo.path / name).stat().st_mode if (repo.path / name).exists() else REGULAR
        write_state(repo.path / name, None if data is None else FileState(data, mode))
    repo.git.update_index("--add", "--remove", "--", *files)
    review += notes
    return True
