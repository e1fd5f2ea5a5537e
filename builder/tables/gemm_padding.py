"""How aiter rounds a GEMM's batch size before a lookup: getPaddedM of its csrc/py_itfs_cu/gemm_common.cu."""

_STEPS = ((256, 16), (1024, 32), (4096, 64))  # up to this M, it is a multiple of that
_LAST_STEP = 128


def padded_m(m: int, n: int, k: int, level: int) -> int:
    """Level 0 rounds finely, and level 1 to a power of two."""
    if level == 0:
        step = next((step for largest, step in _STEPS if m <= largest), _LAST_STEP)
        return -(-m // step) * step
    if m > 8192 and n > 4096:
        return 8192
    return 1 << (m - 1).bit_length()
