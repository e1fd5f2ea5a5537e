"""Part of the proof kit: the config of the default recipe's model, for a workspace that has no `_glm.py` of its own."""

import runpy
from collections.abc import Sequence
from typing import Any

from builder.recipe.shipped import shipped_root


def glm_config(exclude: Sequence[str] = (), **changes: Any) -> dict[str, Any]:
    helper = runpy.run_path(str(shipped_root() / "patches/proofs/_glm.py"))
    return dict(helper["glm_config"](exclude, **changes))
