"""A rebase that waits for a person. It is kept outside the workspace, which stays untouched until the end.

Only the target and each resolution are stored. `--continue` carries the series again from the start with
them, so a run that was killed at any point can simply be repeated.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

import msgspec
from msgspec import Struct

from builder.patches.merge.series_merge import ConflictStop
from builder.patches.merge.work_tree import MARKER, remove_work_tree
from builder.patches.patched_tree import Changes
from builder.patches.work_repo import WorkRepo
from builder.recipe.sources.fetch import Way
from builder.recipe.sources.tree import FileState
from builder.support.context import Context
from builder.support.errors import BadInput, CheckFailed
from builder.support.files import readable_json, write_atomic
from builder.support.formats import read_stored

REBASE_FORMAT = 1
_ABORT = "run: dayzero rebase --abort"


class _OfAGuess(TypedDict, total=False):
    base_is_a_guess: bool  # no registry confirmed its tag


class Destination(_OfAGuess):
    """Where everything moves to. It is settled once, so that `--continue` aims at the same place."""

    pins: dict[str, dict[str, str | bool | None]]  # for each upstream, the manifest's keys that name its source
    base: str | None
    notes: list[str]


_MadeFor = TypedDict("_MadeFor", {"from": str | None})


class _Optional(TypedDict, total=False):
    packages: list[str]  # new lines for python.packages
    overlay: bool
    dry_run: bool
    model_path: str | None
    manifests: dict[str, Destination]  # for --all, by path


class RebaseRequest(Destination, _MadeFor, _Optional):
    upstream: str  # the one that `patches` and `from` are about
    patches: str | None
    series_only: bool  # someone else's patches, so the manifest stays
    source: Way
    proofs: bool
    summary: str | None


@dataclass(frozen=True)
class _StoredStop(ConflictStop):
    work_tree: str


class _StateFile(Struct):
    format: int
    request: RebaseRequest
    resolutions: dict[str, dict[str, tuple[int, bytes] | None]]  # by step and path: the mode and the content
    stop: _StoredStop | None


@dataclass
class PendingRebase:
    folder: Path
    request: RebaseRequest
    resolutions: dict[str, Changes] = field(default_factory=dict)
    stop: ConflictStop | None = None
    work_tree: Path | None = None
    has_skipped: bool = False  # in this run, so what the work tree holds has not been taken in

    @property
    def state_file(self) -> Path:
        return self.folder / "state.json"

    def save(self) -> None:
        resolutions = {
            step: {path: (state.mode, state.data) if state else None for path, state in changes.items()}
            for step, changes in self.resolutions.items()
        }
        stop = None
        if at := self.stop:
            stop = _StoredStop(at.patch, at.step, at.parent, at.conflicts, str(self.work_tree))
        stored = _StateFile(REBASE_FORMAT, self.request, resolutions, stop)
        write_atomic(self.state_file, readable_json(msgspec.to_builtins(stored)))

    @classmethod
    def load(cls, folder: Path) -> "PendingRebase | None":
        path = folder / "state.json"
        if not path.is_file():
            return None
        stored = read_stored(path, _StateFile, newest=REBASE_FORMAT, hint=_ABORT)
        resolutions: dict[str, Changes] = {
            step: {name: FileState(entry[1], entry[0]) if entry else None for name, entry in changes.items()}
            for step, changes in stored.resolutions.items()
        }
        return cls(
            folder, stored.request, resolutions, stored.stop, Path(stored.stop.work_tree) if stored.stop else None
        )

    def take_resolution(self, skip: bool) -> None:
        """Record what the work tree now holds as the result of the commit that stopped."""
        if self.stop is None or self.work_tree is None:
            return
        if not self.work_tree.is_dir():
            raise BadInput(f"the work tree {self.work_tree} is gone", hint=_ABORT)
        repo = WorkRepo(self.work_tree)
        files = [self.work_tree / path for path in self.stop.conflicts]
        if not skip and (
            marked := [str(file) for file in files if file.is_file() and MARKER.search(file.read_bytes())]
        ):
            raise CheckFailed(
                f"{self.stop.patch} still has conflict markers, in {len(marked)} of {len(files)} files",
                details=marked,
                hint="edit them, then continue",
            )
        # Without markers (a deleted or binary file) only `git add` or `git rm` shows that someone has decided.
        if not skip and (
            open_files := [path for path, versions in repo.conflicts().items() if _has_no_markers(versions)]
        ):
            raise CheckFailed(
                f"{self.stop.patch} has undecided files",
                details=open_files,
                hint="`git add` or `git rm` each, then continue",
            )
        changes: Changes = {}
        if not skip:
            repo.git.add("--all")
            changes = repo.changes_between(self.stop.parent, repo.git.write_tree())
        self.has_skipped = skip
        repo.close()
        if not changes and not skip:
            raise CheckFailed(
                f"as resolved, {self.stop.patch} changes nothing", hint="to drop it, run: dayzero rebase --skip"
            )
        self.resolutions[self.stop.step] = changes
        self.stop = None
        self.save()


def _has_no_markers(versions: dict[int, bytes]) -> bool:
    return not (2 in versions and 3 in versions) or any(b"\0" in data for data in versions.values())


def discard(folder: Path, context: Context, *, is_resolved: bool) -> bool:
    existed = (folder / "state.json").exists()
    (folder / "state.json").unlink(missing_ok=True)
    for repository in list(folder.glob("*/.git")):
        remove_work_tree(repository.parent, context, is_resolved=is_resolved)
    with suppress(OSError):  # it is gone, or holds files of somebody else's
        folder.rmdir()
    return existed
