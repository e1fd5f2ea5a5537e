"""Carrying one commit, file by file: git's merge first, then a remembered resolution, then our own merges."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from builder.patches.merge.resolutions import ResolutionStore
from builder.patches.merge.text_merge import ConflictHunk, merge_texts, with_markers
from builder.patches.merge.upstream_changes import OtherFiles, UpstreamChanges, find_renames, reader_of
from builder.patches.patched_tree import AppliedCommit, Changes, PatchedTree
from builder.recipe.sources.tree import REGULAR, SYMLINK, FileState
from builder.support.context import Context
from builder.support.files import code_hash, content_key, sha256
from builder.support.shorten import counted

FileVerdict = Literal["applies", "merged", "review", "upstream", "conflict"]
Files = dict[str, bytes | None]


class Sides(NamedTuple):
    base: FileState | None
    upstream: FileState | None
    patch: FileState | None

    @property
    def data(self) -> tuple[bytes, bytes, bytes]:
        base, upstream, patch = (side.data if side else b"" for side in self)
        return base, upstream, patch


@dataclass(frozen=True)
class Conflict:
    why: str
    sides: Sides
    origin: str  # the file's path in the patch
    key: str  # under which its resolution is remembered
    text: bytes | None  # what a person starts from
    carried: bytes | None = None  # with those of the patch's changes that do merge


@dataclass
class MergedCommit:
    changes: dict[str, FileState | None] = field(default_factory=dict)
    conflicts: dict[str, Conflict] = field(default_factory=dict)
    settled: dict[str, Conflict] = field(default_factory=dict)  # by a remembered resolution, or by us
    review: list[str] = field(default_factory=list)
    files: dict[str, FileVerdict] = field(default_factory=dict)

    def with_what_merges(self) -> dict[str, FileState | None]:
        """Also of the files in conflict."""
        parts = {path: (each.carried, each.sides.upstream) for path, each in self.conflicts.items()}
        return self.changes | {path: was._replace(data=data) for path, (data, was) in parts.items() if data and was}


def identity_of(commit: AppliedCommit) -> str:
    return content_key([sha256(b"".join(hunk.new)) for change in commit.commit.changes for hunk in change.hunks])


def _hash(data: bytes | None) -> str | None:
    return None if data is None else sha256(data)


def _stored(data: bytes | None) -> str | None:
    return None if data is None else data.decode("latin-1")


def _loaded(text: str | None) -> bytes | None:
    return None if text is None else text.encode("latin-1")


def _clashing(sides: Sides) -> dict[str, Any]:
    """git's merge, and what is wrong with it."""
    from builder.patches.merge.names import newly_undefined

    parts = merge_texts(*sides.data)
    if parts is None:
        return {"why": "both changed it, and it is not text"}
    clashes = [part for part in parts if isinstance(part, ConflictHunk)]
    carried = b"".join(part.upstream if isinstance(part, ConflictHunk) else part for part in parts)
    found: dict[str, Any] = {"text": _stored(with_markers(parts))}
    if clashes:
        why = f"upstream changed the same lines, in {counted(len(clashes), 'place')}"
        key = content_key([(sha256(clash.upstream), sha256(clash.patch)) for clash in clashes])
        return found | {"why": why, "key": key, "carried": _stored(carried)}
    return found | {"undefined": newly_undefined(carried, *sides.data[1:])}


def flaw_of(undefined: Sequence[str] | None) -> str | None:
    if undefined is None:
        return "as merged, it is not valid Python"
    return f"as merged, it uses {', '.join(undefined)}, which nothing defines" if undefined else None


def _merged_mode(base: FileState | None, upstream: FileState, patch: FileState) -> int:
    return upstream.mode if base and base.mode == patch.mode else patch.mode


def _why_no_text_merge(sides: Sides) -> str:
    _, upstream, patch = sides
    if upstream is None:
        return "upstream removed it"
    if patch is None:
        return "the patch removes it, and upstream changed it"
    return "both changed it, and it is a link"


