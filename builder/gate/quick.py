"""The quick level: one GPU, no weights."""

import json
import shutil
from pathlib import Path

from builder.gate.need import Need, quick_checks
from builder.gate.report import Check
from builder.moe.columns import key_json
from builder.moe.lookup import required_keys
from builder.moe.table import Key
from builder.recipe.manifest import Manifest
from builder.runners.interface import Job, Runner
from builder.support.files import readable_json
from builder.support.progress import Progress

__all__ = ["OVERLAY", "required_keys", "run_quick", "write_job"]

OVERLAY = "/dayzero/overlay"
_NEED_A_GPU = ("gpu", "kernel", "tuned-rows")
_PACKAGE = Path(__file__).parent.parent
_SENT = ("gate/in_image.py", "proofs/standins.py", "proofs/model_probe.py", "proofs/glm_config.py")


def write_job(folder: Path, manifest: Manifest | Need, keys: list[Key], *, has_gpu: bool = True) -> list[str]:
    """Put the checks and their request into a folder; returns the names of all, whether or not they can run."""
    names = quick_checks(manifest.smoke_skip, bool(keys))
    (folder / "checks").mkdir()
    for name in _SENT:
        shutil.copy(_PACKAGE / name, folder / "checks")
    request = {
        "gpu": manifest.gpu,
        "compute_units": manifest.compute_units,
        "overlay": OVERLAY,
        "keys": list(map(key_json, keys)),
    }
    asked = [name for name in names if has_gpu or name not in _NEED_A_GPU]
    (folder / "request.json").write_bytes(readable_json({**request, "checks": asked}))
    return names


def run_quick(
    runner: Runner,
    manifest: Manifest | Need,
    keys: list[Key],
    folder: Path,
    log: Path,
    seconds: float,
    progress: Progress,
    *,
    no_gpu: str | None = None,
) -> list[Check]:
    """`no_gpu` says why the checks that need the GPU cannot run."""
    names = write_job(folder, manifest, keys, has_gpu=not no_gpu)
    job = Job(
        ["python3", "-m", "checks.in_image"],
        folder,
        log,
        {"PYTHONDONTWRITEBYTECODE": "1"},
        outputs=["results.json"],
        gpus=0 if no_gpu else 1,
    )
    with progress.task("running the quick checks"), runner.start(job) as running:
        if (code := running.wait(seconds)) is None:
            running.settle()
    if code != 0 or not (folder / "results.json").is_file():
        cause = f"did not end within {seconds:g} s" if code is None else f"ended with status {code}"
        return [Check("quick", "fail", f"the checks {cause}; see {log}")]
    results = json.loads((folder / "results.json").read_text())
    if no_gpu:
        results |= dict.fromkeys(_NEED_A_GPU, ("not-run", no_gpu))
    return [Check(name, *results[name]) for name in names]
