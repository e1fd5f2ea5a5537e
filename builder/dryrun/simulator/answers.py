"""What the recorded functions of aiter and the other GPU libraries give back. Any other result is unknown.

Where aiter's source is at hand its own code gives the result, and these serve only where that code cannot.

To add an answer, write a function that takes a `Call`, and list it in ABOUT_THE_GPU or ON_TENSORS.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import made_up
from .recorder import KNOWN, Unknown, listeners
from .state import state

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


class Call(NamedTuple):
    name: str  # of the function, without its module
    values: list[Any]  # all its arguments, in order
    kwargs: dict[str, Any]

    @property
    def first(self) -> Any:
        return self.values[0]

    def tensor_at(self, place: int) -> torch.Tensor | None:
        value = self.values[place] if place < len(self.values) else None
        return value if isinstance(value, torch.Tensor) else None


def _quantise(x: Any, *_: Any, quant_dtype: Any = None, **__: Any) -> Any:
    if not isinstance(x, torch.Tensor) or not isinstance(quant_dtype, torch.dtype):
        return Unknown()
    return x.new_empty(x.shape, dtype=quant_dtype), x.new_empty((len(x), 1), dtype=torch.float32)


class _Rope(Unknown):
    def __call__(self, *args: Any, **_: Any) -> Any:
        return args[1:3] if len(args) >= 3 else Unknown()


def _constant(call: Call) -> Any:
    if not call.values:
        return None
    if type(call.first) in (int, float, str):
        return type("constexpr", (type(call.first),), {"value": call.first})(call.first)
    return call.first


def _unknown(call: Call) -> Any:
    return Unknown()


def _like_its_input(call: Call) -> Any:
    return torch.empty_like(call.first)


def _shuffled(call: Call) -> Any:
    shuffled = torch.empty_like(call.first)
    shuffled.is_shuffled = "weight" in call.name
    return shuffled


def _returns_more(call: Call) -> bool:
    """Whether an attention call asks for its log-sum-exp or its probabilities too."""
    return any(value is True for name, value in call.kwargs.items() if name.startswith("return_"))


def _varlen_attention(call: Call) -> Any:
    value = call.tensor_at(2)
    if value is None or _returns_more(call):
        return Unknown()
    return call.first.new_empty((*call.first.shape[:-1], value.shape[-1]))


def _batch_prefill(call: Call) -> Any:
    return Unknown() if _returns_more(call) else _like_its_input(call)


def _norm_with_residual(call: Call) -> Any:
    """It gives the residual back too, if it gets one."""
    has_residual = call.tensor_at(3) is not None or isinstance(call.kwargs.get("res"), torch.Tensor)
    return Unknown() if has_residual else _like_its_input(call)


def _two_norms_quantised(call: Call) -> Any:
    """The quantised first input with its scale, that input and the second normalised, and the residual."""
    second = call.tensor_at(3)
    return Unknown(), torch.empty_like(call.first), None if second is None else torch.empty_like(second), call.first


def _rope_and_cache(call: Call) -> Any:
    q = torch.cat(call.values[:2], dim=-1).to(call.kwargs.get("q_out_dtype") or call.first.dtype)
    return q, Unknown(), call.values[3], Unknown()


def _fused_topk(call: Call) -> Any:
    shape = (len(call.first), call.values[2])
    return call.first.new_empty(shape, dtype=torch.float32), call.first.new_empty(shape, dtype=torch.int32)


def _batched_product(call: Call) -> Any:
    weight = call.kwargs.get("WQ")
    if not isinstance(weight, torch.Tensor):
        return Unknown()
    batch, tokens = call.first.shape[1::-1] if call.kwargs.get("transpose_bm_in") else call.first.shape[:2]
    rows = (tokens, batch) if call.kwargs.get("transpose_bm") else (batch, tokens)
    return call.first.new_empty((*rows, weight.shape[1]), dtype=torch.bfloat16)


def _mxfp4(call: Call) -> Any:
    *rows, width = call.first.shape
    packed = call.first.new_empty((*rows, width // 2), dtype=torch.uint8)
    scales = call.first.new_empty((*rows, width // 32), dtype=torch.uint8)
    return packed, scales


def _product(call: Call) -> Any:
    x = call.first
    weight = call.tensor_at(1)
    if weight is None:
        return Unknown()
    usual = x.dtype if x.itemsize == 2 else torch.bfloat16
    dtype = next((value for value in call.values if isinstance(value, torch.dtype)), usual)
    is_folded = "preshuffle" in call.name and weight.shape[-1] > 8 * x.shape[-1]  # 16 rows of it stand in one
    return x.new_empty((*x.shape[:-1], weight.shape[0] * (16 if is_folded else 1)), dtype=dtype)


# Each key is a pattern for a function's whole name. The first that matches gives the answer.
ABOUT_THE_GPU: dict[str, Callable[[Call], Any]] = {
    r"get_(gfx|gfx_runtime|arch|rocm_arch)": lambda call: state.job["gpu"]["arch"],
    r"get_(cu_num|num_sms)": lambda call: state.job["gpu"]["compute_units"],
    r"get_(hip|triton)_quant": lambda call: _quantise,
    r"get_fp8_e4m3_dtype": lambda call: _fp8(),
    r"get_rope": lambda call: _Rope(),
    r"constexpr": _constant,
    r"const_expr": lambda call: call.first,
}
# These are asked only if the first argument is a tensor.
ON_TENSORS: dict[str, Callable[[Call], Any]] = {
    r"(e8m0_|moe_)?shuffle_\w+|e8m0_shuffle": _shuffled,
    r"flash_attn_varlen_func": _varlen_attention,
    r"mha_batch_prefill\w*": _batch_prefill,
    r"fused_rms_(mxfp4|fp8_group|fp8_per_tensor_static)_quant": _two_norms_quantised,
    r"fused_qk_rope_cat_and_cache_mla": _rope_and_cache,
    r"mhc_pre": lambda call: (Unknown(), Unknown(), torch.empty_like(call.first[:, 0])),
    r"mhc_fused_post_pre": lambda call: (Unknown(), Unknown(), torch.empty_like(call.first), call.values[1]),
    r"fused_topk": _fused_topk,
    r"fast_topk": lambda call: call.first.topk(call.values[1], dim=-1),
    r"batched_gemm\w*": _batched_product,
    r"dynamic_mxfp4_quant|per_1x32_f4_quant_hip": _mxfp4,
    r"mm|(triton_)?gemm_a\w+": _product,
    r"fused_add_rmsnorm_pad|fused_rmsnorm_add": _norm_with_residual,
    # Unlike the rest of their families, these give several tensors.
    r"\w*qk_(rms)?norm\w*|l2norm_fwd|\w*sigmoid_(gated|gating|top1)\w*": _unknown,
    r"(?!\w*quant)\w*(norm|hadamard|softmax|sigmoid|fused_moe$)\w*": _like_its_input,
}


# The shapes of the other answers are our reading of each function.
_OF_CERTAIN_SHAPE = ("mm", "fused_moe", "hadamard_transform")


def answer(path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = Call(path.rpartition(".")[2], [*args, *kwargs.values()], kwargs)
    answers = ABOUT_THE_GPU if call.tensor_at(0) is None else ABOUT_THE_GPU | ON_TENSORS
    for pattern, result_of in answers.items():
        if re.fullmatch(pattern, call.name):
            result = made_up.mark(result_of(call), made_up.VALUES)
            return result if call.name in _OF_CERTAIN_SHAPE else made_up.mark(result, made_up.SHAPE)
    return None


def install() -> None:
    for name, dtype in _TYPES.items():
        KNOWN[f"aiter.dtypes.{name}"] = KNOWN[f"aiter.utility.dtypes.{name}"] = getattr(torch, dtype)
    for path in ("aiter.dtypes.fp8", "aiter.utility.dtypes.fp8", "aiter.ops.triton.utils.types.e4m3_dtype"):
        KNOWN[path] = _fp8()
    listeners.append(answer)
