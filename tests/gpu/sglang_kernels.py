"""The first calls of sglang's real kernels, as a server's start makes them. Prints their times and results as JSON.

usage: python sglang_kernels.py FOLDER_THAT_HOLDS_SGLANG
"""

import hashlib
import itertools
import json
import sys
import time

import torch

sys.path.insert(0, sys.argv[1])
from sglang.jit_kernel.fused_metadata_copy import _jit_fused_metadata_copy_multi_module
from sglang.srt.layers.attention.triton_ops import decode_attention, extend_attention, prefill_attention

# Heads of the queries, of the keys, and the sizes of a key and of a value: those of Llama, Qwen3, gpt-oss and MLA.
HEADS = ((32, 32, 128, 128), (16, 1, 128, 128), (64, 8, 64, 64), (16, 1, 576, 512))
LENGTH = 64


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def steps(count, step=1):
    return torch.arange(count, device="cuda", dtype=torch.int32) * step


def attention():
    for (heads, kv_heads, key, value), batch in itertools.product(HEADS, (1, 16)):
        tokens = batch * LENGTH
        k, v, starts = random(tokens, kv_heads, key), random(tokens, kv_heads, value), steps(batch + 1, LENGTH)
        out, partial = random(batch, heads, value), torch.zeros(batch, heads, 8, value, device="cuda")
        splits = (partial, partial[..., 0].contiguous(), steps(batch, 0) + 4, 8)
        decode_attention.decode_attention_fwd(
            random(batch, heads, key), k, v, out, starts, steps(tokens), *splits, 0.1, 1.0, 1.0
        )
        yield out
        q, out = random(tokens, heads, key), random(tokens, heads, value)
        extend_attention.extend_attention_fwd(
            q, k, v, out, k, v, starts, starts, steps(tokens), None, True, None, LENGTH, 1.0, 1.0
        )
        yield out
        if key == value:
            out = torch.empty_like(out)
            prefill_attention.context_attention_fwd(q, k, v, out, starts[:-1], steps(batch, 0) + LENGTH, LENGTH)
            yield out


def jit():
    yield torch.tensor(float(callable(_jit_fused_metadata_copy_multi_module(True, False).fused_metadata_copy_multi)))


def inductor():
    yield torch.compile(lambda logits: torch.argmax(logits * 2, dim=-1), dynamic=True)(random(8, 4096))


torch.manual_seed(0)
random(1).sum().item()
report = {}
for part in (attention, jit, inductor):
    started = time.perf_counter()
    results = [each.float().cpu().numpy().tobytes() for each in part()]
    report[part.__name__] = [time.perf_counter() - started, hashlib.sha256(b"".join(results)).hexdigest()]
print(json.dumps(report))
