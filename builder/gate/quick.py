"""The quick level: one GPU, no weights."""

import json
from pathlib import Path

from builder.image.layer_files import HOME
from builder.image.requirements.record import OwnCheck, ReleaseRequirements, quick_checks
from builder.proofs.gpu_checks import MAIN_FILE, GpuCheck, checks_of, shipped_checks
from builder.recipe.manifest import Manifest
from builder.runners.interface import Job, Runner
from builder.support.files import readable_json, write_atomic
from builder.support.progress import Progress
from builder.support.verdicts import Check
from builder.tables.columns import key_json
from builder.tables.table import Key

OVERLAY = "/dayzero/overlay"
_PACKAGE = Path(__file__).parent.parent
_IMPORTABLE = ("proofs/standins.py", "proofs/model_probe.py", "proofs/quark.py")  # by a check, as by a proof


def _checks_by_file(recipe: Manifest | ReleaseRequirements) -> tuple[dict[str, GpuCheck], dict[str, OwnCheck]]:
    """Those that are sent along, and those that the image holds."""
    if isinstance(recipe, Manifest):
        return checks_of(recipe), {}
    return {name: check for name, check in shipped_checks().items() if name not in recipe.own_checks}, dict(
        recipe.own_checks
    )


def write_job(
    folder: Path, manifest: Manifest | ReleaseRequirements, keys: list[Key], *, has_gpu: bool = True
) -> list[str]:
    """Put the checks and their request into a folder; returns the names of all, whether or not they can run."""
    sent, held = _checks_by_file(manifest)
    names = quick_checks(manifest.smoke_skip, bool(keys), [*sent, *held])
    files = {"checks/in_image.py": (_PACKAGE / "gate/in_image.py").read_bytes(), "builder/__init__.py": b""}
    files |= {f"builder/{name}": (_PACKAGE / name).read_bytes() for name in _IMPORTABLE}
    for check in sent.values():
        files |= {f"checks/{check.name}/{name}": data for name, data in check.files.items()}
    for name, data in files.items():
        write_atomic(folder / name, data)
    on_gpu = {"gpu", "tuned-rows", *(name for name in sent if sent[name].needs_gpu)}
    on_gpu |= {name for name in held if held[name].needs_gpu}
    request = {
        "gpu": manifest.gpu,
        "compute_units": manifest.compute_units,
        "overlay": OVERLAY,
        "files": {name: f"{HOME if name in held else '.'}/checks/{name}/{MAIN_FILE}" for name in [*sent, *held]},
        "keys": list(map(key_json, keys)),
    }
    asked = [name for name in names if has_gpu or name not in on_gpu]
    (folder / "request.json").write_bytes(readable_json({**request, "checks": asked}))
    return names


def run_quick(
    runner: Runner,
    manifest: Manifest | ReleaseRequirements,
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
    return [Check(name, *results[name]) if name in results else Check(name, "not-run", str(no_gpu)) for name in names]
