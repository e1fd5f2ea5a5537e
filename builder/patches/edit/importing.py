"""Adding someone else's patch to the end of a series: a file, a commit or a pull request."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from builder.patches.edit.series_repo import export_commit, slug_of
from builder.patches.parser import MAX_PATCH_SIZE
from builder.patches.series import QUILT_FILE, Series, next_number, without_number
from builder.patches.series_files import FileChanges, quilt_in_order
from builder.patches.work_repo import WorkRepo
from builder.recipe.manifest import Pin
from builder.recipe.sources.remotes import local_folder, reachable_source, resolve_ref
from builder.recipe.sources.repos import git_failure
from builder.support.context import Context
from builder.support.errors import BadInput, NotFound
from builder.support.files import read_limited
from builder.support.secrets import redact


@dataclass(frozen=True)
class PatchToImport:
    data: bytes
    stem: str | None = None  # of a file, whose name is kept
    made_for: str | None = None  # the commit that it applies to, where that is known


def fetch_foreign(source: str, pin: Pin, context: Context) -> PatchToImport:
    if re.match(r"https?://", source):
        from builder.support.http import download

        context.require_network(redact(source))
        page = re.match(r"(.*/(?:pull/\d+|merge_requests/\d+|commit/[0-9a-f]{7,40}))(?:[/#?].*)?$", source)
        return PatchToImport(download(f"{page[1]}.patch" if page else source, MAX_PATCH_SIZE))
    if os.path.exists(source) or source.endswith((".patch", ".diff")):
        return PatchToImport(read_limited(Path(source), MAX_PATCH_SIZE), without_number(Path(source).stem))
    url = str(pin.path or pin.git)
    commit = resolve_ref(url, source, context)
    with (
        context.cache.scratch() as folder,
        git_failure(NotFound, f"cannot fetch {source} from {url}", "check the commit"),
    ):
        repo = WorkRepo.create(folder)
        remote = reachable_source(url, commit, context)
        repo.git.remote("add", "--", "origin", remote)
        repo.git.fetch(
            "--quiet",
            "--depth=2",
            "--no-tags",
            *([] if local_folder(remote) else ["--filter=blob:none"]),
            "origin",
            commit,
        )
        parents = repo.git.show("-s", "--format=%P", commit).split()
        if len(parents) != 1:
            raise BadInput(
                f"{source} is a merge or a first commit", hint="import the pull request, or its commits one by one"
            )
        return PatchToImport(export_commit(repo, commit), made_for=parents[0])


def next_name(series: Series, words: str) -> str:
    return f"{next_number(series.patches):04}-{slug_of(words)}.patch"


def appended(series: Series, name: str, data: bytes) -> FileChanges:
    files: FileChanges = {series.folder / name: data}
    if (series.folder / QUILT_FILE).is_file():
        files[series.folder / QUILT_FILE] = quilt_in_order(series, [*(patch.name for patch in series.patches), name])
    return files
