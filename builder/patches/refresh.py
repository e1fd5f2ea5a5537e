"""Writing a patch again for a new tree, changing as little of its text as possible."""

import re
from collections.abc import Sequence

from builder.patches.headers import END_OF_WORDS
from builder.patches.model import FileChange, Patch
from builder.patches.parser import parse_patch
from builder.patches.patched_tree import AppliedCommit, PatchedTree
from builder.patches.path_anchor import Anchor
from builder.patches.work_repo import WorkRepo
from builder.support.errors import CheckFailed, DayzeroError

_DIFFSTAT = re.compile(
    rb"(^ .+ \| +(\d+|Bin).*\n)+^ \d+ files? changed.*\n(^ (create|delete|rename|copy|mode) .*\n)*", re.MULTILINE
)
_DIFF = ("diff-tree", "-r", "-M", "--no-ext-diff", "--no-textconv")


def gives(before: PatchedTree, patch: Patch, after: PatchedTree) -> bool:
    """Whether the patch's text, applied exactly, turns one tree into the other."""
    try:
        result = before.with_patch(patch)
    except DayzeroError:
        return False
    return all(result.read(path) == after.read(path) for path in {*result.changes, *after.changes})


def _path_options(anchor: Anchor, strip: int | None) -> list[str]:
    depth = 1 if strip is None else strip
    relative = [f"--relative={anchor.prefix}"] if anchor.prefix else []
    return [*relative, f"--src-prefix={'a/' * depth}", f"--dst-prefix={'b/' * depth}"]


def _meaning(change: FileChange, anchor: Anchor) -> object:
    """A change, less its line numbers and blob ids."""
    return anchor.paths(change), change.new_mode, change.binary, [(hunk.old, hunk.new) for hunk in change.hunks]


def _commit_text(repo: WorkRepo, patch: Patch, applied: AppliedCommit, old: str, new: str, reuse: bool) -> bytes:
    commit = applied.commit
    tree_paths = repo.changes_between(old, new)
    keeps_folder = reuse and all(path.startswith(applied.anchor.prefix) for path in tree_paths)
    anchor = Anchor(1 if patch.strip is None else patch.strip, applied.anchor.prefix if keeps_folder else "")
    options = [*_path_options(anchor, patch.strip), old, new]
    blob_id = re.search(rb"^index ([0-9a-f]+)\.\.", b"".join(change.text for change in commit.changes), re.MULTILINE)
    fresh = (
        parse_patch(repo.raw(*_DIFF, "--patch", "--binary", "--full-index", *options), patch.path).commits[0].changes
    )

    sections = []
    for change in fresh:
        same = (
            own.text for own in commit.changes if reuse and _meaning(own, applied.anchor) == _meaning(change, anchor)
        )
        text = change.text
        if not change.binary:  # the blob ids keep the length that the author's had, or stay out
            size = len(blob_id[1]) if blob_id else 0
            short = rb"index \1..\2\3" if size else b""
            text = re.sub(rb"(?m)^index (\w{%d})\w*\.\.(\w{%d})\w*(.*\n)" % (size, size), short, text, count=1)
        sections.append(next(same, text))
    # Hunks for files that this source lacks cannot be merged, so they stay as they are.
    sections += [
        own.text for own in commit.changes if set(filter(None, applied.anchor.paths(own))) & set(applied.absent)
    ]

    header = commit.header
    if not commit.changes[0].is_git and sections[0].startswith(b"diff --git "):
        header = END_OF_WORDS.split(header)[0]
    if _DIFFSTAT.search(header) and not applied.absent:
        stat = repo.raw(*_DIFF, "--stat=72", "--summary", *options)
        header = _DIFFSTAT.sub(lambda _: stat, header, count=1)
    return header + b"".join(sections) + commit.signature


def refreshed(
    repo: WorkRepo,
    patch: Patch,
    steps: Sequence[tuple[AppliedCommit, str, str]],
    before: PatchedTree,
    after: PatchedTree,
) -> Patch:
    """The patch for `before`, from each of its commits with the git commits before and after it."""
    for reuse in (True, False):  # a kept section can turn ambiguous in the new file; then all is written anew
        text = b"".join(_commit_text(repo, patch, *step, reuse) for step in steps)
        candidate = parse_patch(text.replace(b"\n", b"\r\n") if patch.had_crlf else text, patch.path, patch.strip)
        if gives(before, candidate, after):
            return candidate
    raise CheckFailed(
        f"{patch.path} could not be written so that it gives the merged tree", hint="use: dayzero patch edit"
    )


def file_bytes(patch: Patch) -> bytes:
    return patch.text.replace(b"\n", b"\r\n") if patch.had_crlf else patch.text
