"""Merging two changes to one statement: to different arguments, entries or imported names of it."""

import ast
import re
from difflib import SequenceMatcher
from typing import Any

from builder.patches.merge.analogy import like_its_siblings, rewritten
from builder.patches.merge.python_file import CannotMerge, PythonFile, blocks_of, indented, shape

# In any other, such as a condition, two changes would be combined into what nobody wrote.
_CONTAINERS = (ast.stmt, ast.Call, ast.Await, ast.keyword, ast.Tuple, ast.List, ast.Set, ast.Dict)


def _key(item: Any) -> str:
    return item.arg if isinstance(item, ast.keyword) and item.arg else shape(item)


def _pairs(old: list[Any], new: list[Any]) -> dict[Any, Any]:
    pairs: dict[Any, Any] = {}
    matcher = SequenceMatcher(None, list(map(_key, old)), list(map(_key, new)), autojunk=False)
    for operation, a, a_end, b, b_end in matcher.get_opcodes():
        if operation == "equal" or (a_end - a == b_end - b and isinstance(old[a], ast.expr)):
            pairs |= dict(zip(old[a:a_end], new[b:b_end], strict=True))
    return pairs


def _what_it_is(node: Any) -> object:
    """If one side changes this, the other's change to the rest may no longer suit."""
    if isinstance(node, ast.Call):
        return node.func.attr if isinstance(node.func, ast.Attribute) else shape(node.func)
    return shape([getattr(node, field, None) for field in ("targets", "target", "op")])


