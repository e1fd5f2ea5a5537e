"""Run as a script: asks aiter's own files, which are its arguments, which of the names on stdin it can resolve.

Building the registry needs no GPU and no torch, so all but the standard library is stood in for.
"""

import importlib.abc
import importlib.machinery
import json
import runpy
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """For every module but the `real` ones. Any of them has the `known` values."""

    def __init__(self, known: Mapping[str, Any], real: Collection[str] = ()) -> None:
        self._known = known
        self._real = real

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        if fullname.split(".")[0] in sys.stdlib_module_names or fullname in self._real:
            return None
        return importlib.machinery.ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: self._known.get(name, MagicMock(name=name))


# For each beginning of a name, the function of mxfp4_kname.py that aiter's fused_moe.py gives it to.
_PARSERS = {
    "flydsl_mxmoe_g1": "_parse_mxfp4_g1_kname",
    "flydsl_mxmoe_g2": "_parse_mxfp4_g2_kname",
    "flydsl_moe2_layout_": "parse_flydsl_v2_gemm2_kernel",
}


def _is_known(name: str, code: dict[str, Any]) -> bool:
    parser = next((parser for start, parser in _PARSERS.items() if name.startswith(start) and parser in code), None)
    if parser is None:
        return code["get_flydsl_kernel_params"](name) is not None
    try:
        return code[parser](name) is not None
    except (ValueError, KeyError):
        return False


def main() -> None:
    names = json.load(sys.stdin)
    sys.meta_path.insert(0, StandIns({}))
    code: dict[str, Any] = {}
    for file in sys.argv[1:]:
        code |= runpy.run_path(file, run_name=f"aiter.ops.flydsl.{Path(file).stem}")
    sys.stdout.write("\n" + json.dumps([name for name in names if not _is_known(name, code)]))


if __name__ == "__main__":
    main()
