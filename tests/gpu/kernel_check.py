"""The quick level's kernel check on any CUDA or ROCm GPU, with the patched kernel and with corrupted ones.

usage: python -m tests.gpu.kernel_check UNPACKED_WHEEL_OF_SGLANG_0_5_14
It needs torch, apache-tvm-ffi and a GPU compiler, and neither dayzero's nor sglang's other requirements.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
KERNEL = "python/sglang/jit_kernel/csrc/elementwise/fused_metadata_copy.cuh"
VARIANTS = {
    "patched": ("", ""),
    "wrong value": ("dst2.cache_seqlens[i] = val;", "dst2.cache_seqlens[i] = val + 1;"),
    "wrong stride": ("dst1.page_table_1[row * page_table_1_stride + col]", "dst1.page_table_1[row * max_len + col]"),
    "missing header": ("#include <algorithm>", "#include <no_such_header.h>"),
}

results = {}
for name, (right, wrong) in VARIANTS.items():
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        shutil.copytree(Path(sys.argv[1], "sglang/jit_kernel"), root / "python/sglang/jit_kernel")
        # The package's own start-up imports the whole server; the JIT needs this one name of it.
        (root / "python/sglang/__init__.py").write_text("")
        (root / "python/sglang/utils.py").write_text("def is_in_ci():\n    return False\n")
        subprocess.run(
            ["patch", "-p1", "-s", "-i", PROJECT / "patches/sglang/0001-guard-cuda-include.patch"], cwd=root, check=True
        )
        source = (root / KERNEL).read_text()
        assert right in source and "#ifdef USE_ROCM" in source
        (root / KERNEL).write_text(source.replace(right, wrong))
        (root / "python/checks").mkdir()
        shutil.copy(PROJECT / "builder/gate/in_image.py", root / "python/checks")
        request = {"checks": ["kernel"], "files": {"kernel": str(PROJECT / "patches/checks/kernel.py")}}
        (root / "python/request.json").write_text(json.dumps(request))
        subprocess.run([sys.executable, "-m", "checks.in_image"], cwd=root / "python", check=True)
        results[name], detail = json.loads((root / "python/results.json").read_text())["kernel"]
        print(f"{name}: {results[name]}: {detail}", flush=True)
sys.exit(list(results.values()) != ["pass", "fail", "fail", "fail"])
