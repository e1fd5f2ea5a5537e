"""Every version of aiter's tables between two commits."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from builder.recipe.sources.remotes import local_folder, reachable_source, resolve_ref
from builder.recipe.sources.repos import git_failure, git_in
from builder.support.context import Context
from builder.support.errors import NotFound
from builder.support.secrets import redact
from builder.tables.kinds import TableKind

_FOLDER = "aiter/configs"


class TableVersion(NamedTuple):
    commit: str
    path: str
    blob: str
    kind: TableKind


class TableHistory(NamedTuple):
    repository: Path
    last: str
    commits: int
    versions: list[TableVersion]  # oldest first

    def read(self, version: TableVersion) -> bytes:
        options = {"stdout_as_string": False, "strip_newline_in_stdout": False}
        return bytes(git_in(self.repository).cat_file("blob", version.blob, **options))


def _history(repository: Path, since: str, last: str, kinds: Sequence[TableKind]) -> TableHistory:
    git = git_in(repository)
    versions: dict[str, TableVersion] = {}
    commit = ""
    options = ("--reverse", "--topo-order", "--format=%H", "--raw", "--no-abbrev", "--no-renames", "--diff-filter=AM")
    for line in filter(None, git.log(*options, f"{since}..{last}", "--", _FOLDER).splitlines()):
        if not line.startswith(":"):
            commit = line
            continue
        words, path = line.split("\t")
        for kind in (kind for kind in kinds if kind.is_merged(posixpath.basename(path))):
            versions.setdefault(blob := words.split()[3], TableVersion(commit, path, blob, kind))
    return TableHistory(repository, last, int(git.rev_list("--count", f"{since}..{last}")), list(versions.values()))


@contextmanager
def history_of(
    url: str, since: str, until: str, kinds: Sequence[TableKind], context: Context
) -> Iterator[TableHistory]:
    """A mirror is read where it lies. From a server, only the commits and these tables are fetched."""
    source = reachable_source(url, since, context)
    last = resolve_ref(source, until, context)
    with context.cache.scratch() as scratch:
        with git_failure(NotFound, f"cannot read the history of {redact(source)}", "check the URL and the commits"):
            if folder := local_folder(source):
                history = _history(folder, since, last, kinds)
            else:
                git = git_in(scratch)
                lazily = ("--quiet", "--no-tags", "--filter=blob:none", "origin")
                git.init("--quiet", "--bare", "--template=")
                git.remote("add", "--", "origin", source)
                with context.progress.task(f"fetching the history of {redact(source)}"):
                    git.fetch(*lazily, since, last)
                    history = _history(scratch, since, last, kinds)
                    if blobs := [version.blob for version in history.versions]:  # or git would ask for each by itself
                        git(c="fetch.negotiationAlgorithm=noop").fetch("--no-write-fetch-head", *lazily, *blobs)
        yield history
