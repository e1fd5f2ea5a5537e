"""A model's config.json and tensor list, from a file, a folder or the Hugging Face hub. No weight is read."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from builder.recipe.sources.hub import is_hub_id, read_from_hub
from builder.support.context import Context
from builder.support.errors import BadInput, NotFound, Unavailable
from builder.support.files import MB, content_key, decode_text, parse_json_object, read_limited

MAX_CONFIG_SIZE = 32 * MB
MAX_INDEX_SIZE = 256 * MB
MAX_LAYERS = 1000
INDEX = "model.safetensors.index.json"
_HINT = "name a model's config.json, its folder, or its Hugging Face id"


@dataclass(frozen=True)
class Checkpoint:
    name: str  # what sglang's --model-path would be
    file: str
    text: str
    config: Mapping[str, Any]
    tensors: Mapping[str, str] | None  # each name with its stored type, empty where only the index was read
    hub_id: str | None = None  # with its @REVISION, if one was given

    @property
    def revision(self) -> str | None:
        return (self.hub_id or "").partition("@")[2] or None

    @property
    def architecture(self) -> str:
        return str(self.config["architectures"][0])

    @property
    def language(self) -> Mapping[str, Any]:
        nested: dict[str, Any] = next(
            (
                self.config[key]
                for key in ("text_config", "llm_config", "language_config")
                if isinstance(self.config.get(key), dict)
            ),
            {},
        )
        return {**self.config, **nested}

    @property
    def quantization(self) -> Mapping[str, Any]:
        return self.config.get("quantization_config") or self.language.get("quantization_config") or {}

    def number(self, *names: str) -> int | None:
        for name in names:
            if (value := self.language.get(name)) is not None:
                if type(value) is not int or value < 0:
                    raise BadInput(
                        f"{self.file}:{self.line_of(name)}: {name} is {value!r}", hint="it must be a whole number"
                    )
                return value
        return None

    @property
    def has_mtp(self) -> bool:
        return bool(self.number("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers"))

    def line_of(self, value: str) -> int:
        return self.text.count("\n", 0, max(self.text.find(json.dumps(value)), 0)) + 1


def header_of(file: Path) -> dict[str, Any]:
    """Each tensor's entry in a safetensors file."""
    with file.open("rb") as stream:
        start = stream.read(8)
        if start == b"version ":  # a git-lfs pointer: the weights were not pulled
            return {}
        if (size := int.from_bytes(start, "little")) > MAX_INDEX_SIZE:
            raise BadInput(f"{file} is not a safetensors file", hint="download it again, or move it away")
        header = parse_json_object(stream.read(size), f"the header of {file}", "download it again, or move it away")
    return {name: entry for name, entry in header.items() if isinstance(entry, dict) and "dtype" in entry}


def headers_in(folder: Path) -> dict[str, Any]:
    return {name: entry for file in sorted(folder.glob("*.safetensors")) for name, entry in header_of(file).items()}


def weights_key(folder: Path) -> str:
    """It changes when a file of weights does. Their headers list a hundred thousand tensors, which is slow to read."""
    files = [file for file in sorted(folder.glob("*.safetensors*")) if file.is_file()]
    return content_key([(str(file.absolute()), (at := file.stat()).st_size, at.st_ctime_ns) for file in files])


def _tensors_in(folder: Path, context: Context) -> dict[str, str] | None:
    if (known := context.cache.recall("tensors", key := weights_key(folder))) is not None:
        return dict(zip(known[0].split("\0"), known[1].split("\0"), strict=True))
    tensors: dict[str, str] = {}
    if (folder / INDEX).is_file():
        tensors = _indexed(read_limited(folder / INDEX, MAX_INDEX_SIZE), folder / INDEX)
    tensors |= {name: str(entry["dtype"]) for name, entry in headers_in(folder).items()}
    if tensors and "\0" not in "".join([*tensors, *tensors.values()]):
        context.cache.remember("tensors", key, ["\0".join(tensors), "\0".join(tensors.values())])
    return tensors or None


def _indexed(data: bytes, name: object) -> dict[str, str]:
    return dict.fromkeys(parse_json_object(data, name, "download it again").get("weight_map") or (), "")


def load_checkpoint(model: str, context: Context) -> Checkpoint:
    path = Path(model).expanduser()
    hub_id = None
    if os.path.exists(path):
        file = path / "config.json" if path.is_dir() else path
        name = os.path.abspath(file.parent)
        label = str(file)
        data = read_limited(file, MAX_CONFIG_SIZE)
        tensors = _tensors_in(file.parent, context) if file.name == "config.json" else None
    elif is_hub_id(model):
        name = model.partition("@")[0]
        label = f"{model}/config.json"
        hub_id = model
        try:
            data = read_from_hub(model, "config.json", MAX_CONFIG_SIZE, context)
        except Unavailable as error:
            raise Unavailable(
                f"cannot get {label}", details=[error.message], hint="check the id; a gated model needs HF_TOKEN"
            ) from error
        try:
            tensors = _indexed(read_from_hub(model, INDEX, MAX_INDEX_SIZE, context), f"{model}/{INDEX}")
        except Unavailable as error:
            if not isinstance(error, NotFound):
                context.progress.say(f"warning: the tensor index was not read: {error.message}")
            tensors = None
    else:
        raise BadInput(f"there is no model at {model}", hint=_HINT)
    config = parse_json_object(data, label, _HINT)
    architectures = config.get("architectures")
    if not (isinstance(architectures, list) and architectures and str(architectures[0]).isidentifier()):
        raise BadInput(f'{label} names no class under "architectures"', hint=_HINT)
    checkpoint = Checkpoint(name, label, decode_text(data), config, tensors, hub_id)
    if not isinstance(checkpoint.quantization, dict):
        raise BadInput(f"{label}: quantization_config is not an object", hint=_HINT)
    if (checkpoint.number("num_hidden_layers") or 0) > MAX_LAYERS:
        raise BadInput(f"{label} has over {MAX_LAYERS} layers", hint=_HINT)
    return checkpoint