class ExpressionMerge:
    """It edits upstream's file."""

    def __init__(self, upstream: PythonFile, patch: PythonFile, notes: list[str]) -> None:
        self._upstream = upstream
        self._patch = patch
        self._notes = notes

    def _text(self, ours: Any, beside: Any) -> bytes:
        text = self._patch.data[slice(*self._patch.span(ours))]
        first, line_end, rest = text.partition(b"\n")
        return first + line_end + indented(rest, self._patch.margin(ours), self._upstream.margin(beside))

    def _node(self, base: Any, theirs: Any, ours: Any) -> Any:
        if shape(ours) in (shape(base), shape(theirs)):
            return theirs
        if shape(theirs) == shape(base) and isinstance(ours, ast.AST):
            self._upstream.edits.append((*self._upstream.span(theirs), self._text(ours, theirs)))
            return ours
        self.fields(base, theirs, ours)
        return theirs

    def fields(self, base: Any, theirs: Any, ours: Any) -> None:
        """All but the blocks of statements."""
        is_alike = type(base) is type(theirs) is type(ours) and isinstance(base, _CONTAINERS)
        if not (is_alike and _what_it_is(base) == _what_it_is(theirs) == _what_it_is(ours)):
            raise CannotMerge
        for field in (field for field in base._fields if field not in blocks_of(base)):
            values = [getattr(node, field) for node in (base, theirs, ours)]
            if not isinstance(values[0], list):
                setattr(theirs, field, self._node(*values))
            elif shape(values[2]) not in (shape(values[0]), shape(values[1])):
                self._items(theirs, field, values[0], values[2])

    def _items(self, owner: Any, field: str, base: list[Any], ours: list[Any]) -> None:
        theirs: list[Any] = list(getattr(owner, field))
        by_position = field != "keywords" and not isinstance(owner, ast.List | ast.Set | ast.Import | ast.ImportFrom)
        if by_position and len(base) == len(theirs) == len(ours):
            setattr(owner, field, [self._node(*items) for items in zip(base, theirs, ours, strict=True)])
            return
        if not theirs or field not in ("args", "elts", "keywords", "names"):
            raise CannotMerge
        if by_position and len(base) not in (len(theirs), len(ours)):
            raise CannotMerge
        to_theirs = _pairs(base, theirs)
        to_ours = _pairs(base, ours)
        merged = self._merge_common_items(base, theirs, to_theirs, to_ours)
        self._add_our_items(merged, ours, to_theirs, to_ours, by_position)
        setattr(owner, field, [item for items in merged.values() for item in items])

    def _merge_common_items(
        self, base: list[Any], theirs: list[Any], to_theirs: dict[Any, Any], to_ours: dict[Any, Any]
    ) -> dict[Any, list[Any]]:
        """For each of upstream's items, what stands in its place."""
        merged = {item: [item] for item in theirs}
        for item in base:
            if item in to_ours and item in to_theirs:
                merged[to_theirs[item]] = [self._node(item, to_theirs[item], to_ours[item])]
            elif item in to_theirs and shape(to_theirs[item]) == shape(item):
                self._remove(to_theirs[item], theirs)
                merged[to_theirs[item]] = []
            elif item in to_theirs or (item in to_ours and shape(to_ours[item]) != shape(item)):
                raise CannotMerge
        return merged

    def _add_our_items(
        self,
        merged: dict[Any, list[Any]],
        ours: list[Any],
        to_theirs: dict[Any, Any],
        to_ours: dict[Any, Any],
        by_position: bool,
    ) -> None:
        """Each goes after upstream's counterpart of the item before it."""
        theirs = list(merged)
        counterparts = {own: to_theirs.get(item) for item, own in to_ours.items()}
        previous = None
        has_place = True
        for item in ours:
            if item in counterparts:
                has_place = bool(counterparts[item] and merged[counterparts[item]])
                if has_place:
                    previous = counterparts[item]
            elif not self._is_there(item, theirs, by_position):
                if not (has_place or isinstance(item, ast.alias)):  # upstream removed what it was added to
                    raise CannotMerge
                node = self._write_item(item, previous, theirs, to_theirs)
                if previous:
                    merged[previous].append(node)
                else:
                    merged[theirs[0]].insert(-1, node)

    def _write_item(self, item: Any, previous: Any, theirs: list[Any], to_theirs: dict[Any, Any]) -> Any:
        """If upstream rewrote all the items before it in one way, it is rewritten too. Returns its node."""
        found = None
        if isinstance(item, ast.expr):
            place = theirs.index(previous) if previous else -1
            earlier = [(old, new) for old, new in to_theirs.items() if theirs.index(new) <= place]
            found = like_its_siblings(item, earlier[::-1], self._upstream)
        if found:
            self._notes.append(rewritten(found[0]))
        text, node = found or (self._text(item, previous or theirs[0]), item)
        self._add(text, previous, theirs[0])
        return node

    def _is_there(self, item: Any, theirs: list[Any], by_position: bool) -> bool:
        same = [] if by_position else [other for other in theirs if _key(other) == _key(item)]
        if same and shape(same[0]) != shape(item):
            raise CannotMerge
        return bool(same)

    def _has_own_lines(self, item: Any) -> bool:
        lines = self._upstream.lines
        before = lines[item.lineno - 1][: item.col_offset]
        after = lines[item.end_lineno - 1][item.end_col_offset :]
        return not before.strip() and bool(re.fullmatch(rb",\s*(#.*\s*)?", after))

    def _remove(self, item: Any, items: list[Any]) -> None:
        file = self._upstream
        place = items.index(item)
        if self._has_own_lines(item):
            file.put_lines(item.lineno - 1, item.end_lineno, b"")
        elif place:
            file.edits.append((file.span(items[place - 1])[1], file.span(item)[1], b""))
        else:
            file.edits.append((file.span(item)[0], file.span(items[min(1, len(items) - 1)])[0], b""))

    def _add(self, text: bytes, after: Any, first: Any) -> None:
        file = self._upstream
        beside = after or first
        if self._has_own_lines(beside):
            line = beside.end_lineno if after else beside.lineno - 1
            file.put_lines(line, line, file.margin(beside) + text + b",\n")
        else:
            place = file.span(beside)[bool(after)]
            file.edits.append((place, place, b", " + text if after else text + b", "))
