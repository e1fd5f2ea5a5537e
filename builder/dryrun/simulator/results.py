"""The shapes that recorded functions give back, where a family of them agrees. Any other result is unknown."""

import re
from typing import Any

import torch

from .events import state
from .recorder import KNOWN, Unknown, count_unpacked, listeners

_LIKE_ITS_INPUT = re.compile(r"(?!.*quant).*(norm|hadamard|softmax|fused_moe$|mha_batch_prefill|sigmoid).*")
_RESHUFFLES = re.compile(r"(e8m0_|moe_)?shuffle_\w+|e8m0_shuffle")
_NORMALISES_TWO = re.compile(r"fused_rms_\w+_quant")
_MULTIPLIES = re.compile(r"mm|(triton_)?gemm_a\w+")
_TYPES = {
    "fp4x2": "float4_e2m1fn_x2",
    "fp8_e8m0": "float8_e8m0fnu",
    "i4x2": "int4",
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "i8": "int8",
    "u8": "uint8",
    "i32": "int32",
    "u32": "uint32",
}


def _fp8() -> torch.dtype:
    return torch.float8_e4m3fnuz if state.job["gpu"]["arch"] == "gfx942" else torch.float8_e4m3fn


def _quantised(x: Any, *_: Any, quant_dtype: Any = None, **__: Any) -> Any:
    if not isinstance(x, torch.Tensor) or not isinstance(quant_dtype, torch.dtype):
        return Unknown()
    return x.new_empty(x.shape, dtype=quant_dtype), x.new_empty((len(x), 1), dtype=torch.float32)


def _mxfp4(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rows = x.shape[:-1]
    width = x.shape[-1]
    return x.new_empty((*rows, width // 2), dtype=torch.uint8), x.new_empty((*rows, width // 32), dtype=torch.uint8)


class _Rope(Unknown):
    def __call__(self, *args: Any, **_: Any) -> Any:
        return args[1:3] if len(args) >= 3 else Unknown()


def _constant(value: Any) -> Any:
    if type(value) in (int, float, str):
        return type("constexpr", (type(value),), {"value": value})(value)
    return value


def _product(name: str, x: torch.Tensor, weight: torch.Tensor, values: list[Any]) -> torch.Tensor:
    dtype = next(
        (value for value in values if isinstance(value, torch.dtype)), x.dtype if x.itemsize == 2 else torch.bfloat16
    )
    rows = weight.shape[0] * (16 if "preshuffle" in name and weight.shape[-1] > 8 * x.shape[-1] else 1)
    return x.new_empty((*x.shape[:-1], rows), dtype=dtype)


def _answer(path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    gpu = state.job["gpu"]
    name = path.rpartition(".")[2]
    values = [*args, *kwargs.values()]
    if name in ("get_gfx", "get_gfx_runtime", "get_arch", "get_rocm_arch"):
        return gpu["arch"]
    if name in ("get_cu_num", "get_num_sms"):
        return gpu["compute_units"]
    if name in ("get_hip_quant", "get_triton_quant"):
        return _quantised
    if name == "get_fp8_e4m3_dtype":
        return _fp8()
    if name == "get_rope":
        return _Rope()
    if name == "constexpr" and args:
        return _constant(args[0])
    if not values or not isinstance(first := values[0], torch.Tensor):
        return None
    if _RESHUFFLES.fullmatch(name):
        shuffled = torch.empty_like(first)
        shuffled.is_shuffled = "weight" in name
        return shuffled
    if name == "flash_attn_varlen_func" and count_unpacked() is None and isinstance(values[2], torch.Tensor):
        return first.new_empty((*first.shape[:-1], values[2].shape[-1]))
    if _NORMALISES_TWO.fullmatch(name) and count_unpacked() == 4:
        second = next((value for value in values[3:4] if isinstance(value, torch.Tensor)), None)
        return Unknown(), torch.empty_like(first), second if second is None else torch.empty_like(second), first
    if name == "fused_qk_rope_cat_and_cache_mla":
        q = torch.cat(values[:2], dim=-1).to(kwargs.get("q_out_dtype") or first.dtype)
        return q, Unknown(), values[3], Unknown()
    if name == "mhc_pre":
        return Unknown(), Unknown(), torch.empty_like(first[:, 0])
    if name == "mhc_fused_post_pre":
        return Unknown(), Unknown(), torch.empty_like(first), values[1]
    if name == "fused_topk":
        shape = (len(first), values[2])
        return first.new_empty(shape, dtype=torch.float32), first.new_empty(shape, dtype=torch.int32)
    if name == "fast_topk":
        return first.topk(values[1], dim=-1)
    if name.startswith("batched_gemm") and isinstance(weight := kwargs.get("WQ"), torch.Tensor):
        batch, tokens = first.shape[1::-1] if kwargs.get("transpose_bm_in") else first.shape[:2]
        rows = (tokens, batch) if kwargs.get("transpose_bm") else (batch, tokens)
        return first.new_empty((*rows, weight.shape[1]), dtype=torch.bfloat16)
    if name in ("dynamic_mxfp4_quant", "per_1x32_f4_quant_hip"):
        return _mxfp4(first)
    if _MULTIPLIES.fullmatch(name) and isinstance(values[1], torch.Tensor):
        return _product(name, first, values[1], values)
    if _LIKE_ITS_INPUT.fullmatch(name) and count_unpacked() is None:
        return torch.empty_like(first)
    return None


def install() -> None:
    for name, dtype in _TYPES.items():
        KNOWN[f"aiter.dtypes.{name}"] = KNOWN[f"aiter.utility.dtypes.{name}"] = getattr(torch, dtype)
    for path in ("aiter.dtypes.fp8", "aiter.utility.dtypes.fp8", "aiter.ops.triton.utils.types.e4m3_dtype"):
        KNOWN[path] = _fp8()
    listeners.append(_answer)
