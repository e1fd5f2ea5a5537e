"""The GPUs that a recipe can name.

The figures are those of "AMD GPU specifications" in ROCm's documentation. That does not list MI308X: its compute units
are those of aiter's tables for it, and its memory is as its users report.
"""

from typing import NamedTuple

from builder.support.errors import BadInput

GIB = 1 << 30


class GpuModel(NamedTuple):
    model: str
    architecture: str
    compute_units: int
    memory: int

    @property
    def has_fp4(self) -> bool:
        return self.architecture == "gfx950"

    @property
    def lds(self) -> int:
        """Bytes of local data share that one workgroup can have."""
        return (160 if self.architecture == "gfx950" else 64) << 10


_MODELS = (
    GpuModel("MI300X", "gfx942", 304, 192 * GIB),
    GpuModel("MI308X", "gfx942", 80, 192 * GIB),
    GpuModel("MI325X", "gfx942", 304, 256 * GIB),
    GpuModel("MI350X", "gfx950", 256, 288 * GIB),
    GpuModel("MI355X", "gfx950", 256, 288 * GIB),
)
GPU_MODELS = {gpu.model.lower(): gpu for gpu in _MODELS}
# What an architecture stands for where no model is named.
GPU_MODELS |= {"gfx942": GPU_MODELS["mi300x"], "gfx950": GPU_MODELS["mi355x"]}
COMPUTE_UNITS = {name: gpu.compute_units for name, gpu in GPU_MODELS.items() if name == gpu.architecture}


def gpu_named(name: str, where: str) -> GpuModel:
    """No near name is suggested, since that may be of another architecture."""
    if name.lower() not in GPU_MODELS:
        raise BadInput(
            f"{where} is {name!r}, which is no GPU that dayzero knows", hint=f"use one of {', '.join(GPU_MODELS)}"
        )
    return GPU_MODELS[name.lower()]
