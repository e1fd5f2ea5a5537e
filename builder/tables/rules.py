"""The rules of aiter's table lookup, which change between commits, read from its fused_moe.py."""

import ast
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from builder.support import process
from builder.support.context import Context
from builder.support.files import sha256

_LAST_POWER_OF_TWO = 32768
_ROUNDING = ("nextPow2", "get_padded_M", "_PADDED_M_TIERS")


def round_up(tokens: int, buckets: Sequence[int]) -> int:
    """Small batches round up; from the first tier on, a batch takes the largest tier that it reaches."""
    if tokens >= _LAST_POWER_OF_TWO:
        return max(bucket for bucket in buckets if bucket <= tokens)
    return next((bucket for bucket in buckets if bucket >= tokens), buckets[-1])


@dataclass(frozen=True)
class LookupRules:
    buckets: tuple[int, ...]
    any_activation: bool  # a miss is tried again with any act_type
    tiers_fall_back: bool  # a tier above 32768 borrows the row of the one below
    ep_lowers_topk: bool
    finds_tagged: bool = False  # only the tag of its fallback rows hides a row

    def bucket(self, tokens: int) -> int:
        return round_up(tokens, self.buckets)

    def tried_for(self, bucket: int) -> list[int]:
        lower = [tier for tier in self.buckets[::-1] if _LAST_POWER_OF_TWO <= tier < bucket]
        return [bucket, *(lower if self.tiers_fall_back else [])]

    def needs_own_row(self, bucket: int) -> bool:
        return len(self.tried_for(bucket)) == 1


JUNE_2026_RULES = LookupRules((*(1 << power for power in range(16)), 131072), True, True, True)


def _buckets(source: bytes, context: Context) -> list[int] | None:
    """Run aiter's own rounding function on each side of every power of two."""
    if (known := context.cache.recall("buckets", sha256(source))) is not None:
        return list(known)
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError):
        return None
    named = [node for node in body if re.match(rf"(@.*\n)*(def )?({'|'.join(_ROUNDING)})\b", ast.unparse(node))]
    report = "print(sorted({get_padded_M(max(2**p + d, 1)) for p in range(21) for d in (-1, 0, 1)}))"
    script = "\n".join(["import functools, os", *map(ast.unparse, named), report])
    finished = process.run([sys.executable, "-I", "-"], stdin=script.encode(), timeout=30)
    if finished.returncode != 0:
        return None
    context.cache.remember("buckets", sha256(source), buckets := json.loads(finished.stdout))
    return list(buckets)


def read_rules(source: bytes, context: Context) -> LookupRules | None:
    """None where this version is not understood."""
    buckets = _buckets(source, context) if b"def get_2stage_cfgs" in source else None
    if not buckets:
        return None
    return LookupRules(
        tuple(buckets),
        any_activation=re.search(rb"keys_disabled|ACT_TYPE_DISABLED", source) is not None,
        tiers_fall_back=b"_PADDED_M_TIERS" in source,
        ep_lowers_topk=b"topk -= int(is_ep)" in source,
        finds_tagged=b'!= "flydsl_fallback"' in source,
    )
