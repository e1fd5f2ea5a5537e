"""A manifest with its workspace, its lock and its inputs: what most commands start from."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from builder.recipe.lock import LockFile
from builder.recipe.manifest import Manifest
from builder.recipe.sources.fetch import Way, pin_for_ref
from builder.recipe.sources.inputs import Inputs
from builder.recipe.workspace import Workspace, find_workspace
from builder.support.context import Context
from builder.support.files import content_key
from builder.support.journal import Recovered, commit_files, finish_pending, recover


class Recipe(NamedTuple):
    workspace: Workspace
    lock_file: LockFile
    inputs: Inputs

    @property
    def manifest(self) -> Manifest:
        return self.inputs.manifest

    @property
    def context(self) -> Context:
        return self.inputs.context

    @property
    def work_folder(self) -> Path:
        """For unfinished work on this manifest. It is in the cache, and `clean` leaves it."""
        return work_folder_of(self.manifest.path, self.context)

    def commit(self, files: Mapping[Path, bytes | None]) -> None:
        if files:
            commit_files(journal_of(self.workspace, self.context), files)

    def reopened(self) -> "Recipe":
        """As its files are now."""
        return open_recipe(self.manifest.path, workspace=self.workspace.root, context=self.context)

    def at(self, **refs: str | None) -> Inputs:
        """The recipe with some upstreams at the REFs of the command line."""
        return self.inputs.varied(
            *(pin_for_ref(self.manifest.pins[name], ref, self.context) for name, ref in refs.items() if ref)
        )


def work_folder_of(manifest: Path, context: Context) -> Path:
    return context.cache.root / "work" / f"{manifest.stem}-{content_key(str(manifest))[:12]}"


def journal_of(workspace: Workspace, context: Context) -> Path:
    return context.cache.root / "work" / f"journal-{content_key(str(workspace.root))[:12]}.json"


def open_recipe(
    manifest: str | Path | None = None,
    *,
    workspace: str | Path | None = None,
    source: Way = "auto",
    context: Context | None = None,
) -> Recipe:
    """Open a manifest by name or path; by default, the one of the workspace around the current folder."""
    name = manifest and os.fspath(manifest)
    context = context or Context.from_environment()
    found = find_workspace(workspace, name or None)
    if finish_pending(journal_of(found, context)):
        context.progress.say("finished a change to the workspace that was cut short")
    loaded = found.load(name or None)
    lock_file = LockFile(loaded, found, context.cache)
    return Recipe(found, lock_file, Inputs(loaded, lock_file.current(), context, source))


def recover_workspace(
    *,
    undo: bool,
    workspace: str | Path | None = None,
    manifest: str | None = None,
    context: Context | None = None,
) -> Recovered | None:
    """Finish or undo a change that was cut short, keeping later edits. None if there is none."""
    return recover(journal_of(find_workspace(workspace, manifest), context or Context.from_environment()), undo=undo)
