"""Which recipe an edit folder was opened for, so that `patch save` need not be told again."""

from pathlib import Path
from typing import Literal

import msgspec

from builder.patches.edit.series_repo import EDIT_FORMAT, read_state
from builder.patches.work_repo import WorkRepo
from builder.recipe.sources.opened_recipe import work_folder_of
from builder.recipe.workspace import Workspace
from builder.support.context import Context
from builder.support.errors import BadInput
from builder.support.files import readable_json
from builder.support.formats import read_stored

_FILE = ".git/dayzero-origin.json"


class EditOrigin(msgspec.Struct, frozen=True):
    workspace: str
    manifest: str
    upstream: str
    patches: str | None
    source: Literal["auto", "git", "wheel"]
    format: int = EDIT_FORMAT

    def file_in(self, folder: Path) -> dict[Path, bytes]:
        return {folder / _FILE: readable_json(msgspec.to_builtins(self))}


def _origin_of(folder: Path) -> EditOrigin | None:
    if not (folder / _FILE).is_file():
        return None
    return read_stored(folder / _FILE, EditOrigin, newest=EDIT_FORMAT, hint="run: dayzero patch edit")


def edit_around(place: Path) -> tuple[Path, EditOrigin] | None:
    return next(((folder, origin) for folder in (place, *place.parents) if (origin := _origin_of(folder))), None)


def _has_unsaved_commits(folder: Path) -> bool:
    state = read_state(folder)
    repo = WorkRepo(folder)
    try:
        return state is not None and repo.git.rev_parse("HEAD") != state["head"]
    finally:
        repo.close()


def edit_to_save(workspace: Workspace, upstream: str | None, context: Context) -> tuple[Path, EditOrigin] | None:
    """The workspace's one edit folder, or the one of several that has unsaved commits."""
    pattern = f"edit-{upstream or '*'}.path"
    records = (file for path in workspace.manifest_paths() for file in work_folder_of(path, context).glob(pattern))
    folders = dict.fromkeys(Path(record.read_text()) for record in records)
    edits = {folder: origin for folder in folders if (origin := _origin_of(folder))}
    unsaved = list(filter(_has_unsaved_commits, edits)) if len(edits) > 1 else list(edits)
    if len(unsaved) > 1:
        raise BadInput(
            "several edit folders have unsaved commits",
            details=[f"{Path(edits[each].manifest).stem}, {edits[each].upstream}: {each}" for each in unsaved],
            hint="run it inside one of them, or name its recipe",
        )
    return (unsaved[0], edits[unsaved[0]]) if unsaved else None
