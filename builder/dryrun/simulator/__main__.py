import gc
import importlib.util
import json
import os
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import reporting
from .events import GPU_LIBRARIES, CallSite, Error
from .state import state

_KEPT = ("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
# Slow to import, and wanted by each of sglang's processes.
_SHARED = (
    *("transformers.modeling_utils", "transformers.processing_utils", "transformers.models.auto.modeling_auto"),
    *("openai.types.responses", "fastapi", "xgrammar", "compressed_tensors", "zmq", "aiohttp"),
)


def _stay_on_this_machine() -> None:
    connect = socket.socket.connect

    def connect_here(self: socket.socket, address: Any) -> None:
        if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1", "localhost"):
            raise OSError(f"a dry run does not connect to {address[0]}")
        connect(self, address)

    socket.socket.connect = connect_here  # type: ignore[method-assign, assignment]


def _folder_of(package: str) -> str | None:
    spec = importlib.util.find_spec(package)
    return next(iter(spec.submodule_search_locations or ()), None) if spec else None


def _find_the_images_packages(job: dict[str, Any]) -> None:
    """Its sglang, aiter and Triton run. Its other GPU libraries need a GPU to be imported, so their source is read."""
    job["packages"] = {"sglang": _folder_of("sglang") or "/no/sglang"}
    for name in GPU_LIBRARIES:
        if (folder := _folder_of(name)) is None:
            job["absent"].append(name)
            job["declared"][name] = os.devnull
        elif name in ("aiter", "triton"):
            job["packages"][name] = folder
        else:
            job["declared"][name] = os.path.dirname(folder)


def _settle_in(folder: Path) -> dict[str, Any]:
    job: dict[str, Any] = json.loads((folder / "job.json").read_bytes())
    state.job = job
    job["folder"] = str(folder)
    reporting.open_channel(str(folder / "events.jsonl"))
    if job["keeps_environment"]:
        _find_the_images_packages(job)
    sys.path[1:1] = job["sites"]
    os.chdir(tempfile.mkdtemp())
    if not job["keeps_environment"]:
        kept = {name: os.environ[name] for name in _KEPT if name in os.environ}
        os.environ.clear()
        os.environ.update(kept)
    os.environ.update(job["env"], HOME=os.getcwd(), TMPDIR=os.getcwd(), AITER_JIT_DIR=os.getcwd())
    return job


def main() -> None:
    job = _settle_in(Path.cwd())
    _stay_on_this_machine()
    gc.disable()  # it would take a quarter of the time, and find little
    try:
        # Before the GPU is simulated, since these ask the real one when they are imported.
        import torch
        import torch._dynamo
        import torchvision  # noqa: F401

        from . import device
    except ImportError as error:
        reporting.emit(Error("ours", "set-up", "target", reporting.in_a_line(error), CallSite()))
        return

    from . import (
        aiter_calls,
        answers,
        configs,
        imports,
        libraries,
        processes,
        proof,
        registry,
        sampling,
        server,
        tensors,
    )

    torch.set_num_threads(1)
    if "command" in job:
        from . import aiter_ops, tuner

        for part in (libraries, device, tensors, aiter_ops, tuner):
            part.install()
        processes.run_in_turn(tuner.run)
        return
    parts = [libraries, device, tensors, answers, imports, aiter_calls, configs, registry, sampling, server]
    if "aiter" in job["packages"]:
        parts += [importlib.import_module(name, __package__) for name in (".aiter_ops", ".aiter_keys")]
    if "triton" in job["packages"]:
        parts.append(importlib.import_module(".triton_kernels", __package__))
    for part in parts:
        part.install()
    for name in _SHARED:
        with suppress(Exception):  # sglang's own import of it will say so
            importlib.import_module(name)
    if "proof" in job:
        processes.run_in_turn(proof.run)
    else:
        processes.run_in_turn(server.import_each if "imports" in job else server.launch)


main()
reporting.leave()
