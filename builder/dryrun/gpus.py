"""The simulated GPUs, and the environment that upstream's ROCm image gives a server."""

from typing import NamedTuple

GIB = 1 << 30
GPUS_IN_A_NODE = 8


class GpuModel(NamedTuple):
    model: str
    memory: int
    has_fp4: bool
    lds: int  # bytes of local data share that one workgroup can have


GPU_MODELS = {
    "gfx950": GpuModel("MI355X", 288 * GIB, True, 160 << 10),
    "gfx942": GpuModel("MI300X", 192 * GIB, False, 64 << 10),
}
# From upstream's docker/rocm.Dockerfile, as in dockerfiles/source.Dockerfile.
IMAGE_ENV = {
    "ROCM_QUICK_REDUCE_QUANTIZATION": "INT8",
    "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
    "SGLANG_DISABLE_CUDNN_CHECK": "1",
    "SGLANG_INT4_WEIGHT": "0",
    "SGLANG_MOE_PADDING": "1",
    "SGLANG_ROCM_DISABLE_LINEARQUANT": "0",
    "SGLANG_ROCM_FUSED_DECODE_MLA": "1",
    "SGLANG_SET_CPU_AFFINITY": "1",
    "SGLANG_USE_AITER": "1",
    "SGLANG_USE_ROCM700A": "1",
}
