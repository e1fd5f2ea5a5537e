"""An ordinary git repository made from source trees, whether they came from git, a wheel or an image."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from email.utils import parseaddr, parsedate_to_datetime
from pathlib import Path
from typing import Any

from builder.patches.patched_tree import Changes
from builder.recipe.sources.repos import git_failure, git_in
from builder.recipe.sources.tree import FileState, SourceTree
from builder.support.context import Context
from builder.support.errors import Unavailable
from builder.support.files import content_key

BRANCH = "patches"
_US = "dayzero <dayzero@localhost>"
_NO_DATE = "946684800 +0000"
# Upstream's .gitattributes must not convert, filter or specially merge what we compare byte for byte.
_ATTRIBUTES = "* -text -filter -ident !working-tree-encoding !merge !diff !eol\n"
_SETTINGS = {
    "user.name": "dayzero",
    "user.email": "dayzero@localhost",
    "commit.gpgSign": "false",
    "rerere.enabled": "false",
    "merge.renames": "true",
    "merge.renameLimit": "32767",
    "merge.directoryRenames": "true",
    "merge.conflictStyle": "diff3",
    "core.compression": "1",
    "core.fsync": "none",
}


def _quoted(path: str) -> bytes:
    return b'"' + re.sub(rb'[\x00-\x1f"\\]', lambda match: b"\\%03o" % match[0][0], os.fsencode(path)) + b'"'


def _signature(author: str | None, date: str | None) -> str:
    name, address = (re.sub(r"[<>\n]", "", part) for part in parseaddr(author or _US))
    if author and not name and (plain := re.fullmatch(r"([^<>]*) <([^<>]*)>", author)):
        name, address = plain.groups()
    when = _NO_DATE
    with suppress(ValueError, TypeError):
        moment = parsedate_to_datetime(date or "")
        when = f"{max(int(moment.timestamp()), 0)} {moment.strftime('%z') or '+0000'}"
    return f"{name or address} <{address}> {when}"


def _commit_stream(
    ref: str, parent: str | None, message: str, signature: str, files: Iterable[tuple[str, FileState | None]]
) -> Iterator[bytes]:
    text = f"{message}\n".encode(errors="replace")
    yield f"commit {ref}\nauthor {signature}\ncommitter {_US} {_NO_DATE}\n".encode(errors="replace")
    yield b"data %d\n%s" % (len(text), text) + (f"from {parent}\n".encode() if parent else b"")
    for path, state in files:
        if state is None:
            yield b"D %s\n" % _quoted(path)
        else:
            yield b"M %o inline %s\ndata %d\n%s\n" % (state.mode, _quoted(path), len(state.data), state.data)


class WorkRepo:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.git = git_in(path, **_SETTINGS)

    @classmethod
    def create(cls, path: Path) -> "WorkRepo":
        path.mkdir(parents=True, exist_ok=True)
        repo = cls(path)
        with git_failure(Unavailable, f"cannot make a git repository in {path}"):
            repo.git.init("--quiet", "--template=", f"--initial-branch={BRANCH}", "--object-format=sha1")
        (path / ".git" / "info").mkdir(exist_ok=True)
        (path / ".git" / "info" / "attributes").write_text(_ATTRIBUTES)
        (path / ".git" / "info" / "exclude").write_text("__pycache__/\n*.orig\n*.swp\n*~\n")
        return repo

    def raw(self, *arguments: str, **options: Any) -> bytes:
        command = ["git", *arguments]
        return bytes(self.git.execute(command, stdout_as_string=False, strip_newline_in_stdout=False, **options))

    def _import(self, stream: Iterable[bytes]) -> None:
        with tempfile.TemporaryFile(dir=self.path / ".git") as script:
            script.writelines(stream)
            script.seek(0)
            with git_failure(Unavailable, "git could not take the source tree in"):
                self.git(c="fastimport.unpackLimit=0").fast_import("--quiet", "--force", "--depth=0", istream=script)

    def add_tree(self, tree: SourceTree, package_only: bool, context: Context) -> str:
        """A root commit that holds the tree. Its objects are packed once and linked from the cache."""

        def write(repo: "WorkRepo") -> str:
            files = ((path, state) for path in tree.paths(package_only) if (state := tree.read(path)))
            repo._import(
                _commit_stream(
                    "refs/dayzero/tree", None, f"Upstream {tree.upstream.name}", _signature(None, None), files
                )
            )
            return str(repo.git.rev_parse("refs/dayzero/tree"))

        def fill(folder: Path) -> None:
            with context.progress.task(f"indexing {tree.upstream.name} {tree.label}"):
                (folder / "commit").write_text(write(WorkRepo.create(folder)))

        if tree.identity is None:
            return write(self)
        store = context.cache.folder("stores", content_key(tree.identity, package_only), fill)
        for pack in (store / ".git" / "objects" / "pack").iterdir():
            target = self.path / ".git" / "objects" / "pack" / pack.name
            try:
                os.link(pack, target)
            except FileExistsError:
                continue
            except OSError:
                shutil.copyfile(pack, target)
        return (store / "commit").read_text()

    def add_commits(self, parent: str, commits: Iterable[tuple[Changes, str, str | None, str | None]]) -> list[str]:
        """A chain on `parent`, or on nothing if that is empty, from each commit's changes, message, author and date. The work tree stays."""
        stream: list[bytes] = []
        count = 0
        for count, (changes, message, author, date) in enumerate(commits, 1):
            files = sorted(changes.items(), key=lambda change: change[1] is not None)
            stream += _commit_stream(
                "refs/dayzero/chain", parent if count == 1 else None, message, _signature(author, date), files
            )
        if not count:
            return []
        self._import(stream)
        return str(self.git.rev_list("--reverse", f"-{count}", "refs/dayzero/chain")).split()

    def check_out(self, commit: str) -> None:
        self.git.reset("--quiet", "--hard", commit)

    def blob(self, name: str) -> bytes:
        return bytes(self.git.get_object_data(name)[3])

    def changes_between(self, old: str, new: str) -> dict[str, FileState | None]:
        fields = self.raw("diff-tree", "-r", "-z", "--no-renames", old, new).split(b"\0")
        changes: dict[str, FileState | None] = {}
        for description, path in zip(fields[:-1:2], fields[1::2], strict=True):
            _, mode, _, blob, _ = description.decode().split()
            changes[os.fsdecode(path)] = FileState(self.blob(blob), int(mode, 8)) if int(mode) else None
        return changes

    def conflicts(self) -> dict[str, dict[int, bytes]]:
        """Each unmerged path with its versions: 1 the base, 2 upstream's, 3 the patch's."""
        found: dict[str, dict[int, bytes]] = {}
        for line in filter(None, self.raw("ls-files", "--unmerged", "-z").split(b"\0")):
            description, _, path = line.partition(b"\t")
            _, blob, stage = description.decode().split()
            found.setdefault(os.fsdecode(path), {})[int(stage)] = self.blob(blob)
        return found

    def close(self) -> None:
        self.git.clear_cache()
