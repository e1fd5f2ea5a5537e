"""An entry that the patch adds to a row of like ones, all of which upstream has since changed in one way."""

import ast
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from builder.patches.merge.python_file import CannotMerge, PythonFile, Statement, parse_statements, shape

_OWN_WORDS = re.compile(r"(?<=attr=')\w+|(?<=id=')[A-Z]\w*")


def _pattern(node: Any) -> str:
    return _OWN_WORDS.sub("", shape(node))


def like_its_siblings(
    added: Any, siblings: Sequence[tuple[Any, Any]], upstream: PythonFile
) -> tuple[bytes, Any] | None:
    """Its text and node as upstream would write it; None if it can stay. `siblings` are as they were and are, nearest first."""
    like = [(old, new) for old, new in siblings[:2] if _pattern(old) == _pattern(added)]
    if not like or _pattern(like[0][1]) == _pattern(added):
        return None
    results = {}
    for old, new in like:
        words: dict[str, str] = dict(zip(*(_OWN_WORDS.findall(shape(node)) for node in (old, added)), strict=True))
        text = upstream.data[slice(*upstream.span(new))].decode(errors="replace")
        text = "".join(words.get(piece, piece) for piece in re.split(r"(\w+)", text))
        node = parse_statements(text.encode())[0]
        results[shape(node)] = text.encode(), node.value if isinstance(added, ast.expr) else node
    if len(like) < 2 or len(results) > 1:  # one example does not make a rule
        raise CannotMerge
    return results.popitem()[1]


def rewritten(text: bytes) -> str:
    return f"upstream changed its neighbours alike, so the patch now adds {' '.join(text.decode().split())}"


def _class_header(statement: Statement) -> str:
    return shape([statement.node.decorator_list, statement.node.bases, statement.node.keywords])


def with_upstreams_headers(base: PythonFile, upstream: PythonFile, patch: PythonFile) -> list[str]:
    """Edits the text of `patch`, where it adds a class of a kind that upstream now declares otherwise."""
    old, new, own = ({s.name: s for s in f.top if isinstance(s.node, ast.ClassDef)} for f in (base, upstream, patch))
    notes = []
    for added in (own[name] for name in own if name not in old and own[name].node.bases):
        like = [new[name] for name in old if name in new and _class_header(old[name]) == _class_header(added)]
        headers = Counter(map(_class_header, like))
        if len(like) < 2 or _class_header(added) in headers:
            continue
        usual, count = headers.most_common(1)[0]
        if 2 * count <= len(like):
            raise CannotMerge
        model = next(each for each in like if _class_header(each) == usual)
        text = model.text(b"", model.line, model.children["body"][0].start)
        text = text.replace(f"class {model.name}".encode(), f"class {added.name}".encode())
        patch.put_lines(added.line, added.children["body"][0].start, text)
        notes.append(rewritten(text))
    return notes
