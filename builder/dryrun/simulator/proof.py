"""Running a proof, by the proof kit's own launcher."""

import importlib
import os
import sys
from pathlib import Path

from .events import CommandEnded
from .reporting import emit
from .state import enter, state


def run() -> None:
    enter("forward")
    for name, text in state.job["files"].items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    sys.path.insert(0, os.getcwd())
    os.environ["DAYZERO_PACKAGE_DIR"] = state.job["packages"][state.job["package"]]
    status = 0
    try:
        importlib.import_module("builder.proofs.launcher").main(state.job["proof"])
    except SystemExit as ended:
        status = int(ended.code or 0)
    emit(CommandEnded(status))
