"""Released names for facts about GLM, which are now files of the shipped workspace. Users' proofs import them."""

import runpy
import sys
from collections.abc import Sequence
from typing import Any

from builder.gate.in_image import check_by_file
from builder.recipe.shipped import check_files, shipped_root

DEPTHS = (4, 5, 8)


def glm_config(exclude: Sequence[str] = (), **changes: Any) -> dict[str, Any]:
    return dict(runpy.run_path(str(shipped_root() / "patches/proofs/_glm.py"))["glm_config"](exclude, **changes))


def check_kernel(request: dict[str, Any]) -> tuple[str, str]:
    return check_by_file(check_files(None)["kernel"], request)


def check_quant_lookup(request: dict[str, Any]) -> tuple[str, str]:
    sys.path.append(str(shipped_root() / "patches/proofs"))  # for its helper
    return check_by_file(check_files(None)["quant-lookup"], request)
