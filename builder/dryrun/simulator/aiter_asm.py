"""aiter's choice among its assembly kernels.

That code is plain C++ for the host: it checks the sizes, and looks for a kernel in the list for the architecture.
So it is compiled here against `hip_runtime.h`, which launches nothing, and is given the real arguments.
"""

import functools
import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .aiter_source import build_settings, meta_folder, sources_of
from .blame import Refused
from .events import NotChecked
from .reporting import emit
from .state import state
from .tensors import as_dispatched

_HEADER = Path(__file__).with_name("hip_runtime.h")
_REFUSAL = re.compile(r"\[AITER\] \S*?(csrc/\S+:\d+) (.*)")
_KERNEL_FILE = re.compile(r"failed to open (\S+\.co)")
_SECONDS_FOR_A_CALL = 20
_MOST_KERNELS_IN_A_CALL = 8
_passed: set[str] = set()


class _CannotRun(Exception):
    pass


def _run(command: list[Any]) -> None:
    env = {**os.environ, "AITER_GPU_ARCHS": state.job["gpu"]["arch"]}
    finished = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", check=False)
    if finished.returncode:
        lines = finished.stderr.splitlines() or [""]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise _CannotRun(f"its host code does not build here: {cause.replace(f'{meta_folder()}/', '')[:200]}")


def _compile(module: str, lists: list[str], library: Path) -> None:
    compiler = next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None)
    if compiler is None:
        raise _CannotRun("there is no C++ compiler; install g++ or clang++")
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        for header in ("hip/hip_runtime.h", "hip/hip_fp16.h", "ck_tile/core.hpp"):
            Path(folder, header).parent.mkdir(exist_ok=True)
            Path(folder, header).write_text(f'#include "{_HEADER}"\n')
        for name in lists:
            _run([sys.executable, meta_folder() / "hsa" / "codegen.py", "-m", name, "--output_dir", folder])
        options = [
            "-std=c++20",
            "-w",
            "-shared",
            "-fPIC",
            "-DENABLE_CK=1",
            f"-I{folder}",
            f"-I{meta_folder()}/csrc/include",
        ]
        _run([compiler, *options, "-o", f"{folder}/built", "-x", "c++", *sources_of(module)])
        os.replace(f"{folder}/built", library)


@functools.cache
def _provide(module: str, jit_folder: str) -> str | None:
    """Puts the module where aiter loads it from. Returns why it cannot be had, if so."""
    meta = meta_folder()
    lists = re.findall(r"codegen\.py -m (\w+)", build_settings(module))
    tables = [file for name in lists for file in meta.glob(f"hsa/*/{name}/**/*.csv")]
    files = [_HEADER, *sources_of(module), *sorted([*tables, *meta.glob("csrc/include/*.h"), *meta.glob("hsa/*.py")])]
    digest = hashlib.sha256(b"".join([state.job["gpu"]["arch"].encode(), *map(Path.read_bytes, files)])).hexdigest()
    library = Path(state.job["kernel_cache"] or os.getcwd(), f"{module}-{digest[:24]}.so")
    try:
        if not library.exists():
            _compile(module, lists, library)
    except _CannotRun as error:
        return str(error)
    Path(jit_folder, f"{module}.so").unlink(missing_ok=True)
    Path(jit_folder, f"{module}.so").symlink_to(library)
    return None


def _complaint_of(call: Callable[[], Any]) -> str | None:
    """In a fork, since a check that fails aborts the process."""
    gpu = state.job["gpu"]
    with tempfile.TemporaryFile() as log:
        if not (child := os.fork()):
            os.dup2(log.fileno(), 2)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_SECONDS_FOR_A_CALL)
            os.environ.update(AITER_ASM_DIR=os.path.abspath("hsa"), SIMULATED_ARCH=gpu["arch"])
            os.environ.update(SIMULATED_CUS=str(gpu["compute_units"]), SIMULATED_LDS=str(gpu["lds"]))
            try:
                call()
            except BaseException as error:
                os.write(2, f"\n{type(error).__name__}: {error}\n".encode())
                os._exit(1)
            os._exit(0)
        _, status = os.waitpid(child, 0)
        log.seek(0)
        return (log.read().decode(errors="replace").strip() or f"status {status}") if status else None


def _choose(name: str, call: Callable[[], Any]) -> str | None:
    """Raises aiter's refusal. Returns why there is no answer, if so."""
    for _ in range(_MOST_KERNELS_IN_A_CALL):
        complaint = _complaint_of(call)
        if complaint is None:
            return None
        if not (chosen := _KERNEL_FILE.search(complaint)):
            break
        # The kernels' own files are not fetched: they take 100 MB, and none is launched.
        Path(chosen[1]).parent.mkdir(parents=True, exist_ok=True)
        Path(chosen[1]).write_bytes(b"\0")
    if refusal := _REFUSAL.search(str(complaint)):
        raise Refused(f"aiter's {name} stops on {state.job['gpu']['arch']}: {refusal[2].strip()} ({refusal[1]})")
    last = str(complaint).splitlines()[-1]
    if last.startswith((f"TypeError: {name}:", "AssertionError: Unsupported dtype")):
        raise Refused(f"aiter's {name} stops with {last}")
    return f"it stopped here with {last[:200]}"


@functools.cache
def _only_chooses(module: str) -> bool:
    """Whether it holds no kernel's source."""
    sources = [file.name for file in sources_of(module) if "pybind" not in file.name]
    return bool(sources) and all(name.startswith("asm_") for name in sources)


def _outline(value: Any) -> Any:
    return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else value


def chooser(
    core: dict[str, Any], module: str, name: str, stub: Callable[..., Any], uses_ctypes: bool
) -> Callable[[Any, Any], None]:
    """`core` holds the names of aiter's jit/core.py. For a module of another kind, the result does nothing."""

    def choose_kernel(args: Any, kwargs: Any) -> None:
        if not _only_chooses(module):
            return
        question = repr([name, *map(_outline, args), {key: _outline(value) for key, value in kwargs.items()}])
        if question in _passed:
            return
        if uses_ctypes and "_ctypes_call" in core:
            call = functools.partial(core["_ctypes_call"](stub, name, module), *map(as_dispatched, args))
            call = functools.partial(call, **{key: as_dispatched(value) for key, value in kwargs.items()})
            obstacle = _provide(module, core["get_user_jit_dir"]()) or _choose(name, call)
        else:
            obstacle = "in this aiter, the choice is made by code that needs ROCm's torch"
        if obstacle:
            emit(NotChecked(f"whether aiter has an assembly kernel for {name}: {obstacle}", may_pass_later=uses_ctypes))
        _passed.add(question)

    return choose_kernel
