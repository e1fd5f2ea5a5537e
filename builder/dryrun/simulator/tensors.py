"""Tensors on the simulated GPU. A small one holds zeros, so that sglang's bookkeeping works; a large one holds nothing."""

import enum
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from . import made_up
from .blame import Refused, resting_on
from .recorder import Name, Unknown, is_unknown

_SMALL = 1 << 17  # elements
_LARGEST_COMPUTED = 1 << 23
_LARGEST_READ = 1 << 26
GPU = torch.device("cuda", 0)
_CPU = torch.device("cpu")
_META = torch.device("meta")
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_NEED_VALUES = {
    *("item", "tolist", "numpy", "nonzero", "unique", "unique_consecutive", "masked_select", "equal", "allclose"),
    *("__bool__", "__int__", "__float__", "__index__", "__array__", "__format__", "__contains__", "bincount"),
}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ior__", "__iand__"}
_ABOUT_SHAPE = {"size", "dim", "numel", "stride", "element_size", "is_contiguous", "__len__", "untyped_storage"}
watchers: list[Callable[[str, list[torch.Tensor], torch.Tensor | None], None]] = []
custom_ops: dict[str, Callable[..., Any]] = {}


def _tensors_in(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor | Unknown):
            yield value
        elif isinstance(value, tuple | list) and value and not isinstance(value[0], int | float):
            yield from _tensors_in(value)
        elif isinstance(value, tuple):
            yield from (part for part in value if isinstance(part, torch.Tensor | Unknown))


