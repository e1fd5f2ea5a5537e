"""Run as a script: runs a Python proof so that a crash is never taken for a verdict."""

import os
import runpy
import sys
import traceback
from pathlib import Path

from builder.proofs.kit import FAULT_PRESENT, cannot_run, fault, package_dir

# Python's own status for a module that it cannot import is 1, as for a fault. This file shows that the proof began,
# and then holds the name of any module that it lacked.
STARTED_VARIABLE = "DAYZERO_PROOF_STARTED"


def main(proof: str) -> None:
    if marker := os.environ.get(STARTED_VARIABLE):
        Path(marker).touch()
    sys.argv = [proof]
    sys.path[:0] = [str(package_dir().parent), str(Path(proof).parent)]
    try:
        runpy.run_path(proof, run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, str):
            fault(stop.code)
        sys.exit(FAULT_PRESENT if stop.code is True else stop.code)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_code.co_filename != proof:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        last = traceback.extract_tb(error.__traceback__)[-1]
        if isinstance(error, AssertionError) and last.filename == proof:
            fault(str(error) or f"line {last.lineno}: {last.line}")
        if marker and isinstance(error, ModuleNotFoundError):
            Path(marker).write_text(error.name or "")
        cannot_run(f"{type(error).__name__}: {error}".splitlines()[0])


if __name__ == "__main__":
    main(sys.argv[1])
