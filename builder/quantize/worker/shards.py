"""One shard at a time through Quark. A shard counts as done once its receipt is written."""

import glob
import hashlib
import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from quark.torch import LLMTemplate, ModelQuantizer
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from .values import error_of, from_fp8

Job = Mapping[str, Any]
_PIECE_BYTES = 256 << 20


def _converters(job: Job) -> Any:
    return getattr(LLMTemplate.get(job["template"]), "f2f_weight_converters", None) if job.get("template") else None


def run_quark(file: Path, folder: Path, job: Job, exclude: list[str]) -> Path:
    """Quark takes a whole checkpoint and empties its output first, so it gets one that is only this file."""
    (source := folder / "in").mkdir(parents=True)
    (source / "config.json").write_text(json.dumps({"dtype": job["dtype"]}))
    (source / file.name).symlink_to(file.absolute())
    config = LLMTemplate("any").get_config(scheme=job["scheme"], exclude_layers=list(map(glob.escape, exclude)))
    options = {"weight_converters": converters} if (converters := _converters(job)) else {}
    ModelQuantizer(config).direct_quantize_checkpoint(str(source), str(folder / "out"), device=job["device"], **options)
    return folder / "out" / file.name


def _tensor(file: Path, name: str) -> Any:
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(name)


def _plain_pieces(source: Path, shard: Job, job: Job, scratch: Path) -> Iterator[Path]:
    """An FP8 shard is four times as large in float32, so it goes in pieces."""
    file = source / shard["file"]
    piece = {}
    size = 0
    if not shard["is_fp8"]:
        yield file
        return
    for place, name in enumerate(shard["inputs"], 1):
        piece[name] = _tensor(file, name)
        if scale := shard["scales"].get(name):
            piece[name] = from_fp8(piece[name], _tensor(source / scale[0], scale[1]), job["block"])
            if name not in shard["origins"].values():
                piece[name] = piece[name].to(getattr(torch, job["dtype"]))
        size += piece[name].nbytes
        if size >= _PIECE_BYTES or place == len(shard["inputs"]):
            save_file(piece, scratch / "piece.safetensors")
            piece = {}
            size = 0
            yield scratch / "piece.safetensors"


def _originals(file: Path, name: str, job: Job) -> dict[str, Any]:
    tensor = _tensor(file, name)
    for converter in _converters(job) or ():
        if name.endswith(ending := converter.source_patterns[0]):
            parts = {ending: [tensor]}
            for operation in converter.operations:
                parts = operation.convert(parts, [ending], converter.target_patterns)
            return {name.removesuffix(ending) + part: value for part, value in parts.items()}
    return {name: tensor}


def _errors(plain: Path, made: Path, shard: Job, job: Job) -> Iterator[dict[str, Any]]:
    with safe_open(plain, "pt") as inputs, safe_open(made, "pt") as outputs:
        for origin in sorted({*inputs.keys()} & {*shard["origins"].values()}):
            for name, original in _originals(plain, origin, job).items():
                if name in shard["origins"]:
                    stored = outputs.get_tensor(name)
                    scale = outputs.get_tensor(f"{name}_scale")
                    found = error_of(original, stored, scale, job["element"])
                    if not math.isfinite(found["error"]):
                        sys.exit(f"{origin} of {shard['file']} holds a value that is not a finite number")
                    yield {"tensor": name, **found}


def _require_as_planned(made: Path, shard: Job) -> None:
    with safe_open(made, "pt") as opened:
        parts = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
        found = {name: [part.get_dtype(), part.get_shape()] for name, part in parts.items()}
    for name in sorted({*found, *shard["outputs"]}):
        if found.get(name) != shard["outputs"].get(name):
            sys.exit(f"Quark wrote {name} as {found.get(name)}, and the plan has {shard['outputs'].get(name)}")


def _sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _put(file: Path, place: Path) -> None:
    file.chmod(0o644)
    if os.geteuid() == 0:  # as in a container
        os.chown(file, (owner := place.parent.stat()).st_uid, owner.st_gid)
    with file.open("rb") as stream:
        os.fsync(stream.fileno())
    file.replace(place)


def _quantize(source: Path, shard: Job, job: Job, scratch: Path) -> None:
    pieces: list[Path] = []
    errors: list[dict[str, Any]] = []
    for plain in _plain_pieces(source, shard, job, scratch):
        pieces.append(run_quark(plain, scratch / str(len(pieces)), job, shard["exclude"]))
        errors += _errors(plain, pieces[-1], shard, job)
    made = pieces[0]
    if len(pieces) > 1:
        save_file(
            {name: value for piece in pieces for name, value in load_file(piece).items()}, made := scratch / "all"
        )
    _require_as_planned(made, shard)
    hashes = {"sha256": _sha256(made), "source_sha256": _sha256(source / shard["file"])}
    (receipt := scratch / "receipt").write_text(json.dumps({**hashes, "errors": errors}))
    _put(made, Path(job["checkpoint"], shard["file"]))
    _put(receipt, Path(shard["receipt"]))


def quantize_all(job: Job) -> None:
    for shard in job["shards"]:
        scratch = Path(tempfile.mkdtemp(dir=job["scratch"]))
        try:
            _quantize(Path(sys.argv[2]), shard, job, scratch)
        finally:
            shutil.rmtree(scratch)