def _mapped(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(_mapped(change, part) for part in value)
    if type(value) is dict:
        return {key: _mapped(change, part) for key, part in value.items()}
    return value


def place_of(tensor: torch.Tensor) -> torch.device:
    place: torch.device = getattr(tensor.untyped_storage(), "place", None) or tensor.device
    return place


def _zeros(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    """Through bytes, since the CPU cannot fill some of the packed types."""
    tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    tensor.untyped_storage().fill_(0)
    return tensor


def _with_values(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_meta:
        return tensor
    if tensor.numel() > _LARGEST_READ:
        raise MemoryError(f"the values of a tensor of shape {tuple(tensor.shape)} are asked for")
    return _zeros(tensor.shape, tensor.dtype)


def _without_values(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _placed(tensor: torch.Tensor, place: torch.device) -> torch.Tensor:
    storage = tensor.untyped_storage()
    if hasattr(storage, "place"):  # a view
        return tensor
    if tensor.is_meta and place != _META and storage.nbytes() <= _SMALL * tensor.element_size():
        tensor = _zeros(tensor.shape, tensor.dtype)
    tensor.untyped_storage().place = place
    return tensor


def _as_place(device: Any) -> torch.device:
    kind = "cuda" if isinstance(device, int) else torch.device(device).type
    return {"cuda": GPU, "meta": _META}.get(kind, _CPU)


def _create(function: Any, name: str, args: Any, kwargs: dict[str, Any], place: torch.device) -> Any:
    if name in _FROM_DATA:
        source = args[-1] if args else None
        if isinstance(source, torch.Tensor) and name != "new_tensor":
            return _move(source, place, kwargs.get("dtype"), copy=name == "tensor")
        return _placed(function(*_mapped(_with_values, args), **{**kwargs, "device": _CPU}), place)
    kwargs.pop("generator", None)
    made = function(*args, **{**kwargs, "device": _META})
    if place != _META and made.numel() <= _SMALL and "empty" not in name and "zeros" not in name:
        made = function(*args, **{**kwargs, "device": _CPU})
    return _placed(made, place)


def _move(tensor: torch.Tensor, place: torch.device, dtype: torch.dtype | None, copy: bool = False) -> torch.Tensor:
    dtype = dtype or tensor.dtype
    if place == place_of(tensor) and dtype == tensor.dtype and not copy:
        return tensor
    if tensor.is_meta or place == _META:
        return _placed(torch.empty_like(tensor, dtype=dtype, device=_META), place)
    return _placed(tensor.to(dtype, copy=True), place)


def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    device = kwargs.get("device")
    dtype = kwargs.get("dtype")
    for value in args:
        if isinstance(value, torch.Tensor):
            device = place_of(value)
            dtype = value.dtype
        elif isinstance(value, torch.dtype):
            dtype = value
        elif isinstance(value, str | torch.device | int) and not isinstance(value, bool):
            device = value
    return _move(tensor, place_of(tensor) if device is None else _as_place(device), dtype, kwargs.get("copy", False))


def _set_data(tensor: torch.Tensor, data: Any) -> None:
    if not isinstance(data, torch.Tensor):
        return  # a recorded function gave it: the layout changes, and the shape stays
    if tensor.is_meta == data.is_meta:
        tensor.data = data
    else:
        torch._C._swap_tensor_impl(tensor, torch.Tensor._make_subclass(type(tensor), data.detach(), False))


def _set_storage(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """`Tensor.set_`, which torch does not show to a mode. The new storage may be one with no values."""
    source = args[0] if args else kwargs.get("source", tensor)
    with torch._C.DisableTorchFunction():
        pattern = torch.empty(0, dtype=tensor.dtype, device=source.device)
        _set_data(tensor, torch._C.TensorBase.set_(pattern, *args, **kwargs))
    return tensor


def _address(tensor: torch.Tensor) -> int:
    """A tensor with no values has none of its own, and code takes two at one address for the same."""
    if not tensor.is_meta:
        return int(tensor.data_ptr())
    return int((tensor.untyped_storage()._cdata << 8) + tensor.storage_offset() * tensor.element_size())


_ANSWERS: dict[str, Callable[..., Any]] = {
    "device": place_of,
    "is_cuda": lambda tensor: place_of(tensor) == GPU,
    "is_cpu": lambda tensor: place_of(tensor) == _CPU,
    "is_meta": lambda tensor: place_of(tensor) == _META,
    "get_device": lambda tensor: 0 if place_of(tensor) == GPU else -1,
    "data_ptr": _address,
    "is_pinned": lambda tensor: True,
    "pin_memory": lambda tensor: tensor,
    "to": _to,
    "cuda": lambda tensor, *_, **__: _move(tensor, GPU, None),
    "cpu": lambda tensor: _move(tensor, _CPU, None),
    "type_as": lambda tensor, other: _to(tensor, other),
}


def _if_it_grows_large(function: Any, name: str, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
    """Small tensors can broadcast to gigabytes, as a mask of each token against each other does."""
    may_broadcast = len(tensors) > 1 and math.prod(tensor.numel() for tensor in tensors) > _LARGEST_COMPUTED
    if name in _NEED_VALUES or not (may_broadcast or name in ("pad", "repeat")):
        return None
    try:
        result = function(*_mapped(_without_values, args), **_mapped(_without_values, kwargs))
    except (NotImplementedError, RuntimeError):  # its shape depends on the values, or the real call fails too
        return None
    return result if isinstance(result, torch.Tensor) and result.numel() > _LARGEST_COMPUTED else None


def _compute(function: Any, name: str, args: Any, kwargs: Any, tensors: list[torch.Tensor], changed: Any) -> Any:
    if not any(tensor.is_meta for tensor in tensors):
        if changed is None and (large := _if_it_grows_large(function, name, args, kwargs, tensors)) is not None:
            return large
        try:
            return function(*args, **kwargs)
        except (NotImplementedError, IndexError, RuntimeError):
            # The CPU lacks the type, or the zeros are out of range. A wrong shape fails again below.
            if name in _NEED_VALUES:
                raise
    elif name in _NEED_VALUES:
        return function(*_mapped(_with_values, args), **_mapped(_with_values, kwargs))
    has_mask = name in ("__getitem__", "__setitem__") and any(t.dtype == torch.bool for t in _tensors_in(args[1:2]))
    if changed is not None and (has_mask or name in ("fill_", "zero_", "uniform_", "normal_")):
        return None if name == "__setitem__" else changed
    if has_mask:
        return function(_without_values(args[0]), _mapped(_with_values, args[1]))
    if name == "copy_":
        args[1].expand(changed.shape)  # raises as the copy would
        return changed
    result = function(*_mapped(_without_values, args), **_mapped(_without_values, kwargs))
    return result if changed is None or result is None else changed


def _device_to_create_on(function: Any, name: str, tensors: list[Any], kwargs: dict[str, Any]) -> Any:
    """None for a function that computes, and creates nothing."""
    if kwargs.get("device") is not None:
        return kwargs["device"]
    if function in _device._device_constructors():
        return _device.CURRENT_DEVICE or (place_of(tensors[0]) if tensors and name in _FROM_DATA else _CPU)
    if name.startswith("new_") or name.endswith("_like"):
        return place_of(tensors[0])
    return None


def _on_the_inputs_device(result: Any, tensors: list[torch.Tensor], changed: Any) -> Any:
    places = {place_of(tensor) for tensor in tensors}
    place = next((each for each in (_META, GPU) if each in places), _CPU)

    def placed(value: Any) -> Any:
        return _mapped(lambda tensor: _placed(tensor, place), value)

    is_named_tuple = isinstance(result, tuple) and type(result) is not tuple and not isinstance(result, torch.Size)
    if is_named_tuple:
        return type(result)([placed(part) for part in result])
    return placed(result) if changed is None else result


def _operate(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = list(_tensors_in([*args, *kwargs.values()]))
    is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    changed = tensors[0] if is_in_place and tensors else kwargs.get("out")
    if any(isinstance(value, Unknown) for value in tensors) or any(isinstance(value, Name) for value in args):
        return Unknown() if changed is None else changed
    for watcher in watchers:
        watcher(name, tensors, changed)
    if name in _NEED_VALUES and (made_up.has(tensors, made_up.VALUES) or any(tensor.is_meta for tensor in tensors)):
        made_up.note_reading()
    result = _result_of(function, name, args, kwargs, tensors, changed)
    made_up.hand_on(tensors, result, changed, name.startswith("new_") or name.endswith("_like"))
    return result


def _result_of(function: Any, name: str, args: Any, kwargs: dict[str, Any], tensors: list[Any], changed: Any) -> Any:
    if name in _ANSWERS:
        return _ANSWERS[name](*args, **kwargs)
    kwargs.pop("pin_memory", None)
    device = _device_to_create_on(function, name, tensors, kwargs)
    if device is not None and changed is None:
        return _create(function, name, args, kwargs, _as_place(device))
    if not tensors:
        kwargs.pop("device", None)
        return function(*args, **kwargs)
    return _on_the_inputs_device(_compute(function, name, args, kwargs, tensors, changed), tensors, changed)


def as_dispatched(value: Any) -> Any:
    """A schema has no enums, so torch hands an operator the number."""
    return int(value.value) if isinstance(value, enum.Enum) and hasattr(value, "__index__") else value


def _check_schema(schema: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """As torch's dispatcher does before it calls a custom operator."""
    values = [*args, *kwargs.values()]
    if is_unknown(values) or any(isinstance(value, made_up.Substitute) for value in values):
        return
    with resting_on(*values):
        try:
            torch._C._check_schema_allow_fake_script_object(schema, *args, **kwargs)
        except RuntimeError as error:
            raise Refused(f"RuntimeError: {str(error).splitlines()[0].partition(' Declaration:')[0]}") from None


class SimulatedGpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = dict(kwargs or {})
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            return _ANSWERS.get(attribute, function)(*args)
        if name == "__set__":
            return _set_data(*args) if getattr(function.__self__, "__name__", "") == "data" else function(*args)
        if name in _ABOUT_SHAPE or name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        operator = getattr(function, "_qualified_op_name", None) or getattr(function, "_name", "")
        if operator in custom_ops:
            _check_schema(getattr(function, "default", function)._schema, args, kwargs)
            with self:
                return custom_ops[operator](
                    *map(as_dispatched, args), **{k: as_dispatched(v) for k, v in kwargs.items()}
                )
        return _operate(function, name, args, kwargs)


def bytes_of(model: torch.nn.Module) -> dict[int, int]:
    """The size of each storage that the model keeps on the GPU."""
    with torch._C.DisableTorchFunction():
        storages = [tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers())]
        return {id(storage): storage.nbytes() for storage in storages if getattr(storage, "place", None) == GPU}


def install() -> None:
    SimulatedGpu().__enter__()
    start = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]
    register = torch.library.Library.impl

    def start_in_mode(thread: threading.Thread) -> None:
        with SimulatedGpu():
            start(thread)

    def register_and_keep(library: Any, name: Any, implementation: Any, dispatch_key: str = "", **options: Any) -> Any:
        """sglang wraps its GPU code in custom operators. That code is what must run, not their shape rules."""
        if dispatch_key == "CUDA" and isinstance(name, str):
            custom_ops[name if "::" in name else f"{library.ns}::{name}"] = implementation
        return register(library, name, implementation, dispatch_key, **options)

    threading.Thread._bootstrap_inner = start_in_mode  # type: ignore[attr-defined]
    torch.library.Library.impl = register_and_keep
    torch.Tensor.set_ = _set_storage
