"""The environment that upstream's ROCm image gives a server."""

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
