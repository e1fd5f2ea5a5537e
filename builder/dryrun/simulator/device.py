"""What torch and ROCm's tools answer about the simulated node. This process is its first rank."""

import contextlib
import inspect
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch
import torch.distributed as dist

from .hooks import hooks
from .made_up import Substitute
from .recorder import Unknown, named
from .state import state
from .tensors import GPU, bytes_of

_handles = itertools.count(1)
models: list[torch.nn.Module] = []
_HOST_BYTES = 1 << 46
_ROCM = "7.2.0"
_CAPABILITIES = {"gfx942": (9, 4), "gfx950": (9, 5)}
_NO_EFFECT = (
    *("set_device", "synchronize", "empty_cache", "init", "_lazy_init", "set_stream", "manual_seed", "manual_seed_all"),
    *("reset_peak_memory_stats", "ipc_collect", "set_rng_state", "set_sync_debug_mode"),
)
_COLLECTIVES = ("all_reduce", "broadcast", "barrier", "monitored_barrier", "broadcast_object_list", "reduce")


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _always(value: Any) -> Any:
    return lambda *_, **__: value


class _Properties(SimpleNamespace, Substitute):
    pass


class _Idle(Substitute):
    """A stream, an event, a graph or a pool, whose work is always done."""

    device = GPU
    device_index = 0
    priority = 0
    id = (0, 0)

    def __init__(self, *_: Any, **__: Any) -> None:
        self.cuda_stream = self.stream_id = next(_handles)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _always({"query": True, "elapsed_time": 1.0, "is_completed": True, "record_event": self}.get(name))

    def __enter__(self) -> "_Idle":
        return self

    def __exit__(self, *_: Any) -> None:
        pass

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1


class _Rccl(_Idle):
    """sglang's own binding to RCCL, which some collectives have no way around."""

    available = True
    disabled = True

    @contextlib.contextmanager
    def change_state(self, enable: bool | None = None, **_: Any) -> Iterator[None]:
        before = self.disabled
        self.disabled = enable is False
        yield
        self.disabled = before

    def outplace_all_reduce(self, tensor: Any, *_: Any, **__: Any) -> Any:
        return tensor.clone()


