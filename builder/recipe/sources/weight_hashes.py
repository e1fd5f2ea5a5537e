"""Hashing the files of a model's folder. It also runs by itself, on a node, with Python 3.10 and nothing else."""

import hashlib
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

WEIGHTS = re.compile(r".*\.(safetensors|bin|gguf)")
_OTHERS_THAT_A_SERVER_READS = re.compile(
    r"(.*_)?config\.json|.*\.(index\.json|py|jinja|model|tiktoken)|merges\.txt"
    r"|(tokenizer|vocab|chat_template|special_tokens_map|added_tokens)\.json"
)
_LARGEST_IN_GIT = 64 << 20  # the hub names a larger file by its SHA-256
_READERS = 8
REQUEST = "known.json"
ANSWER = "hashes.json"


class FileHash(TypedDict):
    stamp: list[int]  # it changes whenever the file does
    sha256: str
    git_id: str | None


class FolderHashes(TypedDict):
    files: dict[str, FileHash]
    missing: list[str]  # the shards that its index names and that it lacks


def _hash(file: Path, known: FileHash | None) -> FileHash:
    status = file.stat()
    stamp = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    if known and known["stamp"] == stamp:
        return known
    sha256 = hashlib.sha256()
    git_id = hashlib.sha1(b"blob %d\0" % status.st_size) if status.st_size <= _LARGEST_IN_GIT else None
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 22):
            sha256.update(chunk)
            if git_id:
                git_id.update(chunk)
    return {"stamp": stamp, "sha256": sha256.hexdigest(), "git_id": git_id.hexdigest() if git_id else None}


def _missing_shards(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return []
    try:
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        return sorted(name for name in shards if not (folder / name).is_file())
    except (ValueError, LookupError, TypeError, AttributeError):
        return [f"a sound {index.name}"]


def hash_folder(folder: Path, known: dict[str, FileHash]) -> FolderHashes:
    """`known` is from an earlier call, and spares the files that have not changed since."""
    names = sorted(file.name for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
    names = [name for name in names if WEIGHTS.fullmatch(name) or _OTHERS_THAT_A_SERVER_READS.fullmatch(name)]
    with ThreadPoolExecutor(_READERS) as pool:
        hashes = pool.map(lambda name: _hash(folder / name, known.get(name)), names)
        return {"files": dict(zip(names, hashes, strict=True)), "missing": _missing_shards(folder)}


if __name__ == "__main__":
    Path(ANSWER).write_text(json.dumps(hash_folder(Path(sys.argv[1]), json.loads(Path(REQUEST).read_bytes()))))
