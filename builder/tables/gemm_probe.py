"""Run as a script: asks one file of aiter which GEMM kernels it knows. The question is JSON on stdin.

With `function`, that function of the file is given each of `names`. Without, the file is a generator of kernels.
"""

import json
import runpy
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent
_LDS_BYTES = {"gfx950": 160 * 1024, "gfx942": 64 * 1024}


def _catalogue(code: dict[str, Any]) -> dict[str, Any]:
    """The generator's tables of kernels, by number."""
    by_id: dict[str, str] = {}
    names = set()
    for label, value in code.items():
        if isinstance(value, dict) and all(isinstance(getattr(each, "name", None), str) for each in value.values()):
            names |= {each.name for each in value.values()}
            if label.endswith(("kernels_list", "_dict")) and "default" not in label:
                by_id = {str(number): each.name for number, each in value.items()} | by_id
    by_id |= {str(number): each.name for number, each in code.get("kernels_list", {}).items()}
    always = [by_id[str(number)] for number in code.get("HEURISTIC_DEFAULT_KIDS", ()) if str(number) in by_id]
    return {"by_id": by_id, "names": sorted(names), "always": sorted(always)}


def main() -> None:
    question = json.load(sys.stdin)
    file = Path(question["file"])
    gpu = question["gpu"]
    known = dict.fromkeys(("get_gfx", "get_gfx_runtime", "get_rocm_arch"), lambda: gpu) | {
        "SMEM_CAPACITY_MAP": defaultdict(lambda: _LDS_BYTES[gpu]),
        "get_shared_memory_per_block": lambda *_, **__: _LDS_BYTES[gpu],
    }
    sys.path.insert(0, str(file.parent))
    stand_ins = runpy.run_path(str(_HERE / "kernel_probe.py"))["StandIns"]
    sys.meta_path.insert(0, stand_ins(known, real={each.stem for each in file.parent.glob("*.py")}))
    code = runpy.run_path(str(file), run_name=f"aiter.ops.flydsl.{file.stem}")
    if "function" in question:
        parse = code[question["function"]]
        answer = {"names": [name for name in question["names"] if parse(name) is not None]}
    else:
        answer = _catalogue(code)
    sys.stdout.write("\n" + json.dumps(answer))


if __name__ == "__main__":
    main()
