"""The folder that stands for a model in a dry run: its small files, and its tensors' shapes. No weight is read."""

import copy
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from builder.proofs.quark import completed_quark
from builder.recipe.sources.checkpoint import (
    INDEX,
    MAX_CONFIG_SIZE,
    MAX_INDEX_SIZE,
    Checkpoint,
    headers_in,
    weights_key,
)
from builder.recipe.sources.hub import read_from_hub, read_headers
from builder.support.context import Context
from builder.support.errors import BadInput, NotFound, Unavailable
from builder.support.files import content_key, parse_json_object, read_limited, sha256

Shapes = Mapping[str, tuple[str, list[int]]]

_SETTINGS = ("generation_config.json", "hf_quant_config.json")
_TOKENIZER = ("tokenizer_config.json", "chat_template.jinja", "tokenizer.json")
_EXPERT = re.compile(r"\bexperts\.(\d+)\.")
_LOADED_EXPERTS = 2  # of each layer: the rest are loaded alike, and there are a hundred thousand


@dataclass(frozen=True)
class ModelFiles:
    checkpoint: Checkpoint
    files: Mapping[str, bytes]
    tensors: Shapes | None
    why_no_tensors: str = ""
    has_untrusted_code: bool = False
    _digest: list[str] = field(default_factory=list, compare=False, init=False)

    @property
    def identity(self) -> str:
        if not self._digest:
            self._digest.append(content_key({name: sha256(data) for name, data in self.files.items()}, self.tensors))
        return self._digest[0]

    @property
    def folder_name(self) -> str:
        """sglang takes a few decisions by the model's name."""
        return re.sub(r"[^\w.-]|^\.", "_", self.checkpoint.name.rpartition("/")[2]) or "model"

    def without_tensors(self) -> "ModelFiles":
        return replace(self, tensors=None)

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        for name, data in self.files.items():
            (folder / name).write_bytes(data)
        if self.tensors:  # sglang looks into the header for the types of some weights
            entries = {name: {"dtype": dtype, "shape": shape} for name, (dtype, shape) in self.tensors.items()}
            header = json.dumps(entries).encode()
            (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
            (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(entries, "model.safetensors")}))


def _reader(checkpoint: Checkpoint, context: Context) -> Callable[[str], bytes | None]:
    def read(name: str) -> bytes | None:
        if checkpoint.hub_id:
            try:
                return read_from_hub(checkpoint.hub_id, name, MAX_CONFIG_SIZE, context)
            except Unavailable as error:
                if not isinstance(error, NotFound) and not context.offline:
                    context.progress.say(f"warning: {name} was not read: {error.message}")
                return None
        file = Path(checkpoint.file).with_name(name)
        is_beside = Path(checkpoint.file).name == "config.json" and file.is_file()
        return read_limited(file, MAX_CONFIG_SIZE) if is_beside else None

    return read


def _take_code_out(config: dict[str, Any]) -> list[str]:
    """Returns the modules that the config's own classes are in."""
    classes = [name for key, name in (config.pop("auto_map", None) or {}).items() if key == "AutoConfig"]
    modules = [str(name).rpartition(".")[0] for name in classes]
    return modules + [module for part in config.values() if isinstance(part, dict) for module in _take_code_out(part)]


