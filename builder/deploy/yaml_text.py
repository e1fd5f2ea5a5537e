"""YAML that Kubernetes and Compose read as it was meant."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

# PyYAML quotes what it would itself misread. Go's parser also takes `y`, `1e3` and `0o7` for other than text.
_SURELY_TEXT = re.compile(r"(--|/)?[A-Za-z][\w./-]+", re.ASCII)
_NO_FOLDING = 1 << 20


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    style = None
    if "\n" in text:
        style = "|"
    elif not _SURELY_TEXT.fullmatch(text):
        style = '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)


def yaml_text(comments: Sequence[str], documents: Sequence[Mapping[str, Any]]) -> str:
    """It is all ASCII, so that no character in a comment can end it."""
    header = "".join(f"# {line.encode('unicode_escape').decode()}\n" for line in comments)
    return header + yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=_NO_FOLDING)
