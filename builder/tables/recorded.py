"""What we know of particular aiter commits, for when their source is out of reach."""

import re
from typing import NamedTuple

from builder.tables.columns import KEY_COLUMNS
from builder.tables.rules import JUNE_2026_RULES, LookupRules


class RecordedAiter(NamedTuple):
    columns: tuple[str, ...]  # the header of aiter/configs/tuned_fmoe.csv
    flydsl_names: re.Pattern[str]  # the names that aiter/ops/flydsl/moe_kernels.py resolves
    rules: LookupRules = JUNE_2026_RULES


_OUT = "b?f16"
_TILE_M = "(16|32|64|128)"
_NARROW_TILE = "32x(32|64|128)x256"
_STAGE1_WIDE = f"t({_NARROW_TILE}|(64|128)x(128|256)x256)(_w[234])?(_bnt0)?"
_JUNE_2026_NAMES = (
    f"moe1_afp4_wfp4_{_OUT}_t({_NARROW_TILE}|(64|128)x(64|128)x256)(_w[234])?(_bnt0)?(_xcd4)?",
    f"moe1_afp4_wfp4_{_OUT}_t{_NARROW_TILE}_w3_kb(2|4|7|14)(_bnt0)?(_go)?(_xcd4)?",
    f"moe1_afp8_wfp4_{_OUT}_{_STAGE1_WIDE}_gui(_xcd4)?",
    f"moe1_afp16_wfp4_{_OUT}_{_STAGE1_WIDE}(_xcd4)?",
    f"moe1_abf16_wint4_{_OUT}_t{_TILE_M}x(64|128)x(128|256)(_kb(2|4|7|14))?",
    f"moe2_afp(4|8|16)_wfp4_{_OUT}_t{_TILE_M}x(128|256)x(128|256)_(atomic|reduce)(_bnt2)?(_xcd4)?(_persist)?",
    f"moe2_abf16_wint4_{_OUT}_t{_TILE_M}x128x(128|256)_atomic(_persist)?",
)

RECORDED = {
    "7d604afe5fa7efba63c0dce323b95d9daf2db112": RecordedAiter(
        (
            *KEY_COLUMNS,
            *("block_m", "ksplit", "us1", "kernelName1", "err1", "us2", "kernelName2", "err2"),
            *("us", "run_1stage", "tflops", "bw", "_tag"),
        ),
        re.compile(rf"flydsl_({'|'.join(_JUNE_2026_NAMES)})(_fp4)?(_fp8)?(_sbm\d+)?"),
    )
}