def _code(modules: list[str], read: Callable[[str], bytes | None]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    while modules:
        name = f"{modules.pop()}.py"
        if name not in files and re.fullmatch(r"\w+\.py", name) and (source := read(name)) is not None:
            files[name] = source
            modules += [module.decode() for module in re.findall(rb"^\s*from \.(\w+) import", source, re.MULTILINE)]
    return files


def _hub_shapes(checkpoint: Checkpoint, hub_id: str, context: Context) -> Shapes:
    index = read_from_hub(hub_id, INDEX, MAX_INDEX_SIZE, context) if checkpoint.tensors else b"{}"
    key = content_key(hub_id, checkpoint.text, sha256(index))
    if (known := context.cache.recall("headers", key)) is None:
        shards = (parse_json_object(index, INDEX, "download it again").get("weight_map") or {}).values()
        known = _thinned(read_headers(hub_id, sorted(set(shards)) or ["model.safetensors"], context))
        context.cache.remember("headers", key, known)
    return {name: (dtype, shape) for name, (dtype, shape) in sorted(known.items())}


def _folder_shapes(checkpoint: Checkpoint, context: Context) -> Shapes:
    folder = Path(checkpoint.file).parent
    if checkpoint.tensors and (known := context.cache.recall("headers", weights_key(folder))):
        return {name: (dtype, shape) for name, (dtype, shape) in sorted(known.items())}
    entries = headers_in(folder) if checkpoint.tensors else {}
    if not entries or len(entries) < len(checkpoint.tensors or ()):
        raise Unavailable(f"{'not all' if entries else 'no'} safetensors files are beside {checkpoint.file}")
    for name, entry in entries.items():
        if not isinstance(entry.get("shape"), list) or not all(type(size) is int for size in entry["shape"]):
            raise BadInput(f"the safetensors header of {name} in {folder} has no shape", hint="download it again")
    shapes = _thinned({name: (entry["dtype"], entry["shape"]) for name, entry in sorted(entries.items())})
    context.cache.remember("headers", weights_key(folder), shapes)
    return shapes


def _thinned(shapes: Shapes) -> Shapes:
    experts = {name: _EXPERT.search(name) for name in shapes}
    return {name: shapes[name] for name, expert in experts.items() if not expert or int(expert[1]) < _LOADED_EXPERTS}


def with_contents(model: ModelFiles, quantization: Mapping[str, Any], tensors: Shapes) -> ModelFiles:
    """The model as it would be with this quantization_config and these tensors."""

    def changed(config: Mapping[str, Any]) -> dict[str, Any]:
        nested = {key: part for key, part in config.items() if isinstance(part, dict) and "quantization_config" in part}
        parts = {key: {k: v for k, v in part.items() if k != "quantization_config"} for key, part in nested.items()}
        return {**config, **parts, "quantization_config": {**quantization, "exclude": sorted(quantization["exclude"])}}

    types = {name: dtype for name, (dtype, _) in tensors.items()}
    checkpoint = replace(model.checkpoint, config=changed(model.checkpoint.config), tensors=types)
    config = completed_quark(changed(json.loads(model.files["config.json"])))
    files = {name: data for name, data in model.files.items() if name != "hf_quant_config.json"}
    files["config.json"] = json.dumps(config).encode()
    return ModelFiles(checkpoint, files, _thinned(dict(sorted(tensors.items()))), "", model.has_untrusted_code)


def model_files(
    checkpoint: Checkpoint, context: Context, *, trust_remote_code: bool = False, with_tokenizer: bool = False
) -> ModelFiles:
    read = _reader(checkpoint, context)
    config = completed_quark(checkpoint.config)
    without_code = copy.deepcopy(config)
    modules = _take_code_out(without_code)
    code = _code(list(modules), read) if trust_remote_code else {}
    names = (*_SETTINGS, *(_TOKENIZER if with_tokenizer else ()))
    files = {name: data for name in names if (data := read(name)) is not None}
    if "tokenizer_config.json" in files and not trust_remote_code:
        settings = parse_json_object(files["tokenizer_config.json"], "tokenizer_config.json", "download it again")
        files["tokenizer_config.json"] = json.dumps({**settings, "auto_map": None}).encode()
    files |= {**code, "config.json": json.dumps(config if code else without_code).encode()}
    has_untrusted_code = bool(modules) and not code
    try:
        if checkpoint.hub_id:
            shapes = _hub_shapes(checkpoint, checkpoint.hub_id, context)
        else:
            shapes = _folder_shapes(checkpoint, context)
    except Unavailable as error:
        return ModelFiles(checkpoint, files, None, error.message, has_untrusted_code)
    return ModelFiles(checkpoint, files, shapes, "", has_untrusted_code)
