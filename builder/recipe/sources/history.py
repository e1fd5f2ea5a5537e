"""An upstream's commit graph. Its files are fetched only when they are read."""

from dataclasses import dataclass
from pathlib import Path

from builder.recipe.sources.remotes import local_folder, reachable_source
from builder.recipe.sources.repos import git_failure, git_in
from builder.support.context import Context
from builder.support.errors import NotFound
from builder.support.files import content_key
from builder.support.secrets import redact

_EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"


@dataclass(frozen=True)
class LoggedCommit:
    id: str
    parents: tuple[str, ...]
    subject: str


@dataclass(frozen=True)
class DatedCommit:
    id: str
    date: str

    def __str__(self) -> str:
        return f"{self.id} ({self.date})"


class History:
    """The history behind some commits of one repository. A remote's is fetched into the cache, less its blobs."""

    def __init__(self, url: str, commits: list[str], context: Context) -> None:
        self._url = url
        folder = local_folder(url) or context.cache.folder("stores", f"history-{content_key(url)[:24]}", _make_bare)
        self._git = git_in(folder)
        if not local_folder(url):
            with context.cache.lock(folder.name):
                for commit in commits:
                    self._fetch(commit, context)

    def _fetch(self, commit: str, context: Context) -> None:
        ref = f"refs/ends/{commit}"  # written last, so it shows that the whole history is here
        if self._git.for_each_ref(ref):
            return
        source = reachable_source(self._url, commit, context)
        with (
            context.progress.task(f"fetching the history of {redact(self._url)}"),
            git_failure(NotFound, f"cannot fetch commit {commit} from {source}", "check the commit and the URL"),
        ):
            self._git.config("remote.origin.url", source)
            self._git.fetch("--quiet", "--no-tags", "--filter=blob:none", "origin", f"{commit}:{ref}")

    def _ask(self, *command: str) -> str:
        advice = "check the commits; a shallow clone needs `git fetch --unshallow`"
        with git_failure(NotFound, f"cannot read the history of {self._url}", advice):
            return str(self._git.execute(["git", *command]))

    def fork_point(self, one: str, other: str) -> str:
        return self._ask("merge-base", one, other)

    def between(self, older: str, newer: str) -> list[LoggedCommit]:
        """What `newer` has and `older` lacks, parents first."""
        text = self._ask("rev-list", "--topo-order", "--reverse", "--format=%P%x00%s", f"{older}..{newer}")
        lines = text.split("\n") if text else []
        described = (line.partition("\0") for line in lines[1::2])
        return [
            LoggedCommit(head.split()[1], tuple(parents.split()), subject)
            for head, (parents, _, subject) in zip(lines[::2], described, strict=True)
        ]

    def first_parents(self, newest: str) -> list[DatedCommit]:
        """Oldest first."""
        lines = self._ask("log", "--first-parent", "--reverse", "--format=%H %cs", newest).splitlines()
        return [DatedCommit(*line.split()) for line in lines]

    def python_files(self, commit: str, folder: str) -> dict[str, str]:
        """The id of each one's blob, by its path."""
        if not local_folder(self._url):  # a diff fetches the blobs that it needs at once, and a read each by itself
            self._ask("diff", "--shortstat", _EMPTY_TREE, commit, "--", f"{folder}/*.py")
        entries = [entry.split("\t") for entry in self._ask("ls-tree", "-r", "-z", commit, folder).split("\0") if entry]
        return {path: words.split()[2] for words, path in entries if path.endswith(".py")}

    def blob(self, blob_id: str) -> bytes:
        return self._git.get_object_data(blob_id)[3]

    def changed_paths(self, one: str, other: str) -> list[str]:
        return list(
            filter(None, self._ask("diff-tree", "-r", "-z", "--name-only", "--no-renames", one, other).split("\0"))
        )


def _make_bare(folder: Path) -> None:
    git_in(folder).init("--quiet", "--bare", "--template=")
