"""A series as commits in a git repository, and back."""

import itertools
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypedDict

from builder.patches.model import Patch
from builder.patches.parser import parse_patch
from builder.patches.patched_tree import AppliedCommit, PatchedTree, apply_series
from builder.patches.refresh import file_bytes, gives, refreshed
from builder.patches.series import QUILT_FILE, Series, load_series, number_of
from builder.patches.series_files import FileChanges, quilt_in_order, retire
from builder.patches.work_repo import BRANCH, WorkRepo
from builder.recipe.manifest import SeriesChoice
from builder.recipe.sources.repos import git_failure
from builder.recipe.sources.tree import FileState, SourceTree, write_state
from builder.support.context import Context
from builder.support.errors import BadInput
from builder.support.files import atomic_folder, content_key, readable_json, sha256, write_atomic
from builder.support.formats import read_stored

EDIT_FORMAT = 1
_STATE = ".git/dayzero-edit.json"
_TRAILER = re.compile(r"\n*^Dayzero-Patch: (.*)$", re.MULTILINE)


@dataclass
class SavedSeries:
    files: FileChanges = field(default_factory=dict)
    actions: dict[str, str] = field(default_factory=dict)  # file name -> unchanged, updated, new, renumbered, retired


def fingerprint(series: Series, tree: SourceTree) -> str:
    return content_key(tree.identity or str(tree.root), [(patch.name, sha256(patch.text)) for patch in series.patches])


class EditState(TypedDict):
    format: int
    base: str
    head: str
    series: str  # the fingerprint of what the repository was opened on, or last saved


def read_state(folder: Path) -> EditState | None:
    path = folder / _STATE
    if not path.is_file():
        return None
    return read_stored(path, EditState, newest=EDIT_FORMAT, hint="run: dayzero patch edit --force")


def _state_file(repo: WorkRepo, base: str, series: Series, tree: SourceTree) -> tuple[Path, bytes]:
    state = {
        "format": EDIT_FORMAT,
        "base": base,
        "head": repo.git.rev_parse("HEAD"),
        "series": fingerprint(series, tree),
    }
    return repo.path / _STATE, readable_json(state)


def note_saved(repo: WorkRepo, base: str, series: Series, tree: SourceTree) -> None:
    write_atomic(*_state_file(repo, base, series, tree))


