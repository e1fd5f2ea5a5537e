"""The files that aiter compiles its modules from."""

import functools
import json
import re
from pathlib import Path

from .state import state


def meta_folder() -> Path:
    """The one with csrc/ and hsa/: a checkout's top, or a wheel's aiter_meta/."""
    parent = Path(state.job["packages"]["aiter"]).parent
    return parent if (parent / "csrc").is_dir() else parent / "aiter_meta"


@functools.cache
def build_settings(module: str) -> str:
    """As text, since each entry is a Python expression."""
    settings = json.loads(Path(state.job["packages"]["aiter"], "jit", "optCompilerConfig.json").read_bytes())
    return json.dumps(settings.get(module, {}))


def sources_of(module: str) -> list[Path]:
    """With the scripts that generate more of them."""
    paths = re.findall(r"\{AITER_CSRC_DIR\}/([\w/.-]+\.(?:cu|cpp|py))\b", build_settings(module))
    return [file for path in paths if (file := meta_folder() / "csrc" / path).is_file()]
