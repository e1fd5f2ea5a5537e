"""The fused multi-step metadata kernel compiles on this GPU, and copies what torch would."""

# needs: gpu
# reaches: fused_metadata_copy

import importlib
from pathlib import Path

import torch

DEPTHS = (4, 5, 8)
_UNTOUCHED = -7


def _copy_cases(depth):
    """Sources, and destinations for each draft backend. Destinations are wider, to catch stray writes."""
    for batch, length in ((1, 1), (depth, 67), (33, 4099)):
        for with_real_table in (False, True):
            shapes = [(batch,), (batch + 1,), (batch, length), (batch,), (batch + 1,), (batch, length // 64 + 1)]
            shapes = shapes if with_real_table else shapes[:5]
            sources = [torch.randint(0, 1 << 30, shape, dtype=torch.int32, device="cuda") for shape in shapes]
            wide = [(shape[0], shape[1] + 5) if len(shape) == 2 else shape for shape in shapes]
            backends = [
                [torch.full(shape, _UNTOUCHED, dtype=torch.int32, device="cuda") for shape in wide]
                for _ in range(depth - 1)
            ]
            yield batch, length, sources, backends


def check(request):
    package = Path(request["sglang"])
    files = sorted(file.relative_to(package) for file in package.rglob("fused_metadata_copy.py"))
    if not files:
        return "not-run", "this sglang has no fused_metadata_copy.py"
    kernel = importlib.import_module(
        ".".join(["sglang", *files[0].with_suffix("").parts])
    ).fused_metadata_copy_multi_cuda
    torch.manual_seed(0)
    compared = 0
    for depth in DEPTHS:
        for batch, length, sources, backends in _copy_cases(depth):
            for first in range(0, len(backends), 3):  # the kernel fills three backends a launch
                groups = [sources, *backends[min(first, len(backends) - 3) :][:3]]
                try:
                    kernel(
                        *(tensor for group in groups for tensor in [*group, None, None, None][:8]), batch, length, batch
                    )
                    torch.cuda.synchronize()
                except TypeError as error:
                    return "not-run", f"this sglang's kernel takes other arguments: {error}"
                except Exception as error:
                    lines = [line for line in str(error).splitlines() if "error" in line.lower()] or [repr(error)]
                    return "fail", f"it does not compile or run: {lines[0][-300:]}"
            for backend in backends:
                for index, (source, got) in enumerate(zip(sources, backend, strict=True)):
                    expected = torch.full_like(got, _UNTOUCHED)
                    start = int(index in (1, 4))  # a cumulative sum's leading zero is not copied
                    expected[..., start : source.shape[-1]] = source[..., start:]
                    compared += 1
                    if not torch.equal(got, expected):
                        return (
                            "fail",
                            f"at depth {depth}, batch {batch}, length {length}, output {index} differs from torch's",
                        )
    return (
        "pass",
        f"{compared} tensors equal torch's at depths {', '.join(map(str, DEPTHS))} on {torch.cuda.get_device_name(0)}",
    )
