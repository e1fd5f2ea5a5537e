"""What a proof imports. A proof that ends normally has shown that the fault is absent."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

FAULT_PRESENT = 1
COULD_NOT_RUN = 125


def fault(evidence: str) -> NoReturn:
    """End the proof: the fault is there."""
    sys.stdout.write(f"{evidence}\n")
    sys.exit(FAULT_PRESENT)


def cannot_run(reason: str) -> NoReturn:
    """End the proof without a verdict."""
    sys.stdout.write(f"{reason}\n")
    sys.exit(COULD_NOT_RUN)


def package_dir() -> Path:
    """A private copy of the package under test; it is also first on the import path."""
    return Path(os.environ["DAYZERO_PACKAGE_DIR"])


def gpu() -> str:
    return os.environ["DAYZERO_GPU"]


def compile_for_rocm(files: Sequence[str], wrappers: Sequence[str] = (), flags: Sequence[str] = ()) -> bytes:
    """The code object of JIT kernel files under csrc/. A CUDA-only header is the fault. Needs `# needs: hip`."""
    from builder.proofs.hip import compile_kernel, jit_root
    from builder.proofs.toolchain import find_toolchain
    from builder.support.cache import Cache, default_cache_root

    toolchain = find_toolchain(Cache(default_cache_root()))
    root = jit_root(package_dir())
    if toolchain is None:
        cannot_run("there is no HIP compiler; the proof needs the line `# needs: hip`")
    if root is None or not all((root / "csrc" / file).is_file() for file in files):
        cannot_run(f"this sglang has no JIT kernel {', '.join(files)}")
    compiled = compile_kernel(toolchain, root, gpu(), files, wrappers, flags)
    if compiled.cuda_headers:
        missing = next((error for error in compiled.errors if "file not found" in error), None)
        fault(missing or f"it includes {compiled.cuda_headers[0]}, which ROCm lacks")
    if compiled.code_object is None:
        cannot_run(f"{toolchain.description} stops for another reason: {compiled.errors[0]}")
    return compiled.code_object
