"""Getting one commit, or one file of it, from a git remote."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from builder.recipe.sources.repos import git_environment, git_failure, git_in
from builder.support import process
from builder.support.context import Context
from builder.support.errors import BadInput, NotFound, Unavailable
from builder.support.files import content_key
from builder.support.seals import find_sealed, sealed_folder
from builder.support.secrets import redact
from builder.support.settings import connect_timeout, stall_timeout

# `git ls-remote` prints nothing until it has every ref, and sglang has tens of thousands. Its trace shows that it lives.
_TRACING = {"GIT_TRACE_PACKET": "1", "GIT_TRACE_CURL": "1", "GIT_TRACE_REDACT": "1", "GIT_TRACE_BARE": "0"}
_FIRST_ANSWER = re.compile(rb"<= Recv header|packet: +[\w-]+< ")
_TRACE_LINE = re.compile(r"\d\d:\d\d:\d\d\.\d+ ")


def local_folder(url: str) -> Path | None:
    path = url.removeprefix("file://")
    return Path(path) if os.path.isabs(path) else None


def list_refs(url: str, patterns: Sequence[str], context: Context) -> dict[str, str]:
    """Ref names with the commits they stand for."""
    if not local_folder(url):
        context.require_network(redact(url))
    # Not through GitPython: its time limit leaves git's HTTP helper running, and waits for it.
    env = {**git_environment(), **_TRACING}
    command = ["git", "ls-remote", "--", url, *patterns]
    listing = process.run_while_heard(command, env, _FIRST_ANSWER, connect_timeout(), stall_timeout())
    if listing.timed_out or listing.returncode != 0:
        said = [line for line in redact(listing.stderr).splitlines() if line.strip() and not _TRACE_LINE.match(line)]
        cause = "no answer" if listing.timed_out else " ".join(said[-4:][:1]).rpartition("': ")[2]
        raise Unavailable(f"cannot reach {redact(url)}: {cause}", hint="check the network, or use DAYZERO_MIRROR")
    pairs = sorted(line.split("\t")[::-1] for line in listing.stdout.splitlines())
    return {name.removesuffix("^{}"): commit for name, commit in pairs}  # an annotated tag's commit comes last


def resolve_ref(url: str, ref: str, context: Context) -> str:
    if re.fullmatch(r"[0-9a-f]{40}", ref):
        return ref
    refs = list_refs(url, [ref, f"{ref}^{{}}"], context)
    for name in (ref, f"refs/tags/{ref}", f"refs/heads/{ref}", f"refs/{ref}"):
        if name in refs:
            return refs[name]
    if folder := local_folder(url):
        revision = ["--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}"]
        if commit := git_in(folder).rev_parse(*revision, with_exceptions=False):
            return str(commit)
    raise BadInput(f"{redact(url)} has no tag or branch {ref!r}", hint="check the name; a commit needs all 40 digits")


def _mirrors_with(url: str, commit: str, context: Context) -> list[str]:
    name = url.rstrip("/").rsplit("/", 1)[-1].removesuffix(".git")
    folders = [mirror / child for mirror in context.mirrors for child in (f"{name}.git", name)]
    return [
        str(folder)
        for folder in folders
        if folder.is_dir() and git_in(folder).cat_file("-t", commit, with_exceptions=False) == "commit"
    ]


def reachable_source(url: str, commit: str, context: Context) -> str:
    """A mirror that has the commit, else the URL once it has answered."""
    for mirror in _mirrors_with(url, commit, context):
        return mirror
    list_refs(url, ["HEAD"], context)
    return url


def fetch_commit(
    url: str, commit: str, context: Context, *, submodules: bool = False, only: Sequence[str] = ()
) -> Path:
    """A cached folder with the commit's files; with `only`, just those that match these patterns."""
    if only and (whole := find_sealed(context, "trees", f"git-{commit}")):
        return whole

    def fill(folder: Path) -> None:
        with context.progress.task(f"fetching {redact(url)} at {commit[:12]}"):
            _check_out(url, commit, folder, context, submodules, only)

    variant = ("-submodules" if submodules else "") + (f"-{content_key(*only)[:12]}" if only else "")
    return sealed_folder(context, "trees", f"git-{commit}{variant}", fill)


def submodule_commits(url: str, commit: str, context: Context) -> dict[str, str]:
    """By path. Only the commit's trees are fetched."""
    if (known := context.cache.recall("submodules", commit)) is None:
        source = reachable_source(url, commit, context)
        with context.cache.scratch() as folder, git_failure(NotFound, f"cannot fetch commit {commit}", "check the URL"):
            git = git_in(folder)
            git.init("--quiet", "--template=")
            git.remote("add", "--", "origin", source)
            git.fetch(
                "--quiet",
                "--depth=1",
                "--no-tags",
                *(["--filter=blob:none"] if not local_folder(source) else []),
                "origin",
                commit,
            )
            links = [
                line.split("\t") for line in git.ls_tree("-r", "-z", commit).split("\0") if line.startswith("160000")
            ]
        context.cache.remember("submodules", commit, known := {path: words.split()[2] for words, path in links})
    return dict(known)


def _check_out(url: str, commit: str, folder: Path, context: Context, submodules: bool, only: Sequence[str]) -> None:
    source = reachable_source(url, commit, context)
    git = git_in(folder)
    with git_failure(NotFound, f"cannot fetch commit {commit} from {source}", "check the commit and the URL"):
        git.init("--quiet", "--template=")
        git.remote("add", "--", "origin", source)
        if only:
            git.config("core.sparseCheckout", "true")
            (folder / ".git" / "info").mkdir(exist_ok=True)
            (folder / ".git" / "info" / "sparse-checkout").write_text("".join(f"/{path}\n" for path in only))
        lazily = ["--filter=blob:none"] if only and not local_folder(source) else []
        git.fetch("--quiet", "--depth=1", "--no-tags", *lazily, "origin", commit)
        git.checkout("--quiet", "--detach", commit)
        if submodules:
            for path, sub_url, sub_commit in _submodules(folder, url):
                (folder / path).mkdir(parents=True, exist_ok=True)
                _check_out(sub_url, sub_commit, folder / path, context, True, ())
    shutil.rmtree(folder / ".git")


def _submodules(folder: Path, parent_url: str) -> list[tuple[str, str, str]]:
    """Each submodule's path, URL and commit. We fetch them ourselves, so mirrors and --offline hold for them."""
    git = git_in(folder)
    links = [line.split("\t") for line in git.ls_files("--stage", "-z").split("\0") if line.startswith("160000")]
    if not links:
        return []
    settings = dict(
        entry.partition("\n")[::2] for entry in git.config("-z", "--file=.gitmodules", "--list").split("\0")
    )
    urls = {path: settings.get(f"{key[:-5]}.url") for key, path in settings.items() if key.endswith(".path")}
    found = []
    for description, path in links:
        if not (url := urls.get(path)):
            raise Unavailable(f"{redact(parent_url)} gives no URL for its submodule {path}")
        if url.startswith(("./", "../")):
            base = parent_url.rstrip("/")
            while url.startswith("../"):
                base = base.rpartition("/")[0]
                url = url[3:]
            url = f"{base}/{url.removeprefix('./')}"
        found.append((path, url, description.split()[1]))
    return found
