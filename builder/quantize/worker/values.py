"""The numbers that stored tensors stand for."""

import math
from typing import Any

import torch
from quark.torch.utils.pack import create_pack_method

_ELEMENTS_AT_ONCE = 1 << 22
_MX_BLOCK = 32


def from_fp8(weight: Any, scale: Any, block: list[int] | None) -> Any:
    """Quark does this only on a GPU. The plan has checked the scale's shape."""
    scale = scale.float()
    if block and scale.ndim == weight.ndim:
        rows, columns = weight.shape[-2:]
        scale = scale.repeat_interleave(block[0], -2)[..., :rows, :].repeat_interleave(block[1], -1)[..., :columns]
    elif scale.ndim == 1:
        scale = scale[:, None]
    return weight.float().mul_(scale)


def _decoded(stored: Any, scale: Any, element: str) -> Any:
    if element.startswith("fp8"):
        return stored.float() * scale[:, None]
    values = create_pack_method(qscheme="per_group", dtype=element).unpack(stored, False)
    return values * torch.exp2(scale.float() - 127).repeat_interleave(_MX_BLOCK, -1)


def error_of(original: Any, stored: Any, scale: Any, element: str) -> dict[str, float]:
    """The norm of the difference over the original's, and the largest difference."""
    lost = whole = largest = 0.0
    step = max(_ELEMENTS_AT_ONCE // original.shape[-1], 1)
    for start in range(0, len(original), step):
        rows = slice(start, start + step)
        exact = original[rows].float()
        difference = _decoded(stored[rows], scale[rows], element) - exact
        lost += difference.double().square().sum().item()
        whole += exact.double().square().sum().item()
        largest = max(largest, difference.abs().max().item())
    # Rounded, since the order of a sum depends on the count of threads.
    return {"error": float(f"{math.sqrt(lost / whole) if whole else 0:.6g}"), "max_error": float(f"{largest:.6g}")}
