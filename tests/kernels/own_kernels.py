"""A Triton and a FlyDSL kernel, compiled for gfx950 with no GPU. It runs inside the tests' images."""

import os

os.environ |= {"COMPILE_ONLY": "1", "FLYDSL_GPU_ARCH": "gfx950", "ARCH": "gfx950"}

import flydsl.compiler as flyc
import flydsl.expr as fx
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def scale(values, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.store(values + places, tl.load(values + places) * 2)


def triton_hit(block):
    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    source = triton.compiler.ASTSource(scale, {"values": "*fp32", "BLOCK": "constexpr"}, {"BLOCK": block})
    assert triton.compile(source, GPUTarget("hip", "gfx950", 64)).asm["hsaco"].startswith(b"\x7fELF")
    return hits == [True]


def flydsl_hit(threads):
    @flyc.kernel
    def wait(count: fx.Int32):
        fx.gpu.barrier()

    @flyc.jit
    def launch_wait(count: fx.Int32):
        wait(count).launch(grid=(1, 1, 1), block=(threads, 1, 1))

    launch_wait(1)
    return launch_wait.cache_info().misses == 0 and launch_wait.cache_info().hits == 1
