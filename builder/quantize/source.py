"""The checkpoint to be quantised: its files and its tensors' shapes, from a folder or the hub."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from builder.dryrun.model_files import Shapes
from builder.recipe.sources import hub
from builder.recipe.sources.checkpoint import INDEX, MAX_INDEX_SIZE, Checkpoint, header_of, load_checkpoint
from builder.support.context import Context
from builder.support.errors import BadInput
from builder.support.files import parse_json_object, read_limited, stays_inside

MAX_FILES = 10_000
RECORD = "dayzero-quantize.json"
_AGAIN = "download it again"
# Weights in other forms, and what describes the old ones.
_NOT_COPIED = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|onnx|onnx_data|gguf|h5|msgpack|index\.json)|.*tfevents.*"
    rf"|readme.*\.md|hf_quant_config\.json|{re.escape(RECORD)}",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint
    name: str  # its hub id, or its folder's name
    revision: str | None
    folder: Path  # where its files are, or will be once they are downloaded
    shards: Mapping[str, Shapes]
    copied: Sequence[str]
    left_out: Sequence[str]

    def stamp_of(self, file: str) -> object:
        """It changes when the file does."""
        return self.revision or ((found := (self.folder / file).stat()).st_size, found.st_mtime_ns)

    def missing_files(self) -> list[str]:
        return [name for name in (*self.copied, *self.shards) if not (self.folder / name).is_file()]


def _files_in(folder: Path) -> list[str]:
    names: list[str] = []
    for root, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        names += [(Path(root, name).relative_to(folder)).as_posix() for name in files if Path(root, name).is_file()]
        if len(names) > MAX_FILES:
            raise BadInput(f"{folder} has over {MAX_FILES} files", hint="name the folder that holds only the model")
    return names


def _shard_names(files: Sequence[str], index: bytes | None, model: str) -> list[str]:
    """Those that sglang would load."""
    names = [name for name in files if name.endswith(".safetensors") and "/" not in name]
    if index is not None:
        listed = parse_json_object(index, f"{model}/{INDEX}", _AGAIN).get("weight_map")
        if not isinstance(listed, dict):
            raise BadInput(f"{model}/{INDEX} has no weight_map", hint=_AGAIN)
        if lacking := sorted(set(map(str, listed.values())) - set(names)):
            raise BadInput(f"{model} lacks {len(lacking)} shards of its index, such as {lacking[0]}", hint=_AGAIN)
        names = list({*listed.values(), *({"mtp.safetensors"} & set(names))})
    if not names:
        raise BadInput(f"{model} has no safetensors files", hint="name a checkpoint with its weights in that format")
    return sorted(names)


def _shapes_in(file: Path) -> Shapes:
    entries = header_of(file)
    try:
        with file.open("rb") as stream:
            size = 8 + int.from_bytes(stream.read(8), "little") + max(e["data_offsets"][1] for e in entries.values())
        shapes = {name: (str(entry["dtype"]), list(map(int, entry["shape"]))) for name, entry in entries.items()}
    except (KeyError, TypeError, ValueError, IndexError):
        raise BadInput(
            f"{file} holds no tensors that can be read", hint=f"{_AGAIN}; in git, with git lfs pull"
        ) from None
    if file.stat().st_size != size:
        raise BadInput(f"{file} has {file.stat().st_size} bytes, and its header says {size}", hint=_AGAIN)
    return shapes


def _hub_shards(pinned: str, names: Sequence[str], context: Context) -> dict[str, Shapes]:
    key = re.sub(r"\W", "-", pinned)
    if (known := context.cache.recall("shards", key)) is None:
        context.cache.remember("shards", key, known := hub.headers_by_file(pinned, names, context))
    return {file: {name: (dtype, shape) for name, (dtype, shape) in known[file].items()} for file in names}


def open_source(model: str, revision: str | None, context: Context) -> Source:
    """No weight is read. `revision` is a hub model's commit, where the lock has one."""
    if hub.is_hub_id(model):
        name = model.partition("@")[0]
        revision, files = hub.listing(f"{name}@{revision}" if revision else model, context)
        checkpoint = load_checkpoint(pinned := f"{name}@{revision}", context)
        folder = hub.snapshot_of(name, revision)
        index = hub.read_from_hub(pinned, INDEX, MAX_INDEX_SIZE, context) if INDEX in files else None
        shards = _hub_shards(pinned, _shard_names(files, index, name), context)
    else:
        checkpoint = load_checkpoint(model, context)
        revision = None
        folder = Path(os.path.realpath(checkpoint.name))
        name = Path(checkpoint.name).name
        files = _files_in(folder)
        index = read_limited(folder / INDEX, MAX_INDEX_SIZE) if INDEX in files else None
        shards = {file: _shapes_in(folder / file) for file in _shard_names(files, index, str(folder))}
    homes: dict[str, str] = {}
    for file, tensor in ((file, tensor) for file, tensors in shards.items() for tensor in tensors):
        if homes.setdefault(tensor, file) != file:
            raise BadInput(f"{model}: {tensor} is in {homes[tensor]} and in {file}", hint="move the stray file away")
    others = sorted(set(filter(stays_inside, files)) - {*shards, "config.json", INDEX})
    others = [file for file in others if not re.search(r"(^|/)\.", file)]
    copied = [file for file in others if not _NOT_COPIED.fullmatch(file)]
    return Source(checkpoint, name, revision, folder, shards, copied, [f for f in others if f not in copied])
