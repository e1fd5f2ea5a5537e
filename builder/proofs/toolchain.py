"""A compiler for AMD GPUs: ROCm's hipcc where there is one, else clang and HIP headers from packages."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from builder.recipe.lock import Wheel
from builder.support import process
from builder.support.cache import Cache
from builder.support.context import Context
from builder.support.errors import Unavailable

# sglang 0.5.14 compiles its kernels against these headers. Later releases pin newer ones of the same interface.
TVM_FFI = Wheel(
    "apache_tvm_ffi-0.1.9-cp311-cp311-manylinux_2_24_x86_64.manylinux_2_28_x86_64.whl",
    "21365abd2a2a1a6d3b4e6e4f048309651125becfa795440c3607f3cc27d30ac7",
)
_FFI_KEY = f"tvm-ffi-{TVM_FFI.sha256[:16]}"
_CLANG_KEY = "hip-clang-1"
_OLDEST_CLANG = 21
_HEADER_SUITE = "forky"  # the first Debian whose HIP headers and device libraries know gfx950
_ADVICE = "install ROCm's hipcc, or run `dayzero prove` on Debian or in the ROCm image"
# HIP 7 declares these for launches on the host. Older headers lack them, and device code never uses them.
_HIP7_DECLARATIONS = """#include <hip/hip_runtime.h>
#if HIP_VERSION_MAJOR < 7
struct hipLaunchAttribute { int id; char value[64]; };
struct hipLaunchConfig_t {
  dim3 gridDim, blockDim; size_t dynamicSmemBytes; hipStream_t stream; hipLaunchAttribute* attrs; unsigned numAttrs;
};
#endif
"""


class Toolchain(NamedTuple):
    description: str
    command: tuple[str, ...]
    env: dict[str, str]


def _hipcc() -> str | None:
    rocm = os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm"
    return shutil.which("hipcc") or shutil.which("hipcc", path=f"{rocm}/bin")


def find_toolchain(cache: Cache) -> Toolchain | None:
    """What is ready now; nothing is downloaded and nothing is run."""
    ffi = cache.find_folder("tools", _FFI_KEY)
    if ffi is None:
        return None
    if hipcc := _hipcc():
        return Toolchain(f"hipcc at {os.path.realpath(hipcc)}", (hipcc, f"-I{ffi}"), {"HIP_PLATFORM": "amd"})
    folder = cache.find_folder("tools", _CLANG_KEY)
    if folder is None:
        return None
    made = json.loads((folder / "toolchain.json").read_text().replace("$HERE", json.dumps(str(folder))[1:-1]))
    return Toolchain(made["description"], (*made["command"], f"-I{ffi}"), made["env"])


def set_up_toolchain(context: Context) -> Toolchain:
    from builder.recipe.sources.wheels import fetch_wheel, unpack_wheel

    def unpack_ffi(folder: Path) -> None:
        unpack_wheel(fetch_wheel(TVM_FFI, context), TVM_FFI.filename, "tvm_ffi/include/", folder)

    context.cache.folder("tools", _FFI_KEY, unpack_ffi)
    if not _hipcc():
        try:
            context.cache.folder("tools", _CLANG_KEY, lambda folder: _set_up_clang(folder, context))
        except Unavailable as error:
            raise Unavailable(
                f"no HIP compiler could be set up: {error.message}", details=error.details, hint=_ADVICE
            ) from error
    toolchain = find_toolchain(context.cache)
    assert toolchain is not None
    return toolchain


def _set_up_clang(folder: Path, context: Context) -> None:
    from builder.proofs.debian import Apt

    context.require_network("a HIP compiler")
    with (
        context.cache.scratch() as scratch,
        context.progress.task("setting up clang and the HIP headers (once, about 150 MB)"),
    ):
        own = Apt(scratch / "own")
        major = next(iter(own.numbered("clang")), 0)
        if major < _OLDEST_CLANG:
            raise Unavailable(f"apt offers no clang {_OLDEST_CLANG} or later")
        own.unpack(folder, f"clang-{major}", f"lld-{major}", f"libclang-common-{major}-dev", with_dependencies=True)
        mirror = own.debian_mirror()
        rocm = Apt(scratch / "rocm", _HEADER_SUITE, mirror) if mirror else own
        libraries = next((number for number in rocm.numbered("rocm-device-libs") if number <= major), None)
        if libraries is None:
            raise Unavailable(f"apt offers no ROCm device libraries that clang {major} can read")
        rocm.unpack(folder / "rocm", "libamdhip64-dev", f"rocm-device-libs-{libraries}")

    (folder / "hip7.h").write_text(_HIP7_DECLARATIONS)
    llvm = f"$HERE/usr/lib/llvm-{major}"
    bitcode = next((folder / "rocm").rglob("ocml.bc")).parent.relative_to(folder)
    hip = re.findall(r"HIP_VERSION_M\w+ (\d+)", (folder / "rocm/usr/include/hip/hip_version.h").read_text())
    command = [
        *(f"{llvm}/bin/clang", "-nogpuinc", f"--rocm-device-lib-path=$HERE/{bitcode}", "-D__AMDGCN_WAVEFRONT_SIZE=64"),
        *("-isystem", f"{llvm}/lib/clang/{major}/include/cuda_wrappers", "-isystem", "$HERE/rocm/usr/include"),
        *("-include", "__clang_hip_runtime_wrapper.h", "-include", "$HERE/hip7.h"),
    ]
    libraries_at = ":".join(
        [f"{llvm}/lib", *(f"$HERE/{path.relative_to(folder)}" for path in folder.glob("usr/lib/*-linux-gnu"))]
    )
    made = {
        "description": f"clang {major} with HIP {'.'.join(hip[:2])} headers",
        "command": command,
        "env": {"LD_LIBRARY_PATH": libraries_at},
    }
    (folder / "toolchain.json").write_text(json.dumps(made))
    here = str(folder)
    trial = process.run(
        [command[0].replace("$HERE", here), "--version"], env={"LD_LIBRARY_PATH": libraries_at.replace("$HERE", here)}
    )
    if trial.returncode != 0:
        raise Unavailable(f"the unpacked clang {major} does not start", details=trial.last_lines(2))