def group_coordinator(group: Any) -> Any:
    """A group of ranks, without the means of talking that need the others to be there."""
    start = group.__init__
    left_out = ("use_pynccl", "use_custom_allreduce", "use_message_queue_broadcaster")

    def started(self: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(start).bind(self, *args, **kwargs).arguments
        start(**{name: False if name in left_out else value for name, value in given.items()})
        if given.get("use_pynccl") and self.world_size > 1:
            self.pynccl_comm = _Rccl()

    group.__init__ = started
    return group


def weight_bytes() -> int:
    return sum({storage: size for model in models for storage, size in bytes_of(model).items()}.values())


def _simulate_cuda() -> None:
    gpu = state.job["gpu"]
    cuda = torch.cuda
    for name in ("Stream", "Event", "CUDAGraph", "MemPool", "StreamContext", "graph", "device"):
        setattr(cuda, name, type(name, (_Idle,), {}))
    cuda.ExternalStream = type("ExternalStream", (cuda.Stream,), {})
    stream = cuda.Stream()
    major, minor = _CAPABILITIES[gpu["arch"]]
    properties = _Properties(
        name=gpu["name"],
        gcnArchName=f"{gpu['arch']}:sramecc+:xnack-",
        major=major,
        minor=minor,
        total_memory=gpu["memory"],
        multi_processor_count=gpu["compute_units"],
        warp_size=64,
        max_threads_per_multi_processor=2048,
        shared_memory_per_block=gpu["lds"],
        uuid="simulated",
        is_integrated=False,
    )
    answers = {
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported", "can_device_access_peer"), True),
        **dict.fromkeys(("current_device", "memory_allocated", "memory_reserved", "max_memory_allocated"), 0),
        **dict.fromkeys(("current_stream", "default_stream"), stream),
        **dict.fromkeys(_NO_EFFECT),
        "device_count": gpu["count"],
        "get_device_name": gpu["name"],
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "is_current_stream_capturing": False,
        "graph_pool_handle": (0, 0),
        "memory_stats": {},
        "cudart": SimpleNamespace(cudaHostRegister=_always(0), cudaHostUnregister=_always(0)),
    }
    for name, value in answers.items():
        setattr(cuda, name, _always(value))
    cuda.stream = cuda.use_mem_pool = cuda.nvtx.range = lambda *_, **__: contextlib.nullcontext()
    cuda.mem_get_info = lambda *_: (max(gpu["memory"] - weight_bytes(), 0), gpu["memory"])
    torch._C._cuda_getCurrentRawStream = _always(0)
    torch.Tensor.record_stream = _nothing
    torch.from_dlpack = torch.utils.dlpack.from_dlpack = _always(Unknown())
    torch.version.hip = _ROCM
    torch.version.cuda = None
    torch.get_device_module = _always(cuda)
    torch.compile = lambda function=None, **_: function or (lambda function: function)
    generator = torch.Generator
    torch.Generator = type("Generator", (generator,), {"__new__": lambda *_, **__: generator()})
    torch.library.register_fake = lambda _, function=None, **__: function or (lambda function: function)
    torch.ops.sgl_kernel = named("sgl_kernel.ops")


def _simulate_ranks() -> None:
    """Every other rank is taken to hold what this one holds."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    start = dist.init_process_group
    new_group = dist.new_group

    def gather_objects(into: list[Any], value: Any, *_: Any, **__: Any) -> None:
        into[:] = [value] * len(into)

    def gather_tensors(into: list[Any], tensor: Any, *_: Any, **__: Any) -> None:
        for part in into:
            part.copy_(tensor)

    def gather(tensor: Any, gather_list: list[Any] | None = None, *_: Any, **__: Any) -> None:
        gather_tensors(gather_list or [], tensor)

    def gather_into(output_tensor: Any, input_tensor: Any, *_: Any, **__: Any) -> None:
        if isinstance(input_tensor, torch.Tensor) and input_tensor.numel():
            output_tensor.view(-1, input_tensor.numel()).copy_(input_tensor.reshape(1, -1))

    dist.init_process_group = lambda *_, world_size=1, rank=0, **__: start(
        "fake", store=FakeStore(), world_size=world_size, rank=rank
    )
    dist.new_group = lambda ranks=None, *_, **__: new_group(ranks, backend="fake")
    for name in (*_COLLECTIVES, "reduce_scatter", "reduce_scatter_tensor", "all_to_all_single", "all_to_all"):
        setattr(dist, name, _always(_Idle()))
    dist.all_gather_object = gather_objects
    dist.all_gather = gather_tensors
    dist.gather = gather
    dist.all_gather_into_tensor = dist.all_gather_single = gather_into


def _simulate_tools() -> None:
    gpu = state.job["gpu"]
    agent = (
        f"Agent 2\n  Name: {gpu['arch']}\n  Marketing Name: {gpu['name']}\n  Device Type: GPU\n"
        f"  Compute Unit: {gpu['compute_units']}\n  Pool Info:\n    Pool 1\n      Size: {gpu['memory'] // 1024}(0x0) KB\n"
    )
    folder = Path("rocm", "bin").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    for tool, output in {"rocminfo": agent, "hipconfig": f"{_ROCM}\n"}.items():
        (folder / tool).write_text(f"#!/bin/sh\ncat <<'END'\n{output}END\n")
        (folder / tool).chmod(0o755)
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ.get('PATH', os.defpath)}"


def _simulate_host_memory() -> None:
    """The node's is not known, so it has room for any cache. None of this machine's is taken."""
    memory = psutil.virtual_memory()._replace(total=_HOST_BYTES, available=_HOST_BYTES)
    psutil.virtual_memory = _always(memory)
    hooks["alloc_mmap"] = lambda _: lambda dims, dtype, *_, **__: torch.empty(dims, dtype=dtype, device="cpu")


def install() -> None:
    _simulate_host_memory()
    _simulate_cuda()
    _simulate_ranks()
    _simulate_tools()
