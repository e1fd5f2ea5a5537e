"""Runs inside the image, on Python 3.10: points each kernel cache into a folder, then becomes the job's command."""

import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path


def warn(message: str) -> None:
    print(f"dayzero job: warning: {message}", flush=True)


def keep_kernels(kept: Path) -> None:
    """A cache starts as a copy of the image's own, so that what the image has built ahead is still used."""
    home = Path.home()
    spec = importlib.util.find_spec("aiter")
    jit = Path(spec.origin).with_name("jit") if spec and spec.origin else None
    built_ahead = jit / "flydsl_cache" if jit and (jit / "flydsl_cache").is_dir() else None
    usual_places = {
        "TRITON_CACHE_DIR": home / ".triton/cache",
        "TVM_FFI_CACHE_DIR": home / ".cache/tvm-ffi",
        "TILELANG_CACHE_DIR": home / ".tilelang/cache",
        "SGLANG_CACHE_DIR": home / ".cache/sglang",
        "FLYDSL_RUNTIME_CACHE_DIR": built_ahead or home / ".flydsl/cache",
        "AITER_ROOT_DIR": home / ".aiter",
        "AITER_JIT_DIR": None,
        "TORCHINDUCTOR_CACHE_DIR": None,
    }
    for variable, usual in usual_places.items():
        if variable in os.environ:  # the image or the profile has chosen
            continue
        folder = kept / variable
        unfinished = kept / "unfinished"
        if usual and usual.is_dir() and not folder.exists():
            shutil.rmtree(unfinished, ignore_errors=True)
            shutil.copytree(usual, unfinished, symlinks=True)
            unfinished.rename(folder)
        folder.mkdir(parents=True, exist_ok=True)
        if variable == "AITER_JIT_DIR" and jit:  # with this set, aiter looks for its modules nowhere else
            for module in jit.glob("*.so"):
                if not os.path.lexists(folder / module.name):
                    (folder / module.name).symlink_to(module)
        os.environ[variable] = str(folder)
    # aiter waits for ever on a lock file that a stopped server left. No other job uses this folder now.
    for pattern in ("lock", "lock_*", "*.lock"):
        for lock in kept.glob(f"AITER_*/**/{pattern}"):
            if lock.is_file() and not lock.stat().st_size:
                lock.unlink()


def allow_for_fewer_cpus() -> None:
    """sglang pins each rank to a share of all the node's CPUs, and stops if it may not use one of them."""
    ours = len(os.sched_getaffinity(0))
    every = os.cpu_count() or 0
    if ours < every and os.environ.get("SGLANG_SET_CPU_AFFINITY", "").lower() in ("1", "true"):
        os.environ["SGLANG_SET_CPU_AFFINITY"] = "0"
        warn(f"the job has {ours} of the node's {every} CPUs, so SGLANG_SET_CPU_AFFINITY is off; speeds may differ")


def main(folder: str, *command: str) -> None:
    try:
        keep_kernels(Path(folder or tempfile.mkdtemp()))
    except OSError as error:
        warn(f"compiled kernels are not kept for the next server: {error}")
    allow_for_fewer_cpus()
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
