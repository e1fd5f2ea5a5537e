"""What `bench` sends: random token ids, or stretches of real text, at exact lengths."""

import json
import random
from collections.abc import Sequence
from pathlib import Path

from builder.runners.server.client import Server
from builder.support.errors import BadInput
from builder.support.files import MB, read_utf8

_TOKEN_IDS = range(1000, 30000)  # ordinary tokens in every vocabulary
_MAX_SIZE = 256 * MB
_USED_CHARACTERS = 4_000_000
_CHARACTERS_A_CALL = 50_000
_BYTES_A_TOKEN = 5  # more than tokenizers take, so that a short text is refused before a server starts
_MORE = "give more text, or lower --input-tokens"


class RandomPrompts:
    def make(self, length: int, shared: int, count: int, rng: random.Random) -> list[list[int]]:
        """They begin with the same `shared` tokens."""
        prefix = rng.choices(_TOKEN_IDS, k=shared)
        return [prefix + rng.choices(_TOKEN_IDS, k=length - shared) for _ in range(count)]


class TextPrompts:
    def __init__(self, text: str, server: Server) -> None:
        pieces = (text[start : start + _CHARACTERS_A_CALL] for start in range(0, len(text), _CHARACTERS_A_CALL))
        self._tokens = [token for piece in pieces for token in server.tokenize(piece)]

    def make(self, length: int, shared: int, count: int, rng: random.Random) -> list[list[int]]:
        """No stretch stands twice in a prompt, which a draft would copy. Each goes on from a place of its own."""
        tokens = self._tokens
        own = length - shared
        if len(starts := range(shared, len(tokens) - own + 1)) < count:
            raise BadInput(f"the text has {len(tokens)} tokens, and this workload needs {length + count}", hint=_MORE)
        return [tokens[:shared] + tokens[start : start + own] for start in rng.sample(starts, count)]


Prompts = RandomPrompts | TextPrompts


def _strings_in(value: object) -> list[str]:
    if isinstance(value, dict):
        named = [value[key] for key in ("text", "content", "value", "prompt", "question", "answer") if key in value]
        return _strings_in(named or [item for item in value.values() if isinstance(item, list)])
    if isinstance(value, list):
        return [text for item in value for text in _strings_in(item)]
    return [value] if isinstance(value, str) else []


def _text_in(path: Path) -> str:
    text = read_utf8(path, _MAX_SIZE)
    if (suffix := path.suffix.lower()) not in (".json", ".jsonl"):
        return text
    documents: Sequence[str] = [text] if suffix == ".json" else text.split("\n")
    try:
        return "\n\n".join(_strings_in([json.loads(each) for each in documents if each.strip()]))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not in JSON: {error}", hint="name plain text .txt, and JSON Lines .jsonl") from error


def read_text(data: str | Path | None, tokens: int) -> str:
    """With no file, the language reference that comes with Python."""
    from pydoc_data.topics import topics

    text = _text_in(Path(data)) if data else "\n".join(dict.fromkeys("\n".join(topics.values()).split("\n")))
    text = text.strip().encode(errors="replace").decode()[:_USED_CHARACTERS]
    if (size := len(text.encode())) < _BYTES_A_TOKEN * tokens:
        raise BadInput(
            f"{data or 'the built-in text'} has {size} bytes of text, too few for {tokens} tokens", hint=_MORE
        )
    return text
