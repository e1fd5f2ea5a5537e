"""A three-way merge of Python, statement by statement, so that layout and place do not matter.

The patch's changes are made to upstream's text and to its syntax tree alike. The text is accepted only if it parses to
that tree.
"""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from builder.patches.merge.alignment import MoveFinder, Pairs, aligned
from builder.patches.merge.analogy import like_its_siblings, rewritten, with_upstreams_headers
from builder.patches.merge.expressions import ExpressionMerge
from builder.patches.merge.independence import are_independent, bound_names
from builder.patches.merge.names import lacks_attributes, with_needed_names
from builder.patches.merge.python_file import (
    DEFINITIONS,
    IMPORTS,
    CannotMerge,
    PythonFile,
    Statement,
    header_shape,
    indented,
    likeness,
    parse_statements,
    replace_in,
    shape,
)
from builder.patches.merge.renames import with_upstreams_names
from builder.patches.merge.text_merge import merged_cleanly
from builder.patches.merge.upstream_changes import OtherFiles

_A_COPY = 0.6


class _Hunk(NamedTuple):
    """What the patch does between two statements that it keeps."""

    previous: Statement | None
    removed: list[Statement]
    added: list[Statement]
    next: Statement | None


def _hunks(base: Sequence[Statement], ours: Sequence[Statement], pairs: Pairs) -> Iterator[_Hunk]:
    previous = None
    old_at = 0
    new_at = 0
    for kept in [*(each for each in base if each in pairs), None]:
        old_end, new_end = (base.index(kept), ours.index(pairs[kept])) if kept else (len(base), len(ours))
        if new_end < new_at:  # the patch changes their order
            raise CannotMerge
        if old_at < old_end or new_at < new_end:
            yield _Hunk(previous, list(base[old_at:old_end]), list(ours[new_at:new_end]), kept)
        previous = kept
        old_at = old_end + 1
        new_at = new_end + 1


def _siblings(statement: Statement) -> list[Statement]:
    blocks = statement.parent.children.values() if statement.parent else [statement.file.top]
    return next(block for block in blocks if statement in block)


def _is_a_declaration(statement: Statement) -> bool:
    """Its exact place among its like does not matter."""
    is_listed = statement.parent is None or isinstance(statement.parent.node, ast.ClassDef)
    return isinstance(statement.node, (*IMPORTS, *DEFINITIONS)) or (is_listed and bool(bound_names(statement.node)))


def _are_alike(one: Statement, other: Statement) -> bool:
    kinds = (IMPORTS, DEFINITIONS)
    return _is_a_declaration(one) and all(isinstance(one.node, k) == isinstance(other.node, k) for k in kinds)


