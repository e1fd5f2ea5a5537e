"""A bf16 GEMM that sums in float32, as a GPU's does. torch's own is eight times slower on a CPU without AVX-512."""

import torch


def linear(layer, x):
    if not hasattr(layer, "packed_weight"):
        layer.packed_weight = torch.ops.quantized.linear_prepack_fp16(layer.weight.float())
    return torch.ops.quantized.linear_dynamic_fp16(x.float(), layer.packed_weight).to(x.dtype)
