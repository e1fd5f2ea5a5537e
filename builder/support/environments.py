"""Python environments for the programs that dayzero drives, with a torch for the CPU wherever one can be had."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from builder.support import process
from builder.support.errors import Unavailable
from builder.support.progress import Progress

_CONDAS = ("micromamba", "mamba", "conda")
_SECONDS = 3600


class EnvironmentPurpose(NamedTuple):
    name: str
    way_out: str

    def require(self, finished: process.Finished, what: str) -> str:
        if finished.returncode != 0:
            details = [line[:300] for line in finished.last_lines(4)]
            raise Unavailable(f"cannot make {self.name}: {what} failed", details=details, hint=self.way_out)
        return finished.stdout


def pip_install(folder: Path, *requirements: str) -> process.Finished:
    command = [sys.executable, "-m", "pip", "--python", str(folder / "bin" / "python"), "install", "--no-input"]
    options = ["--disable-pip-version-check", "--no-compile", "--prefer-binary"]
    return process.run([*command, *options, *requirements], env=pip_environment(), timeout=_SECONDS)


def _from_conda(conda: str, folder: Path, python: str, version: str | None) -> process.Finished:
    """conda-forge does not build every torch for the CPU, so the newest up to the pin is taken."""
    torch = f"pytorch[version='<={version}',build=cpu_generic*]" if version else "pytorch=*=cpu_generic*"
    folder.rmdir()  # conda refuses a folder that exists
    command = [conda, "create", "--yes", "--quiet", "--prefix", str(folder), "--override-channels", "-c", "conda-forge"]
    return process.run([*command, f"python={python}", torch, "torchvision=*=cpu*"], timeout=_SECONDS)


def install_torch(
    folder: Path, python: str, version: str | None, purpose: EnvironmentPurpose, label: str, progress: Progress
) -> None:
    conda = next(filter(process.is_installed, _CONDAS), None)
    size = "about 1.5 GB" if conda else "about 1.5 GB with a CPU torch, or 8 GB if pip's index has only CUDA's"
    progress.say(f"making {purpose.name} for {label}, once: {size}, in {folder.parent}")
    with progress.task("installing torch"):
        if conda:
            purpose.require(_from_conda(conda, folder, python, version), conda)
        else:
            purpose.require(process.run([sys.executable, "-m", "venv", "--without-pip", folder]), "venv")
            purpose.require(pip_install(folder, f"torch=={version}" if version else "torch", "torchvision"), "pip")


def pip_environment() -> dict[str, str]:
    """The user's settings for the index hold. Those for the user's own installs do not."""
    env = {
        "PIP_CONSTRAINT": os.devnull,
        "PIP_QUIET": "0",
        "PIP_REQUIRE_HASHES": "0",
        "PIP_REQUIRE_VIRTUALENV": "0",
        "PIP_USER": "0",
    }
    uv_index = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")
    if uv_index and "PIP_INDEX_URL" not in os.environ:
        env["PIP_INDEX_URL"] = uv_index
    return env
