"""The Python environment that has Quark: made once for each of its versions, and kept in the cache."""

import os
import shutil
from pathlib import Path

from builder.support import process
from builder.support.context import Context
from builder.support.environments import EnvironmentPurpose, install_torch, pip_install
from builder.support.errors import Unavailable
from builder.support.files import content_key

_KIND = "quark-environments"
_PYTHON = "3.12"
_TORCH = "2.13.0"
# Quark imports these without requiring them.
_UNDECLARED = ("safetensors==0.8.0", "transformers==5.16.1")
_PURPOSE = EnvironmentPurpose("Quark's environment", "name an interpreter that has amd-quark with --python")
_COMPILE_SECONDS = 1800


def _compile_extension(folder: Path) -> None:
    """Quark compiles it at its first import, and again when its folder has moved. In `lib` it is taken as it is."""
    env = {"TORCH_EXTENSIONS_DIR": str(folder / "built"), "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    command: process.Command = [folder / "bin" / "python", "-I", "-c", "import quark.torch"]
    _PURPOSE.require(process.run(command, env=env, timeout=_COMPILE_SECONDS), "Quark's import, which needs g++,")
    for built in folder.glob("built/quark_hw_emulation_stable_abi/*.so"):
        (home := next(folder.glob("lib/python3.*/site-packages/quark/torch/kernel/hw_emulation")) / "lib").mkdir()
        built.rename(home / "libhw_emulation.so")
    shutil.rmtree(folder / "built", ignore_errors=True)


def quark_environment(version: str, context: Context) -> Path:
    key = content_key(version, _PYTHON, _TORCH, _UNDECLARED)
    if context.offline and not context.cache.find_folder(_KIND, key):
        raise Unavailable(f"the environment for Quark {version} is not made yet, and --offline is set")

    def fill(folder: Path) -> None:
        if not process.is_installed("c++"):
            raise Unavailable("Quark compiles an extension, and there is no c++ compiler", hint="install g++")
        install_torch(folder, _PYTHON, _TORCH, _PURPOSE, f"Quark {version}", context.progress)
        with context.progress.task("installing Quark"):
            _PURPOSE.require(pip_install(folder, f"amd-quark=={version}", *_UNDECLARED), "pip")
            _compile_extension(folder)

    return context.cache.folder(_KIND, key, fill)
