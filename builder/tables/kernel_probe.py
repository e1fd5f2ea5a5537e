"""Run as a script: asks aiter's own moe_kernels.py which of the names on stdin it can resolve.

Building the registry needs no GPU and no torch, so all but the standard library is stood in for.
"""

import importlib.abc
import importlib.machinery
import json
import runpy
import sys
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock


class _StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        if fullname.split(".")[0] in sys.stdlib_module_names:
            return None
        return importlib.machinery.ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: MagicMock(name=name)


def main() -> None:
    names = json.load(sys.stdin)
    sys.meta_path.insert(0, _StandIns())
    resolve = runpy.run_path(sys.argv[1], run_name="aiter.ops.flydsl.moe_kernels")["get_flydsl_kernel_params"]
    sys.stdout.write("\n" + json.dumps([name for name in names if resolve(name) is None]))


if __name__ == "__main__":
    main()
