"""The first release's ways into the merge, on today's."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from builder.patching.patched_tree import Changes, PatchedTree
from builder.rebase.own_merges import merge_beyond_git
from builder.rebase.tree_merge import merge_python
from builder.rebase.upstream_changes import Reader, Surroundings, reader_of
from builder.rebase.workrepo import WorkRepo
from builder.sources.tree import REGULAR, FileState, write_state


@dataclass(frozen=True)
class Function:
    name: str
    start: int
    end: int
    indent: bytes
    text: bytes


@dataclass
class Picked:
    changes: Changes = field(default_factory=dict)
    conflicts: list[str] = field(default_factory=list)  # if any, the work tree is left as git leaves it
    review: list[str] = field(default_factory=list)


def merge_moved_functions(
    path: str, base: bytes, upstream: bytes | None, patch: bytes, candidates: Iterable[str], old: Reader, new: Reader
) -> tuple[dict[str, bytes | None], list[str]] | None:
    names = list(candidates)
    found = merge_python(path, base, upstream, patch, Surroundings(lambda: names, old, new))
    return found if found and len(found[0]) > 1 else None


def pick(repo: WorkRepo, commit: str, old: PatchedTree) -> Picked:
    """Cherry-pick onto HEAD. `old` is what the commit was made on."""
    options = {"with_extended_output": True, "with_exceptions": False}
    status, _, complaint = repo.git.cherry_pick("--allow-empty", "--keep-redundant-commits", commit, **options)
    picked, conflicts = Picked(), repo.conflicts()

    def read(name: str) -> bytes | None:
        return (repo.path / name).read_bytes() if (repo.path / name).is_file() else None

    changed = repo.changes_between(f"{commit}~1", "HEAD").keys() - conflicts.keys() if conflicts else ()
    others = Surroundings(lambda: sorted(changed), reader_of(old), read)
    for path, sides in conflicts.items():
        found = merge_beyond_git(path, sides[1], sides.get(2), sides[3], others) if {1, 3} <= sides.keys() else None
        if found is None or (repo.path / path).is_symlink():
            picked.conflicts.append(path)
            continue
        for name, data in found[0].items():
            mode = (repo.path / name).stat().st_mode if (repo.path / name).exists() else REGULAR
            write_state(repo.path / name, None if data is None else FileState(data, mode))
        repo.git.update_index("--add", "--remove", "--", *found[0])
        picked.review += found[1]
    if status and not conflicts:
        picked.conflicts.append(complaint.strip().partition("\n")[0])
    if not picked.conflicts:
        if status:
            repo.git.commit("--quiet", "--allow-empty", "--reuse-message", commit)
        picked.changes = repo.changes_between("HEAD~1", "HEAD")
    return picked
