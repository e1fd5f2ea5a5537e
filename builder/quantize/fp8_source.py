"""A source that is in FP8 already: which scale belongs to which weight."""

import math
from typing import NamedTuple

from builder.quantize.source import Source
from builder.support.errors import BadInput

_SCALE_ENDINGS = ("_scale_inv", "_scale")
_BESIDE_A_WEIGHT = ("input_scale", "activation_scale")  # of no use once activations are scaled at run time
_USE_BF16 = "start from a checkpoint in bf16 or FP8"


class Fp8Scales(NamedTuple):
    of_weights: dict[str, tuple[str, str]]  # the scale's file and name
    dropped: set[str]
    block: list[int] | None


def _fits(weight: list[int], scale: list[int], block: list[int] | None) -> bool:
    if block and len(scale) == len(weight) >= 2:
        return scale == [*weight[:-2], *(math.ceil(size / step) for size, step in zip(weight[-2:], block, strict=True))]
    return scale in ([], [1]) or (len(weight) == 2 and scale in (weight[:1], [weight[0], 1]))


def _block_size(source: Source) -> list[int] | None:
    checkpoint = source.checkpoint
    block: list[int] | None = checkpoint.quantization.get("weight_block_size")
    if block and not (isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)):
        raise BadInput(f"{checkpoint.file}: weight_block_size is {block!r}", hint="it must be two whole numbers")
    return block


def fp8_scales(source: Source) -> Fp8Scales:
    stored = {name: (file, *entry) for file, tensors in source.shards.items() for name, entry in tensors.items()}
    block = _block_size(source)
    found = Fp8Scales({}, set(), block)
    for name, (_, dtype, shape) in stored.items():
        module = name.removesuffix(".weight")
        is_matrix = len(shape) >= 2 and name.endswith(("weight", "weight_packed", "_blocks", "_proj"))
        if is_matrix and dtype not in ("BF16", "F16", "F32", "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2"):
            raise BadInput(f"{source.name} is quantised already: {name} is stored as {dtype}", hint=_USE_BF16)
        if is_matrix and dtype.startswith("F8"):
            names = (*(name + ending for ending in _SCALE_ENDINGS), f"{module}.scale")
            scale = next((each for each in names if each in stored), None)
            if scale is None or stored[scale][1] == "U8" or not _fits(shape, stored[scale][2], block):
                raise BadInput(f"{source.name}: {name} is in FP8, with no scale of a known form", hint=_USE_BF16)
            found.of_weights[name] = (stored[scale][0], scale)
            found.dropped.update({scale, *(f"{module}.{ending}" for ending in _BESIDE_A_WEIGHT)} & stored.keys())
    return found
