"""Python packages that belong to a GPU, and that no package index can supply for ROCm."""

import re
from collections.abc import Mapping
from dataclasses import replace

from builder.recipe.sources.base_python import Distribution

_TRITONS = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton", "amd-triton")
KERNEL_LIBRARIES = ("sglang-kernel", "sgl-kernel")
# The base has them built for ROCm, and an index has them for CUDA.
ROCM_BUILDS = re.compile("|".join(("torch(vision|audio)?", "sglang", "(amd-)?aiter", *_TRITONS, *KERNEL_LIBRARIES)))
# A ROCm image lacks these, or has builds of its own.
FOR_A_GPU = re.compile(
    r"nvidia-|nvshmem|cuda-|flashinfer|flash-attn|quack-|humming-|tokenspeed|tilelang|triton|torchao|torch-memory"
    r"|sgl(ang)?-(kernel|deep-|fa\d|flash)"
)


def as_installed(name: str, installed: Mapping[str, Distribution]) -> Distribution | None:
    """ROCm's Triton, and sglang's kernels, go by several names."""
    names = next((family for family in (_TRITONS, KERNEL_LIBRARIES) if name in family), ())
    found = next((installed[each] for each in (name, *names) if each in installed), None)
    return replace(found, name=name) if found else None