class _TreeMerge:
    def __init__(self, base: PythonFile, upstream: PythonFile, patch: PythonFile, others: OtherFiles) -> None:
        self.upstream = upstream
        self.patch = patch
        self.finder = MoveFinder(base, upstream, others)
        self.moves: list[str] = []
        self.notes: list[str] = []
        self.places: list[str] = []
        self._homes: Pairs = {}

    def _home(self, statement: Statement) -> Statement | None:
        if statement not in self._homes:
            scope = statement.scope and self._homes.get(statement.scope)
            if (found := self.finder.find(statement, scope)) is None or found in self._homes.values():
                return None
            self._homes[statement] = found
        return self._homes[statement]

    def _note(self, was: Statement, now: Statement) -> None:
        what = was.name if isinstance(was.node, DEFINITIONS) else f"a block of {was.name or 'the module'}"
        if was.parent and self._homes.get(was.parent) is now.parent:
            return
        if now.file is not self.upstream:
            self.moves.append(f"{what} moved from {self.upstream.path} to {now.file.path}")
        elif was.name != now.name:
            self.moves.append(f"{self.upstream.path}: {what} moved to {now.name or 'the module'}")

    def block(self, base: Sequence[Statement], theirs: Sequence[Statement], ours: Sequence[Statement]) -> None:
        to_ours = aligned(base, ours)
        self._homes |= aligned(base, theirs)
        for hunk in _hunks(base, ours, to_ours):
            if hunk.removed:
                self._replace(hunk, theirs)
            elif all(map(_is_a_declaration, hunk.added)):
                self._declare(hunk, theirs)
            else:
                self._insert(hunk, theirs)
        for statement, own in to_ours.items():
            if statement.code != own.code or (statement in self._homes and statement.text() != own.text()):
                self._statement(statement, own)

    def _statement(self, base: Statement, ours: Statement) -> None:
        theirs = self._home(base)
        if theirs is None:
            self._without_a_home(base, ours)
            return
        self._note(base, theirs)
        if not self._as_text(base, theirs, ours) and shape(ours.node) not in (shape(base.node), shape(theirs.node)):
            if base.children:
                self._compound(base, theirs, ours)
            elif shape(base.node) == shape(theirs.node):
                self._put([theirs], [ours])
            else:
                ExpressionMerge(theirs.file, self.patch, self.notes).fields(base.node, theirs.node, ours.node)
            if not isinstance(base.node, ast.ClassDef):
                self.places.append(base.name)

    def _as_text(self, base: Statement, theirs: Statement, ours: Statement) -> bool:
        was, now, own = (each.text() for each in (base, theirs, ours))
        if was == now:
            self._put([theirs], [ours], with_comments=True)
            return True
        if not base.children or (text := merged_cleanly(was, now, own)) is None:
            return False
        try:
            nodes = parse_statements(text)
        except CannotMerge:
            return False
        theirs.file.put_lines(theirs.start, theirs.end, indented(text, b"", theirs.indent))
        replace_in(theirs.block, [theirs.node], nodes)
        return True

    def _without_a_home(self, base: Statement, ours: Statement) -> None:
        if shape(base.node) == shape(ours.node):
            return
        if isinstance(base.node, IMPORTS):  # what the merged code needs is imported afterwards
            self._require_used(bound_names(ours.node).keys() - bound_names(base.node).keys())
        elif base.children and header_shape(base.node) == header_shape(ours.node):
            for field, block in base.children.items():
                self.block(block, (), ours.children[field])
        else:
            raise CannotMerge

    def _require_used(self, names: set[str]) -> None:
        """An import for its effect alone has no other place to go."""
        if any(len(re.findall(rb"\b%s\b" % re.escape(name.encode()), self.patch.data)) < 2 for name in names):
            raise CannotMerge

    def _compound(self, base: Statement, theirs: Statement, ours: Statement) -> None:
        if not (type(base.node) is type(theirs.node) is type(ours.node)):
            raise CannotMerge
        was, now, own = (header_shape(each.node) for each in (base, theirs, ours))
        if own not in (was, now) and was == now:
            text = ours.text(theirs.indent, ours.line, ours.children["body"][0].start)
            theirs.file.put_lines(theirs.line, theirs.children["body"][0].start, text)
            vars(theirs.node).update({k: v for k, v in ast.iter_fields(ours.node) if k not in ours.children})
        elif own not in (was, now):
            ExpressionMerge(theirs.file, self.patch, self.notes).fields(base.node, theirs.node, ours.node)
        for field, block in base.children.items():
            self.block(block, theirs.children[field], ours.children[field])

    def _put(self, old: Sequence[Statement], new: Sequence[Statement], *, with_comments: bool = False) -> None:
        first = old[0]
        indent = old[0].indent

        def text() -> bytes:
            return b"".join(s.text(indent, None if place or with_comments else s.line) for place, s in enumerate(new))

        first.file.put_lines(first.start if with_comments else first.line, old[-1].end, text)
        replace_in(first.block, [each.node for each in old], [each.node for each in new])

    def _add(self, added: Sequence[Statement], after: Statement | None, before: Statement | None) -> None:
        if (beside := after or before) is None or beside.node not in beside.block:
            raise CannotMerge
        line = beside.end if after else beside.start
        beside.file.put_lines(line, line, lambda: b"".join(each.text(beside.indent) for each in added))
        place = beside.block.index(beside.node) + bool(after)
        beside.block[place:place] = [each.node for each in added]

    def _copy_of(self, base: Statement, added: Sequence[Statement]) -> Statement | None:
        """Where the patch has put it: the same anywhere in its function, or changed among the lines that replace it."""
        same = [s for s in self.patch.everything() if s.name == base.name and shape(s.node) == shape(base.node)]
        near = [s for each in added for s in (each, *each.inside()) if not (base.children or s.children)]
        found = same or [s for s in near if type(s.node) is type(base.node) and likeness(base, s) >= _A_COPY]
        is_alone = sum(shape(s.node) == shape(base.node) and s.name == base.name for s in base.file.everything()) == 1
        return found[0] if len(found) == 1 and is_alone else None

    def _carry_into(self, added: Sequence[Statement], base: Statement, theirs: Statement) -> None:
        """The patch has moved or wrapped what upstream changed, so upstream's change is made in the patch's copy."""
        if shape(base.node) == shape(theirs.node):
            return
        if (copy := self._copy_of(base, added)) and shape(copy.node) != shape(base.node):
            ExpressionMerge(self.patch, theirs.file, self.notes).fields(base.node, copy.node, theirs.node)
            return
        if copy:
            self.patch.put_lines(copy.line, copy.end, theirs.text(copy.indent, theirs.line))
            vars(copy.node).update(ast.iter_fields(theirs.node))
            return
        if not base.children or header_shape(base.node) != header_shape(theirs.node):
            raise CannotMerge
        for field, block in base.children.items():
            if len(block) != len(theirs.children[field]):
                raise CannotMerge
            for old, new in zip(block, theirs.children[field], strict=True):
                self._carry_into(added, old, new)

    def _replace(self, hunk: _Hunk, theirs: Sequence[Statement]) -> None:
        removed = [each for each in hunk.removed if each in self._homes or not isinstance(each.node, IMPORTS)]
        homes = list(filter(None, map(self._home, removed)))
        if len(homes) < len(removed) or any(a.next is not b for a, b in pairwise(homes)):
            raise CannotMerge
        if not homes:
            self._declare(hunk, theirs)
            return
        for old, new in zip(removed, homes, strict=True):
            self._carry_into(hunk.added, old, new)
        self._note(removed[0], homes[0])
        self._put(
            homes, self._new_among(hunk.added, [s for s in _siblings(homes[0]) if s not in homes]), with_comments=True
        )

    def _new_among(self, added: Sequence[Statement], theirs: Sequence[Statement]) -> list[Statement]:
        """Less the declarations that upstream has too."""
        taken = {name: value for s in theirs if _is_a_declaration(s) for name, value in bound_names(s.node).items()}
        fresh = []
        for statement in added:
            names = bound_names(statement.node) if _is_a_declaration(statement) else {}
            if any(taken.get(name, value) != value for name, value in names.items()):
                raise CannotMerge
            if not (names and names.keys() <= taken.keys()):
                fresh.append(statement)
        return fresh

    def _declare(self, hunk: _Hunk, theirs: Sequence[Statement]) -> None:
        """After what upstream added there, or beside the nearest statement that is left."""
        added = hunk.added
        if not theirs:
            self._require_used({name for s in added if isinstance(s.node, IMPORTS) for name in bound_names(s.node)})
            added = [each for each in added if not isinstance(each.node, IMPORTS)]
        if not added:
            return
        before = self._nearest(hunk.previous, "previous", theirs)
        after = self._nearest(hunk.next, "next", theirs)
        while before and (later := before.next) and later not in self._homes.values() and _are_alike(later, added[0]):
            before = later
        if before and after and not _are_alike(before, added[0]) and _are_alike(after, added[0]):
            before = None
        if (beside := before or after) is None:
            raise CannotMerge
        if beside.file is not self.upstream:
            self.moves.append(
                f"what the patch adds to {self.upstream.path} goes with its neighbour to {beside.file.path}"
            )
        self._add(self._new_among(added, _siblings(beside)), before, after)

    def _nearest(self, statement: Statement | None, way: str, theirs: Sequence[Statement]) -> Statement | None:
        if not theirs:  # its block is gone, so it can only go where its neighbour went
            return self._home(statement) if statement and isinstance(statement.node, DEFINITIONS) else None
        while statement and self._homes.get(statement) not in theirs:
            statement = getattr(statement, way)
        return statement and self._homes[statement]

    def _follow_the_row(self, added: Sequence[Statement], last: Statement | None) -> None:
        row = [(old, self._homes[old]) for old in (last, last and last.previous) if old and old in self._homes]
        for each in added if row else ():
            if found := like_its_siblings(each.node, [(old.node, new.node) for old, new in row], row[0][1].file):
                self.patch.edits.append((*self.patch.span(each.node), found[0]))
                vars(each.node).update(ast.iter_fields(found[1]))
                self.notes.append(rewritten(found[0]))

    def _counterpart(self, neighbour: Statement | None) -> Statement | None:
        """Upstream must still have it."""
        if neighbour is None:
            return None
        found = self._home(neighbour)
        if found is None:
            raise CannotMerge
        return found

    def _insert(self, hunk: _Hunk, theirs: Sequence[Statement]) -> None:
        """Only between the same two statements as before."""
        before = self._counterpart(hunk.previous)
        after = self._counterpart(hunk.next)
        beside = before or after
        if beside is None:
            raise CannotMerge
        block = _siblings(beside)
        if after and after not in block:
            raise CannotMerge
        first = block.index(before) + 1 if before else 0
        end = block.index(after) if after else len(block)
        between = block[first:end]
        added = [each for each in hunk.added if shape(each.node) not in {shape(other.node) for other in between}]
        if first > end or not are_independent(added, between):
            raise CannotMerge
        if (kept := hunk.previous or hunk.next) is not None:
            self._note(kept, beside)
        self._follow_the_row(added, hunk.previous)
        self._add(self._new_among(added, block), between[-1] if between else before, after)


