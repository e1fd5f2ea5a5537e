"""Compiling one of sglang's JIT kernels for an AMD GPU, with no GPU, as its JIT would."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from builder.proofs.toolchain import Toolchain
from builder.support import process

JIT_FOLDERS = ("kernels/jit", "jit_kernel")  # from 0.5.17, and before
CUDA_ONLY_HEADER = re.compile(
    r"cuda\w*\.h|cu(blas|rand|sparse|dnn|fft)\w*\.h|nv(rtc|ml|shmem\w*|ToolsExt)\.h|nccl\w*\.h|mma\.h|cooperative_groups(\.h|/.+)"
    r"|(cuda|cub|cute|cutlass|nv|nvtx3|flashinfer|mathdx)/.+|cublasdx\.hpp|(device_launch_parameters|driver_types|vector_types|math_constants)\.h"
)
_ELF_MAGIC = b"\x7fELF"
_ELF_MACHINE_AMDGPU = (224).to_bytes(2, "little")
# What tvm-ffi puts above each kernel.
_PRELUDE = ("container/tensor.h", "dtype.h", "error.h", "extra/c_env_api.h", "function.h")
_NO_OUTSIDE_INCLUDES = dict.fromkeys(("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "OBJC_INCLUDE_PATH"), "")
_TIME_LIMIT_SECONDS = 600
_MAX_SKIPPED_HEADERS = 10


@dataclass(frozen=True)
class Compiled:
    code_object: bytes | None
    cuda_headers: tuple[str, ...]  # CUDA-only headers that the kernel reached, found or not
    errors: tuple[str, ...]


def jit_root(package: Path) -> Path | None:
    return next((package / name for name in JIT_FOLDERS if (package / name / "csrc").is_dir()), None)


def rocm_defines(gpu: str) -> list[str]:
    return ["USE_ROCM", "__HIP_PLATFORM_AMD__=1", f"HIP_FP8_TYPE_{'FNUZ' if gpu == 'gfx942' else 'E4M3'}=1"]


def _run(
    toolchain: Toolchain, root: Path, gpu: str, source: str, options: Sequence[str]
) -> tuple[process.Finished, bytes]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernel.hip").write_text("".join(f"#include <tvm/ffi/{header}>\n" for header in _PRELUDE) + source)
        target = ["-x", "hip", f"--offload-arch={gpu}", "--offload-device-only", "--no-gpu-bundle-output"]
        flags = [*(f"-D{define}" for define in rocm_defines(gpu)), "-std=c++20", "-O3", f"-I{root / 'include'}"]
        command = [*toolchain.command, *target, *flags, *options, "kernel.hip", "-o", "output"]
        finished = process.run(
            command, cwd=folder, env=toolchain.env | _NO_OUTSIDE_INCLUDES, timeout=_TIME_LIMIT_SECONDS
        )
        return finished, (folder / "output").read_bytes() if (folder / "output").exists() else b""


def _cuda_headers_in(output: str) -> tuple[str, ...]:
    """From the output of -H: those that were missed, and those that a CUDA toolkit supplied from a system folder."""
    names = re.findall(r"error: '([^']+)' file not found", output)
    names += re.findall(r"^\.+ /usr(?:/local)?/include/(.*)$", output, re.MULTILINE)
    return tuple(dict.fromkeys(filter(CUDA_ONLY_HEADER.fullmatch, names)))


def compile_kernel(
    toolchain: Toolchain,
    root: Path,
    gpu: str,
    files: Sequence[str],
    wrappers: Sequence[str] = (),
    flags: Sequence[str] = (),
) -> Compiled:
    """`files` are under csrc/. `wrappers` are the C++ functions to export, which instantiates their templates."""
    source = "".join(f'#include "{root / "csrc" / file}"\n' for file in files)
    exports = "".join(f"TVM_FFI_DLL_EXPORT_TYPED_FUNC(entry{i}, ({wrapper}));\n" for i, wrapper in enumerate(wrappers))
    finished, output = _run(toolchain, root, gpu, f"{source}namespace sglang {{\n{exports}}}\n", ["-c", "-H", *flags])
    headers = _cuda_headers_in(finished.stderr)
    errors = [line.replace(f"{root}/", "") for line in finished.stderr.splitlines() if "error: " in line]
    is_code_object = finished.returncode == 0 and output[:4] == _ELF_MAGIC and output[18:20] == _ELF_MACHINE_AMDGPU
    if not is_code_object and not errors:
        errors = ["the compiler made no AMD GPU code object", *finished.last_lines(2)]
    return Compiled(output if is_code_object and not headers else None, headers, tuple(errors))


def cuda_headers_reached(toolchain: Toolchain, root: Path, gpu: str, file: str) -> tuple[str, ...] | None:
    """The preprocessor's own answer. None if it finds none but could not read everything."""
    source = f'#include "{root / "csrc" / file}"\n'
    with tempfile.TemporaryDirectory() as empty_headers:
        for skipped in range(_MAX_SKIPPED_HEADERS):
            finished, _ = _run(toolchain, root, gpu, source, ["-E", "-H", f"-I{empty_headers}"])
            if headers := _cuda_headers_in(finished.stderr):
                return headers
            missing = re.search(r"error: '((?:[\w-]+/)*\w[\w.-]*)' file not found", finished.stderr)
            if not missing:
                return () if finished.returncode == 0 and not skipped else None
            # Read on past a header that is not here, such as torch's: a CUDA one may follow it.
            header = Path(empty_headers, missing[1])
            header.parent.mkdir(parents=True, exist_ok=True)
            header.touch()
    return None
