"""A layer with PyPI's Triton and FlyDSL, and the linker that FlyDSL takes from ROCm."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy

from builder.proofs.toolchain import set_up_toolchain
from builder.recipe.lock import Wheel
from builder.recipe.sources.wheels import fetch_wheel
from builder.support.errors import Unavailable
from tests.helpers import releases
from tests.helpers.images import tar_of_folder
from tests.helpers.repos import write_files
from tests.helpers.tools import PROJECT, lacking

AT = "opt/compilers"
_WHEELS = (
    # The one that the pinned aiter asks for.
    Wheel(
        "flydsl-0.2.0-cp311-cp311-manylinux_2_27_x86_64.whl",
        "81e593470deae5009ddc841803739a2ea03c746c093922e16f61a0c745844065",
    ),
    Wheel(
        "triton-3.6.0-cp311-cp311-manylinux_2_27_x86_64.manylinux_2_28_x86_64.whl",
        "e8e323d608e3a9bfcc2d9efcc90ceefb764a82b99dea12a86d643c72539ad5d3",
    ),
)
_FOR_NVIDIA = re.compile(r"triton/backends/nvidia/(bin|lib|include)/")
# FlyDSL imports torch only to register these two as types of arguments.
_TORCH = "class Tensor: pass\nclass cuda:\n    class Stream: pass\n"


def compilers_layer(root):
    if sys.version_info[:2] != (3, 11):
        lacking("the pinned wheels of Triton and FlyDSL are for Python 3.11")
    try:
        toolchain = set_up_toolchain(releases.CONTEXT)
    except Unavailable as error:
        lacking(error.message)
    linker = Path(toolchain.command[0]).resolve().with_name("ld.lld")
    if not linker.exists():
        lacking(f"there is no {linker}")
    for wheel in _WHEELS:
        with zipfile.ZipFile(fetch_wheel(wheel, releases.CONTEXT)) as archive:
            archive.extractall(root / AT, [name for name in archive.namelist() if not _FOR_NVIDIA.match(name)])
    for folder in Path(numpy.__file__).parents[1].glob("numpy*"):
        shutil.copytree(folder, root / AT / folder.name, ignore=shutil.ignore_patterns("tests"))
    write_files(
        root / AT, {"torch.py": _TORCH, "own_kernels.py": (PROJECT / "tests/kernels/own_kernels.py").read_text()}
    )
    (root / "opt/rocm/llvm/bin").mkdir(parents=True)
    shutil.copy(linker, root / "opt/rocm/llvm/bin/ld.lld")
    binaries = [linker, *(root / AT).rglob("*.so")]
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True, env=os.environ | toolchain.env).stdout
    (libraries := root / "usr/lib/x86_64-linux-gnu").mkdir(parents=True)
    for name, library in set(re.findall(r"(\S+) => (/\S+) \(0x", listing)):
        if not library.startswith(str(root)):
            shutil.copy(library, libraries / name)
    return tar_of_folder(root)