def _results_of(
    merge: _TreeMerge, path: str, base: bytes, patch: bytes, notes: list[str]
) -> Mapping[str, bytes | None]:
    """The new contents of each file that the merge edited, with the imports that they need."""
    edited = {name: file for name, file in merge.finder.files.items() if file.edits}
    results = {name: file.result() for name, file in edited.items()}
    for name, file in edited.items():
        if lacks_attributes(results[name], file.data, base if name == path else None):
            raise CannotMerge
    return with_needed_names(path, base, patch, {name: file.data for name, file in edited.items()}, results, notes)


def merge_python(
    path: str, base: bytes, upstream: bytes | None, patch: bytes, others: OtherFiles
) -> tuple[dict[str, bytes | None], list[str]] | None:
    """New contents for this file and for those that its code has moved to, with notes for the reviewer."""
    try:
        old, new, own = (PythonFile(path, data) for data in (base, upstream or b"", patch))
        notes = [
            f"{path}: {note}" for step in (with_upstreams_names, with_upstreams_headers) for note in step(old, new, own)
        ]
        if notes:
            old, own = (PythonFile(path, file.edited()) for file in (old, own))
        merge = _TreeMerge(old, new, own, others)
        merge.block(old.top, new.top, own.top)
        files = _results_of(merge, path, base, patch, notes)
    except (CannotMerge, RecursionError):
        return None
    notes += [f"{path}: {note}" for note in merge.notes]
    places = ", ".join(dict.fromkeys(place or "the module" for place in merge.places))
    if places:
        notes.append(f"{path}: upstream changed the lines that the patch changes, in {places}; merged by statement")
    elif not (notes or merge.moves):
        notes.append(f"{path}: upstream changed the lines that the patch changes; merged by statement")
    return {path: upstream, **files}, [*dict.fromkeys(merge.moves), *notes]
