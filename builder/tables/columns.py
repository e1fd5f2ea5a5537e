"""The columns of a tuned table, and the one spelling of each value."""

import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal, InvalidOperation

from builder.recipe.upstreams import MOE_KEY_COLUMNS

KEY_COLUMNS = MOE_KEY_COLUMNS
# What aiter reads from a row that it has found.
RUNTIME_COLUMNS = ("block_m", "ksplit", "kernelName1", "kernelName2")
KERNEL_COLUMNS = ("kernelName1", "kernelName2")
TOKEN = KEY_COLUMNS.index("token")
ACT_TYPE = KEY_COLUMNS.index("act_type")

_ACTIVATIONS = tuple(f"ActivationType.{name}" for name in ("No", "Silu", "Gelu", "Swiglu"))
_QUANT_TYPES = tuple(
    f"QuantType.{name}" for name in ("No", "per_Tensor", "per_Token", "per_1x32", "per_1x128", "per_128x128")
)
_DTYPES = tuple(
    f"torch.{name}"
    for name in (
        *(
            "bfloat16",
            "float16",
            "float32",
            "float8_e4m3fn",
            "float8_e4m3fnuz",
            "float8_e5m2",
            "float8_e5m2fnuz",
        ),
        *("float8_e8m0fnu", "float4_e2m1fn_x2", "int4", "int8", "uint8", "int32", "uint32"),
    )
)
_TRUTH = {
    "true": "1",
    "false": "0",
    "wahr": "1",
    "falsch": "0",
    "vrai": "1",
    "faux": "0",
    "yes": "1",
    "no": "0",
}
_GROUPED = re.compile(r"[1-9]\d{0,2}([,. '\u00a0\u202f\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")

Reader = Callable[[str, bool], str]  # (cell, whether the file writes decimal commas) -> the plain spelling


def _number(text: str, decimal_comma: bool) -> Decimal:
    text = text.replace("\u2212", "-")
    grouped = _GROUPED.fullmatch(text)
    if grouped and (grouped[1] != ("," if decimal_comma else ".") or len(re.findall(r"\D", text)) > 1):
        text = text.replace(grouped[1], "")
    try:
        if "_" in text:
            raise InvalidOperation
        return Decimal(text.replace(",", "."))
    except InvalidOperation:
        raise ValueError("is not a number") from None


def _whole(text: str, decimal_comma: bool) -> str:
    if text.isascii() and text.isdigit() and len(text) < 12:
        return str(int(text))
    value = _number(text, decimal_comma)
    if not value.is_finite() or not 0 <= value < 10**12 or value != value.to_integral_value():
        raise ValueError("is not a whole number from 0 up")
    return str(int(value))


def _flag(text: str, decimal_comma: bool) -> str:
    try:
        value = _TRUTH.get(text.lower()) or _whole(text, decimal_comma)
    except ValueError:
        value = ""
    if value not in ("0", "1"):
        raise ValueError("is not 0 or 1")
    return value


def _measure(text: str, decimal_comma: bool) -> str:
    return repr(float(_number(text, decimal_comma))) if text else ""


def _error_rate(text: str, decimal_comma: bool) -> str:
    if not text:
        return ""
    # A spreadsheet that drops the percent sign leaves the fraction.
    value = _number(text[:-1].strip(), decimal_comma) if text.endswith("%") else _number(text, decimal_comma) * 100
    return f"{float(value)!r}%"


def _named(known: tuple[str, ...], *, open_ended: bool) -> Reader:
    by_folded = {name.lower(): name for name in known}
    prefix = known[0].split(".")[0]

    def read(text: str, decimal_comma: bool) -> str:
        if text.lower() in by_folded:
            return by_folded[text.lower()]
        import difflib

        nearest = difflib.get_close_matches(f"{prefix}.{text.rpartition('.')[2]}".lower(), by_folded, 1, 0.94)
        if open_ended and not nearest and re.fullmatch(rf"{prefix}\.\w+", text):
            return text  # later aiters add members
        raise ValueError(f"is not a {prefix} name" + (f"; did you mean {by_folded[nearest[0]]}?" if nearest else ""))

    return read


