"""The Python environment of a dry run: made once for a release's own pins, and kept in the cache."""

import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from builder.dryrun.requirements import Needs
from builder.errors import Unavailable
from builder.support import process
from builder.support.context import Context
from builder.support.files import content_key

_KIND, _RECORD = "dry-run-environments", "dayzero.json"
_CONDAS = ("micromamba", "mamba", "conda")
_SECONDS = 3600
_NOT_ON_THE_INDEX = re.compile(r"No matching distribution found for ([\w.-]+)")
# xgrammar requires Triton, whose calls are recorded. This keeps pip from fetching it.
_TRITON_METADATA = "Metadata-Version: 2.1\nName: triton\nVersion: 3.6.0\n"


class Environment(NamedTuple):
    python: Path
    left_out: tuple[str, ...] = ()  # requirements that the package index does not have


def _opened(folder: Path) -> Environment:
    return Environment(folder / "bin" / "python", tuple(json.loads((folder / _RECORD).read_bytes())["left_out"]))


def has_any_environment(context: Context) -> bool:
    return (context.cache.root / _KIND).is_dir()


def ready_environment(needs: Needs, context: Context) -> Environment | None:
    folder = context.cache.find_folder(_KIND, content_key(needs))
    return _opened(folder) if folder else None


def environment_for(needs: Needs, label: str, context: Context) -> Environment:
    if ready := ready_environment(needs, context):
        return ready
    if context.offline:
        raise Unavailable(f"the environment for sglang {label} is not made yet, and --offline is set")

    def fill(folder: Path) -> None:
        conda = next(filter(process.is_installed, _CONDAS), None)
        size = "about 1.5 GB" if conda else "about 1.5 GB with a CPU torch, or 8 GB if pip's index has only CUDA's"
        context.progress.say(f"making the dry run's environment for sglang {label}, once: {size}, in {folder.parent}")
        with context.progress.task("installing torch"):
            if conda:
                _torch_from_conda(conda, folder, needs)
            else:
                _torch_from_pip(folder, needs)
        with context.progress.task("installing sglang's requirements"):
            left_out = _install(folder, list(needs.packages))
        for requirement in left_out:
            context.progress.say(
                f"warning: the package index has no {requirement}; code that needs it will not be checked"
            )
        (folder / _RECORD).write_text(json.dumps({"format": 1, "left_out": left_out}))

    return _opened(context.cache.folder(_KIND, content_key(needs), fill))


def _require(finished: process.Finished, what: str) -> str:
    if finished.returncode != 0:
        raise Unavailable(
            f"cannot make the dry run's environment: {what} failed",
            details=[line[:300] for line in finished.last_lines(4)],
            hint="name an interpreter that has sglang's requirements with --python, or use --static",
        )
    return finished.stdout


def _torch_from_conda(conda: str, folder: Path, needs: Needs) -> None:
    """conda-forge does not build every torch for the CPU, so the newest up to the pin is taken."""
    torch = f"pytorch[version='<={needs.torch}',build=cpu_generic*]" if needs.torch else "pytorch=*=cpu_generic*"
    folder.rmdir()  # conda refuses a folder that exists
    command = [conda, "create", "--yes", "--quiet", "--prefix", str(folder), "--override-channels", "-c", "conda-forge"]
    packages = [f"python={needs.python}", torch, "torchvision=*=cpu*"]
    _require(process.run([*command, *packages], timeout=_SECONDS), conda)


def _torch_from_pip(folder: Path, needs: Needs) -> None:
    _require(process.run([sys.executable, "-m", "venv", "--without-pip", folder]), "venv")
    _require(_pip(folder, f"torch=={needs.torch}" if needs.torch else "torch", "torchvision"), "pip")


def _pip(folder: Path, *requirements: str) -> process.Finished:
    command = [sys.executable, "-m", "pip", "--python", str(folder / "bin" / "python"), "install", "--no-input"]
    options = ["--disable-pip-version-check", "--no-compile", "--prefer-binary"]
    env = {"PIP_CONSTRAINT": "", "PIP_REQUIRE_HASHES": "0", "PIP_REQUIRE_VIRTUALENV": "0", "PIP_USER": "0"}
    return process.run([*command, *options, *requirements], env=env, timeout=_SECONDS)


def _install(folder: Path, packages: list[str]) -> list[str]:
    """Install beside the torch that is there. Returns what the index does not have."""
    site = next(folder.glob("lib/python3.*/site-packages"))
    if not any(site.glob("triton-*.dist-info")):
        (site / "triton-3.6.0.dist-info").mkdir()
        (site / "triton-3.6.0.dist-info" / "METADATA").write_text(_TRITON_METADATA)
    ask = "from importlib.metadata import version; print(*(f'{n}=={version(n)}' for n in ('torch', 'torchvision')))"
    held = _require(process.run([folder / "bin" / "python", "-I", "-c", ask]), "torch's installation").split()
    left_out: list[str] = []
    while True:
        finished = _pip(folder, *held, *packages)
        missing = _NOT_ON_THE_INDEX.search(finished.stderr)
        names = {canonicalize_name(Requirement(line).name): line for line in packages}
        if not missing or canonicalize_name(missing[1]) not in names or "Retrying" in finished.stderr:
            _require(finished, "pip")
            return left_out
        left_out.append(names[canonicalize_name(missing[1])])
        packages.remove(left_out[-1])