def with_state(
    files: FileChanges, repo: WorkRepo, base: str, series: Series, tree: SourceTree, context: Context
) -> FileChanges:
    """The files of a save, and the repository's record of the series that they will make. They change as one."""
    with context.cache.scratch() as folder:
        if series.folder.is_dir():
            shutil.copytree(series.folder, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        for path, data in files.items():
            if path.is_relative_to(series.folder):
                write_state(folder / path.relative_to(series.folder), None if data is None else FileState(data))
        path, state = _state_file(repo, base, load_series(SeriesChoice(folder)), tree)
    return {**files, path: state}


def _add_series(repo: WorkRepo, patched: PatchedTree, context: Context) -> tuple[str, str]:
    """The commits of upstream and of the last patch. The same series gives the same commits."""
    base = repo.add_tree(patched.tree, patched.tree.package_only, context)
    commits = [
        (
            part.changes,
            f"{part.commit.message}\n\nDayzero-Patch: {applied.patch.name}",
            part.commit.author,
            part.commit.date,
        )
        for applied in patched.applied
        for part in applied.commits
    ]
    return base, [base, *repo.add_commits(base, commits)][-1]


def _start_at(repo: WorkRepo, base: str, head: str, series: Series, tree: SourceTree) -> None:
    repo.git.checkout("--quiet", "--force", "-B", BRANCH, head)
    repo.git.update_ref("refs/tags/upstream", base)
    note_saved(repo, base, series, tree)


def _reopen(repo: WorkRepo, series: Series, patched: PatchedTree, context: Context, force: bool) -> None:
    """Only our own branch moves, so the user's stashes, branches, tags and ignored files stay."""
    state = None if force else read_state(repo.path)
    if state and state["series"] == fingerprint(series, patched.tree):
        return
    base, head = _add_series(repo, patched, context)
    is_dirty = bool(repo.git.status("--porcelain"))
    if state and (is_dirty or repo.git.rev_parse("HEAD") not in (state["head"], head)):
        raise BadInput(
            f"{repo.path} holds unsaved work on an older series",
            hint="pass --force, which keeps that work in a stash and on a branch",
        )
    for operation in ("rebase", "cherry-pick", "merge", "am"):
        repo.git.execute(["git", operation, "--quit"], with_exceptions=False)
    if is_dirty:
        repo.git.add("--all")  # git cannot stash a file that is in conflict
        repo.git.stash("push", "--message", "before dayzero patch edit --force")
        context.progress.say("the changes that were not committed are in `git stash`")
    saved = [head, state["head"]] if state else [head]
    for tip in dict.fromkeys(repo.git.rev_list("--no-walk", "--ignore-missing", "HEAD", BRANCH).split()):
        if repo.git.rev_list("-1", tip, "--not", *saved):
            repo.git.update_ref(f"refs/heads/earlier-{tip[:12]}", tip)
            context.progress.say(f"the earlier commits are on the branch earlier-{tip[:12]}")
    _start_at(repo, base, head, series, patched.tree)


def open_for_editing(series: Series, gpu: str, tree: SourceTree, folder: Path, context: Context, force: bool) -> None:
    patched = apply_series(tree, series.chosen(gpu, tree.version))
    if (folder / _STATE).is_file():
        with git_failure(BadInput, f"git cannot bring {folder} up to date", "fix that, or name a new folder"):
            _reopen(WorkRepo(folder), series, patched, context, force)
        return
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(f"{folder} is not empty", hint="name a new folder")
    with atomic_folder(folder) as temporary:
        repo = WorkRepo.create(temporary)
        _start_at(repo, *_add_series(repo, patched, context), series, tree)


def _words(text: str) -> list[str]:
    return _TRAILER.sub("", text).split()


def _groups(repo: WorkRepo, base: str, known: dict[str, Patch]) -> list[tuple[Patch | None, list[str]]]:
    """The commits, gathered by the patch file that each came from."""
    if repo.git.status("--porcelain") or (repo.path / ".git" / "rebase-merge").exists():
        raise BadInput(
            f"{repo.path} has changes that are not committed", hint="commit them, or finish the git rebase, then save"
        )
    if repo.git.rev_list("--merges", "HEAD") or repo.git.rev_list("--max-parents=0", "HEAD") != base:
        raise BadInput(
            f"the history in {repo.path} is not a straight line from the tag `upstream`",
            hint="run: git rebase upstream",
        )
    commits = repo.git.rev_list("--reverse", f"{base}..HEAD").split()
    messages = {commit: repo.git.show("-s", "--format=%B", commit) for commit in commits}
    named = {commit: found[1] for commit in commits if (found := _TRAILER.search(messages[commit]))}
    # A commit whose message was replaced, or that was saved once already, is known by its subject.
    by_subject = {patch.commits[0].subject: name for name, patch in known.items() if name not in named.values()}
    groups: list[tuple[Patch | None, list[str]]] = []
    for commit in commits:
        patch = known.get(named.get(commit, "")) or known.get(by_subject.pop(messages[commit].partition("\n")[0], ""))
        if patch and groups and groups[-1][0] is patch and len(groups[-1][1]) < len(patch.commits):
            groups[-1][1].append(commit)
        else:
            groups.append((None if any(patch is seen for seen, _ in groups) else patch, [commit]))
    return groups


def export_commit(repo: WorkRepo, commit: str) -> bytes:
    options = ["--stdout", "--zero-commit", "--no-signature", "--no-numbered", "--binary", "--full-index", "-M"]
    plain = [
        "--no-cover-letter",
        "--no-thread",
        "--no-signoff",
        "--no-base",
        "--src-prefix=a/",
        "--dst-prefix=b/",
        "--subject-prefix=PATCH",
    ]
    return re.sub(
        rb"\n*^Dayzero-Patch: .*\n(?=\n*---\n)",
        b"\n",
        repo.raw("format-patch", *options, *plain, "-1", commit),
        flags=re.MULTILINE,
    )


def _text_of(
    repo: WorkRepo,
    patch: Patch | None,
    parts: tuple[AppliedCommit, ...],
    commits: list[str],
    before: PatchedTree,
    after: PatchedTree,
) -> bytes:
    if patch is None:
        return export_commit(repo, commits[0])
    exported = [export_commit(repo, commit) for commit in commits]
    updated = []
    for part, commit, text in zip(parts, commits, exported, strict=False):
        author = repo.git.show("-s", "--format=%ae", commit)
        message = repo.git.show("-s", "--format=%B", commit)
        if text and (_words(message) != _words(part.commit.message) or author not in (part.commit.author or author)):
            part = replace(part, commit=replace(part.commit, header=parse_patch(text, patch.path).commits[0].header))
        updated.append(part)
    if tuple(updated) == parts and gives(before, patch, after):
        return patch.path.read_bytes()
    steps = [
        (part, f"{commit}~1", commit)
        for part, commit in zip(updated, commits, strict=True)
        if part.absent or repo.changes_between(f"{commit}~1", commit)
    ]
    return file_bytes(refreshed(repo, patch, steps, before, after))


def slug_of(subject: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", subject.lower()).strip("-")[:52].rstrip("-") or "change"


def _next_number(last: int, taken: Collection[int | None]) -> int:
    return next(number for number in itertools.count(last + 1) if number not in taken)


def _keeps_its_name(patch: Patch, last: int | None, is_quilt: bool) -> bool:
    """`last` is the highest number so far, or None for the first patch."""
    return is_quilt or last is None or (number_of(patch.name) or 0) > last


def _note_saved_patch(saved: SavedSeries, patch: Patch | None, name: str, text: bytes, folder: Path) -> None:
    if patch is None:
        saved.actions[name] = "new"
        saved.files[folder / name] = text
    elif name != patch.name:
        saved.actions[name] = "renumbered"
        saved.files.setdefault(patch.path, None)  # unless another patch has just taken that name
        saved.files[folder / name] = text
    elif text == patch.path.read_bytes():
        saved.actions[name] = "unchanged"
    else:
        saved.actions[name] = "updated"
        saved.files[patch.path] = text


def _reorder_quilt_file(saved: SavedSeries, series: Series, order: list[str], outside: Collection[str]) -> None:
    for index, patch in enumerate(series.patches):
        if patch.name in outside:
            order.insert(index, patch.name)
    if order != [patch.name for patch in series.patches]:
        saved.files[series.folder / QUILT_FILE] = quilt_in_order(series, order)


def save_series(series: Series, gpu: str, tree: SourceTree, repo: WorkRepo, base: str) -> SavedSeries:
    original = {applied.patch.name: applied for applied in apply_series(tree, series.chosen(gpu, tree.version)).applied}
    is_quilt = (series.folder / QUILT_FILE).is_file()
    outside = [patch.name for patch in series.patches if patch.name not in original]  # for other versions or GPUs
    saved = SavedSeries()
    current = PatchedTree(tree)
    last = 0
    order: list[str] = []
    removed = dict(original)
    for patch, commits in _groups(repo, base, {name: applied.patch for name, applied in original.items()}):
        applied = original[patch.name] if patch else None
        changes = repo.changes_between(f"{commits[0]}~1", commits[-1])
        if not changes and not (applied and applied.absent):
            continue
        before = current
        current = current.changed(changes)
        text = _text_of(repo, patch, applied.commits if applied else (), commits, before, current)
        number = _next_number(last, list(map(number_of, outside)))
        if patch is None:
            name = f"{number:04}-{slug_of(repo.git.show('-s', '--format=%s', commits[0]))}.patch"
        elif _keeps_its_name(patch, last if order else None, is_quilt):
            name = patch.name
        else:
            name = f"{number:04}{patch.name.lstrip('0123456789')}"
        last = max(last, number_of(name) or 0)
        order.append(name)
        _note_saved_patch(saved, patch, name, text, series.folder)
        if patch:
            removed.pop(patch.name, None)
    for name, applied in removed.items():
        saved.files.setdefault(applied.patch.path, None)
        saved.files |= retire(applied.patch, series.folder, "its commit was removed")
        saved.actions.setdefault(name, "retired")
    if is_quilt:
        _reorder_quilt_file(saved, series, order, outside)
    return saved