def _name(text: str, decimal_comma: bool) -> str:
    if not re.fullmatch(r"(\w[\w.:+-]*)?", text, re.ASCII):
        raise ValueError("holds characters that no kernel name or tag has")
    return text


def _word(text: str, decimal_comma: bool) -> str:
    return _name(text.lower() if text.lower().startswith(("flydsl_", "gfx")) else text, decimal_comma)


def _index(text: str, decimal_comma: bool) -> str:
    """A tuner writes -1 where there is no kernel, and nothing where the library has no such setting."""
    if text.lower() in ("", "nan", "none"):
        return ""
    return f"-{_whole(text[1:], decimal_comma)}" if text[0] in "-\u2212" else _whole(text, decimal_comma)


def _switch(text: str, decimal_comma: bool) -> str:
    """Off when empty. aiter takes any other number as on, and its own tables have such rows."""
    return _TRUTH.get(text.lower()) or _whole(str(_number(text or "0", decimal_comma) // 1), False)


READERS: dict[str, Reader] = {
    **dict.fromkeys(("cu_num", "token", "model_dim", "inter_dim", "expert", "topk", "block_m", "ksplit"), _whole),
    **dict.fromkeys(("use_g1u1", "doweight_stage1"), _flag),
    **dict.fromkeys(("run_1stage", "xbf16", "flat"), _switch),
    **dict.fromkeys(("us", "us1", "us2", "tflops", "bw"), _measure),
    **dict.fromkeys(("err1", "err2"), _error_rate),
    **dict.fromkeys(("dtype", "q_dtype_a", "q_dtype_w"), _named(_DTYPES, open_ended=False)),
    "act_type": _named(_ACTIVATIONS, open_ended=True),
    "q_type": _named(_QUANT_TYPES, open_ended=True),
    **dict.fromkeys(("gfx", "_tag", *KERNEL_COLUMNS), _word),
}
GEMM_READERS: dict[str, Reader] = {
    **{name: READERS[name] for name in ("gfx", "cu_num", "dtype", "q_dtype_w", "us", "tflops", "bw")},
    **dict.fromkeys(("B", "M", "N", "K"), _whole),
    **dict.fromkeys(("bias", "scaleAB", "bpreshuffle"), lambda text, comma: str(_flag(text, comma) == "1")),
    **dict.fromkeys(("kernelId", "solidx", "splitK"), _index),
    **dict.fromkeys(("err_ratio", "errRatio"), _measure),
    "outdtype": READERS["dtype"],
    "libtype": lambda text, comma: _name(text.lower(), comma),
    "kernelName": _name,
}
ZERO_BY_DEFAULT = ("run_1stage", "xbf16", "flat")


def _loose(heading: str) -> str:
    return re.sub(r"[\s_-]", "", heading.lower())


_BY_LOOSE_NAME = {_loose(name): name for name in READERS}
_GEMM_BY_LOOSE_NAME = {_loose(name): name for name in GEMM_READERS}


def column_name(heading: str) -> str:
    return _BY_LOOSE_NAME.get(_loose(heading), heading.strip())


def gemm_column_names(headings: Sequence[str]) -> list[str]:
    names = [_GEMM_BY_LOOSE_NAME.get(_loose(heading), heading.strip()) for heading in headings]
    return ["err_ratio" if name == "errRatio" and "solidx" in names else name for name in names]  # bf16's spelling


def number_in(cell: str) -> float:
    """The value of a plain measure or error rate; NaN for an empty cell."""
    return float(cell.rstrip("%")) if cell else math.nan


def key_json(key: Sequence[str]) -> dict[str, int | str]:
    return {column: int(value) if value.isdigit() else value for column, value in zip(KEY_COLUMNS, key, strict=True)}