class CommitMerger:
    """What takes time is remembered by the contents that it depends on, so a changed patch costs only its own files."""

    def __init__(self, changes: UpstreamChanges, context: Context) -> None:
        self._changes = changes
        self._context = context
        self._remembered = ResolutionStore(context.cache)
        self._code = code_hash("patches", "patches/merge")

    def _memo(self, about: object, sides: Sides, work: Callable[[], Any], is_good: Callable[[Any], bool]) -> Any:
        key = content_key(self._code, about, [side and sha256(side.data) for side in sides])
        cache = self._context.cache
        if (known := cache.recall("merge", key)) is None or not is_good(known):
            cache.remember("merge", key, known := work())
        return known

    def merge(
        self, commit: AppliedCommit, old: PatchedTree, current: PatchedTree, stuck: Collection[str] = ()
    ) -> MergedCommit:
        """`old` is what the commit was made on. The files that are `stuck` lack a part of an earlier patch."""
        merged = MergedCommit()
        home = self._changes.home_of
        moves = self._own_renames(commit, old, current)
        for path, state in commit.changes.items():
            if path in moves.values() or state == old.read(path):
                continue
            origin = moves.get(path, path)
            target = home(path)
            sides = Sides(old.read(origin), merged.changes.get(home(origin), current.read(home(origin))), state)
            if origin != path and home(origin) != target:
                merged.changes[home(origin)] = None
            if conflict := self._by_git(target, origin, sides, merged, is_whole=target not in stuck):
                merged.conflicts[target] = conflict
        left = 0
        patch = identity_of(commit)
        while left != len(merged.conflicts):  # code may move into a file only once that file is settled
            left = len(merged.conflicts)
            for target in list(merged.conflicts):
                self._settle(target, patch, old, current.changed(merged.changes), merged)
        merged.files |= dict.fromkeys(merged.conflicts, "conflict")
        merged.changes = {path: state for path, state in merged.changes.items() if state != current.read(path)}
        return merged

    def with_resolution(
        self, commit: AppliedCommit, old: PatchedTree, current: PatchedTree, resolved: Changes
    ) -> MergedCommit:
        """What a person left of the commit. What they did not change keeps its mark for review."""
        from builder.patches.merge.names import newly_undefined

        own = self.merge(commit, old, current)
        merged = MergedCommit(dict(resolved), files=dict.fromkeys(resolved, "merged"))
        kept = [path for path in own.settled if own.changes.get(path, False) == resolved.get(path, False)]
        merged.review = [line for line in own.review if any(path in line for path in kept)]
        merged.files |= dict.fromkeys(kept, "review")
        for path, state in resolved.items():
            sides = Sides(old.read(path), current.read(path), commit.changes.get(path))
            if state and path.endswith(".py") and (why := flaw_of(newly_undefined(state.data, *sides.data[1:]))):
                known = own.conflicts.get(path) or own.settled.get(path)
                merged.conflicts[path] = Conflict(why, sides, path, content_key(known and known.key, why), state.data)
        return merged

    def _own_renames(self, commit: AppliedCommit, old: PatchedTree, current: PatchedTree) -> dict[str, str]:
        """By its new path, each file that the patch moves and that upstream changed."""
        gone = {path: was for path, state in commit.changes.items() if not state and (was := old.read(path))}
        gone = {path: was for path, was in gone.items() if current.read(path) not in (was, None)}
        added = {path: state for path, state in commit.changes.items() if gone and state and not old.read(path)}
        return {new: path for path, new in find_renames(gone, added, self._context).items() if not current.read(new)}

    def _by_git(self, path: str, origin: str, sides: Sides, merged: MergedCommit, *, is_whole: bool) -> Conflict | None:
        base, upstream, patch = sides
        key = content_key([side and sha256(side.data) for side in (base, patch)], bool(upstream))
        was_moved = not patch and path != origin  # upstream kept what the patch removes
        if upstream in (base, patch) and not was_moved:
            merged.changes[path] = patch
            merged.files[path] = "applies" if upstream == base else "upstream"
            return None
        if not (upstream and patch) or SYMLINK in (upstream.mode, patch.mode):
            kept = upstream or patch
            return Conflict(_why_no_text_merge(sides), sides, origin, key, kept and kept.data)
        found = self._memo("git", sides, lambda: _clashing(sides), lambda _: True)
        text = _loaded(found.get("text"))
        is_checked = is_whole and path.endswith(".py")
        if flaw := found.get("why") or (flaw_of(found["undefined"]) if is_checked else None):
            start = upstream.data if text is None else text
            carried = _loaded(found.get("carried", found.get("text")))
            return Conflict(flaw, sides, origin, found.get("key", key), start, carried)
        merged.changes[path] = FileState(text or b"", _merged_mode(base, upstream, patch))
        merged.files[path] = "upstream" if merged.changes[path] == upstream else "merged"
        return None

    def _by_us(self, path: str, sides: Sides, others: OtherFiles) -> tuple[Files, list[str]] | None:
        def work() -> dict[str, Any]:
            from builder.patches.merge.beyond_git import merge_beyond_git

            with self._context.progress.task(f"merging {path}"):
                found = merge_beyond_git(
                    path, sides.data[0], sides.upstream and sides.upstream.data, sides.data[2], others
                )
            files, notes = found or ({}, [])
            before = {name: _hash(others.new(name)) for name in files if name != path}
            return {"files": {name: _stored(data) for name, data in files.items()}, "notes": notes, "before": before}

        def is_good(known: dict[str, Any]) -> bool:
            is_same = all(_hash(others.new(name)) == digest for name, digest in known["before"].items())
            return is_same and bool(self._changes.identity)

        if not (sides.base and sides.patch) or SYMLINK in (side.mode for side in sides if side):
            return None
        known = self._memo([path, self._changes.identity], sides, work, is_good)
        files = {name: _loaded(text) for name, text in known["files"].items()}
        return (files, known["notes"]) if files else None

    def _settle(self, path: str, patch: str, old: PatchedTree, now: PatchedTree, merged: MergedCommit) -> None:
        conflict = merged.conflicts[path]
        found: tuple[Files, list[str]] | None
        if files := self._remembered.replay(conflict.key, path, conflict.text or b"", patch, now):
            found = files, [f"{path}: as a person resolved this conflict"]
        else:
            others = OtherFiles(lambda: self._changes.changed, reader_of(old), reader_of(now))
            found = self._by_us(path, conflict.sides, others)
        if found is None or found[0].keys() & merged.conflicts.keys() != {path}:
            return
        for name, data in found[0].items():
            kept = now.read(name) or (conflict.sides.patch if name == path else None)
            merged.changes[name] = None if data is None else FileState(data, kept.mode if kept else REGULAR)
            merged.files[name] = "review"
        merged.settled[path] = merged.conflicts.pop(path)
        merged.review += found[1]
