"""The model that the real server serves, and a draft for it."""

import json
import struct
from pathlib import Path

from builder.recipe.sources.hub import hub_endpoint
from builder.support.files import sha256_file, write_atomic
from tests.helpers.tools import TOOLS, lacking

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT = "dayzero-tests/SmolLM2-135M-4-bit"  # made here; no hub has it
MODEL_CACHE = TOOLS / "huggingface"
_WEIGHTS_SHA256 = "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c"
_FILES = (
    *("config.json", "generation_config.json", "model.safetensors"),
    *("merges.txt", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json", "vocab.json"),
)
_GROUP = 32  # weights that share a scale


def small_model():
    """The model's snapshot folder in MODEL_CACHE, whose files are links to ../../blobs."""
    from huggingface_hub import hf_hub_download

    try:
        for name in _FILES:  # one by one, since a mirror of the hub may not list a repository's tree
            folder = Path(hf_hub_download(MODEL, name, cache_dir=MODEL_CACHE / "hub", endpoint=hub_endpoint())).parent
    except OSError as error:
        lacking(f"{MODEL} cannot be downloaded: {error}")
    assert sha256_file(folder / "model.safetensors") == _WEIGHTS_SHA256
    return folder


def _rounded_to_four_bits(bf16):
    import numpy

    weights = (numpy.frombuffer(bf16, numpy.uint16).astype(numpy.uint32) << 16).view(numpy.float32).reshape(-1, _GROUP)
    scales = numpy.abs(weights).max(axis=1, keepdims=True) / 7
    rounded = numpy.round(weights / scales) * scales
    return (rounded.view(numpy.uint32) >> 16).astype(numpy.uint16).tobytes()


def make_draft(snapshot):
    """Put the same model, with its projections rounded to four bits, into MODEL_CACHE under the name DRAFT."""
    repository = MODEL_CACHE / "hub" / f"models--{DRAFT.replace('/', '--')}"
    if (repository / "refs/main").is_file():
        return
    data = bytearray((snapshot / "model.safetensors").read_bytes())
    (header_size,) = struct.unpack_from("<Q", data)
    for name, tensor in json.loads(data[8 : 8 + header_size]).items():
        if name.endswith("_proj.weight"):
            start, end = (8 + header_size + offset for offset in tensor["data_offsets"])
            data[start:end] = _rounded_to_four_bits(data[start:end])
    for file in snapshot.iterdir():
        content = bytes(data) if file.name == "model.safetensors" else file.read_bytes()
        write_atomic(repository / "snapshots" / snapshot.name / file.name, content)
    write_atomic(repository / "refs/main", snapshot.name.encode())
