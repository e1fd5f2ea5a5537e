"""Runs inside the image, on Python 3.10: becomes the tuner beside the aiter that the image's Python imports."""

import importlib.util
import json
import os
import sys
from pathlib import Path

# Without one, a kernel that hangs or a worker that dies holds the GPU for ever. aiter 7d604afe counts it from when a
# shape's candidates are queued, so it must cover them all, with their compiles.
_SECONDS_FOR_A_SHAPE = 3600
_IN_THE_IMAGE = "{AITER_ROOT_DIR}/aiter/configs/profile_fmoe.csv"


def _writing_here(tuner: Path) -> Path:
    """The MoE tuner saves each candidate's time into aiter's own folder, which Apptainer makes read-only."""
    text = tuner.read_text(encoding="utf-8")
    if _IN_THE_IMAGE not in text:
        return tuner
    copy = Path(tuner.name).absolute()
    copy.write_text(text.replace(_IN_THE_IMAGE, "profile_fmoe.csv"), encoding="utf-8")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tuner.parent), os.environ.get("PYTHONPATH")]))
    return copy


def _limit(root: Path) -> list[str]:
    base = root / "aiter" / "utility" / "base_tuner.py"
    takes_one = base.is_file() and '"--timeout"' in base.read_text(encoding="utf-8")
    return ["--timeout", str(_SECONDS_FOR_A_SHAPE)] if takes_one else []


def main(tuners: str, *arguments: str) -> None:
    spec = importlib.util.find_spec("aiter")
    if not spec or not spec.origin:
        sys.exit("aiter is not installed")
    root = Path(spec.origin).parent.parent
    known = json.loads(tuners)
    for script, *options in known:
        for path in (root / script, root / "aiter_meta" / script):
            if path.is_file():
                os.execv(
                    sys.executable, [sys.executable, str(_writing_here(path)), *options, *arguments, *_limit(root)]
                )
    sys.exit(f"{root} has no {known[0][0]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
