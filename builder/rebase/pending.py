"""A rebase that waits for a person. It is kept outside the workspace, which stays untouched until the end.

Only the target and each resolution are stored. `--continue` carries the series again from the start with
them, so a run that was killed at any point can simply be repeated.
"""

import base64
import re
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from builder.errors import BadInput, CheckFailed
from builder.patching.applying import Changes
from builder.rebase.carrying import Stop
from builder.rebase.workrepo import WorkRepo
from builder.sources.tree import FileState
from builder.support.files import read_versioned_json, readable_json, write_atomic

REBASE_FORMAT = 1
_MARKER = re.compile(rb"^(<{7}|>{7}) ", re.MULTILINE)
_ABORT = "run: dayzero rebase --abort"


@dataclass
class Pending:
    folder: Path
    request: dict[str, Any]
    resolutions: dict[str, Changes] = field(default_factory=dict)
    stop: Stop | None = None
    work_tree: Path | None = None

    @property
    def state_file(self) -> Path:
        return self.folder / "state.json"

    def save(self) -> None:
        resolutions = {
            step: {
                path: state and [state.mode, base64.b64encode(state.data).decode()] for path, state in changes.items()
            }
            for step, changes in self.resolutions.items()
        }
        stop = self.stop and {**asdict(self.stop), "work_tree": str(self.work_tree)}
        document = {"format": REBASE_FORMAT, "request": self.request, "resolutions": resolutions, "stop": stop}
        write_atomic(self.state_file, readable_json(document))

    @classmethod
    def load(cls, folder: Path) -> "Pending | None":
        path = folder / "state.json"
        if not path.is_file():
            return None
        document = read_versioned_json(path, newest=REBASE_FORMAT, hint=_ABORT)
        try:
            resolutions: dict[str, Changes] = {
                step: {
                    name: entry and FileState(base64.b64decode(entry[1]), entry[0]) for name, entry in changes.items()
                }
                for step, changes in document["resolutions"].items()
            }
            stop = document["stop"]
            work_tree = Path(stop.pop("work_tree")) if stop else None
            return cls(folder, document["request"], resolutions, Stop(**stop) if stop else None, work_tree)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise BadInput(f"{path} is damaged: {error!r}", hint=_ABORT) from error

    def take_resolution(self, skip: bool) -> None:
        """Record what the work tree now holds as the result of the commit that stopped."""
        if self.stop is None or self.work_tree is None:
            return
        if not self.work_tree.is_dir():
            raise BadInput(f"the work tree {self.work_tree} is gone", hint=_ABORT)
        repo = WorkRepo(self.work_tree)
        files = [self.work_tree / path for path in self.stop.conflicts]
        if not skip and (
            marked := [str(file) for file in files if file.is_file() and _MARKER.search(file.read_bytes())]
        ):
            raise CheckFailed(
                f"{self.stop.patch} still has conflict markers", details=marked, hint="edit them, then continue"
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
        repo.git.add("--all")
        changes = {} if skip else repo.changes_between(self.stop.parent, repo.git.write_tree())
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


def discard(folder: Path) -> bool:
    existed = (folder / "state.json").exists()
    (folder / "state.json").unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    return existed
