"""Running a built model as far as it will go, one layer of each kind."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from . import made_up
from .blame import described, is_our_fault
from .events import BuiltLayer, ModelBuilt, PassRun
from .hooks import sglangs
from .recorder import Unknown, is_unknown
from .reporting import emit
from .state import state
from .statements import sglang_survives
from .tensors import GPU
from .vision import encode_an_image

_TOKENS = 8  # for a layer that no pass reached
batch: dict[str, Any] = {"tokens": _TOKENS, "hidden_size": 0, "dtype": torch.bfloat16}


def kind_of(module: Any) -> str | None:
    names = {base.__name__ for base in type(module).__mro__}
    kinds = {
        "FusedMoE": "moe",
        "LinearBase": "linear",
        "RadixAttention": "attention",
        "RadixLinearAttention": "linear attention",
    }
    return next((kind for name, kind in kinds.items() if name in names), None)


def family_of(name: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".N", name)


def _scheme_of(module: Any) -> str:
    return type(getattr(module, "scheme", None) or getattr(module, "quant_method", None)).__name__


def _loads_quantised(module: Any) -> bool:
    """By its weights, since some schemes take plain ones and quantise them after loading."""
    return any(weight.itemsize == 1 or not weight.dtype.is_floating_point for weight in module.parameters(False))


def describe(model: Any) -> None:
    layers = []
    looked_up_as = {}
    for name, module in model.named_modules():
        kind = kind_of(module)
        if kind in ("linear", "moe"):
            shared = getattr(module, "num_fused_shared_experts", 0) or 0
            layers.append(BuiltLayer(name, kind, _scheme_of(module), _loads_quantised(module), int(shared)))
        if "looked_up_as" in vars(module):
            looked_up_as[name] = vars(module)["looked_up_as"]
    classes = {(type(module).__module__, type(module).__name__) for module in model.modules()}
    built = ModelBuilt(
        role=state.role,
        architecture=type(model).__name__,
        module=type(model).__module__,
        layers=layers,
        classes=sorted(pair for pair in classes if pair[0].startswith("sglang.")),
        fused_projections=dict(getattr(model, "packed_modules_mapping", None) or {}),
        looked_up_as=looked_up_as,
    )
    emit(built)


def _activations(width: int) -> torch.Tensor:
    return made_up.mark(torch.empty((batch["tokens"], width), dtype=batch["dtype"], device=GPU), made_up.SHAPE)


def _input_width(module: Any) -> int:
    width: int = getattr(module, "input_size_per_partition", None) or module.input_size
    return width


def _linear(module: Any, forward: Callable[..., Any], x: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A linear layer knows its sizes, so a pass that lost its shapes finds them again here."""
    if x is None or is_unknown(x):
        x = _activations(_input_width(module))
    result = forward(x, *args, **kwargs)
    if not is_unknown(result):
        return result
    x = x[0] if isinstance(x, tuple) else x
    width = getattr(module, "output_size_per_partition", None) or module.output_size
    return x.new_empty((*x.shape[:-1], width), dtype=batch["dtype"]), None


def _hidden_size(module: Any) -> int:
    size: int = getattr(module, "hidden_size_unpadded", None) or module.hidden_size
    return size


def _routing(module: Any, tokens: int) -> Any:
    shape = (tokens, module.top_k or module.moe_runner_config.top_k)
    weights = torch.zeros(shape, dtype=torch.float32, device=GPU)
    ids = torch.zeros(shape, dtype=torch.int32, device=GPU)
    return sglangs("StandardTopKOutput")(weights, ids, torch.zeros((tokens, module.num_experts), device=GPU))


def _moe(
    module: Any,
    forward: Callable[..., Any],
    hidden_states: Any = None,
    topk_output: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if hidden_states is None or is_unknown(hidden_states):
        hidden_states = _activations(_hidden_size(module))
    if topk_output is None or is_unknown(topk_output[:2] if isinstance(topk_output, tuple) else topk_output):
        topk_output = _routing(module, len(hidden_states))
    result = forward(hidden_states, topk_output, *args, **kwargs)
    return torch.empty_like(hidden_states) if isinstance(result, Unknown) else result


def _norm(module: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    weight = getattr(module, "weight", None)
    if isinstance(weight, torch.Tensor) and weight.shape == (batch["hidden_size"],):
        args = tuple(_activations(len(weight)) if isinstance(value, Unknown) else value for value in args)
    return forward(*args, **kwargs)


def _attention(module: Any, forward: Callable[..., Any], q: Any, k: Any, *args: Any, **kwargs: Any) -> Any:
    def heads(count: int, rope: Any) -> torch.Tensor:
        width = module.qk_head_dim if rope is None else module.v_head_dim
        return _activations(count * width).view(-1, count, width)

    if isinstance(q, Unknown):
        q = heads(module.tp_q_head_num, kwargs.get("q_rope"))
    if isinstance(k, Unknown):
        k = heads(module.tp_k_head_num, kwargs.get("k_rope"))
    result = forward(q, k, *args, **kwargs)
    if not isinstance(result, Unknown):
        return result
    return q.new_empty((len(q), module.tp_q_head_num * module.v_head_dim), dtype=batch["dtype"])


def _rotary(module: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """It gives back the query and the key, rotated."""
    result = forward(*args, **kwargs)
    return args[1:3] if is_unknown(result) and len(args) >= 3 else result


def _plain(module: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _way_of(module: Any) -> Callable[..., Any]:
    by_kind: dict[str | None, Callable[..., Any]] = {"linear": _linear, "moe": _moe, "attention": _attention}
    if kind_of(module) in by_kind:
        return by_kind[kind_of(module)]
    if "Norm" in type(module).__name__:
        return _norm
    return _rotary if "Rotary" in type(module).__name__ else _plain


def _signature(layer: Any) -> Any:
    """Layers with the same parts, types and switches take the same way."""
    switches = [value for module in layer.modules() for value in vars(module).values() if isinstance(value, bool)]
    parts = [(type(module), _scheme_of(module)) for module in layer.modules()]
    return tuple(parts), tuple(switches), tuple((p.shape, p.dtype) for p in layer.parameters())


class Watched:
    """A model whose every module is called through us, so that one that fails does not end the pass."""

    def __init__(self, model: Any, config: Any) -> None:
        self.model = model
        self.config = config
        self.role = state.role
        self.largest_batch = 0  # in tokens
        batch.update(hidden_size=config.hidden_size, dtype=config.dtype)
        self.called: set[Any] = set()
        self._results: dict[Any, Any] = {}
        self._repeats = self._find_repeats()
        skipped = {part for layer in self._repeats for part in layer.modules()}
        self.kinds = {module: name for name, module in model.named_modules() if module not in skipped}
        for layer, family in self._repeats.items():
            layer.forward = functools.partial(self._pass_on, family)
        for module, name in self.kinds.items():
            module.forward = self._guarded(module, name)

    def _find_repeats(self) -> dict[Any, Any]:
        repeats = {}
        firsts: dict[Any, Any] = {}
        for name, module in self.model.named_modules():
            if re.search(r"(layers|blocks)\.\d+$", name):
                first = firsts.setdefault((family_of(name), _signature(module)), module)
                if first is not module:
                    repeats[module] = family_of(name)
        return repeats

    def _pass_on(self, family: str, *_: Any, **__: Any) -> Any:
        return self._results.get(family, Unknown())

    def _guarded(self, module: Any, name: str) -> Callable[..., Any]:
        forward = module.forward
        kind = kind_of(module)
        run = _way_of(module)

        @functools.wraps(forward)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if module is self.model:
                self._begin_pass(inspect.signature(forward).bind(*args, **kwargs).arguments)
            if kind:
                self.called.add(module)
                state.layer = family_of(name)
            try:
                result = run(module, forward, *args, **kwargs)
            except Exception as error:
                if not is_our_fault(error) and sglang_survives(error):
                    raise
                emit(replace(described(error), layer=family_of(name)))
                state.has_failed = True
                result = Unknown()
            finally:
                if kind:
                    state.layer = None
            self._results[family_of(name)] = result
            return result

        return guarded

    def _begin_pass(self, arguments: dict[str, Any]) -> None:
        state.role = self.role
        state.stage = "forward"
        ids = arguments.get("input_ids")
        forward_batch = arguments.get("forward_batch")
        batch["tokens"] = len(ids) if isinstance(ids, torch.Tensor) else _TOKENS
        state.has_failed = False
        self.largest_batch = max(self.largest_batch, batch["tokens"])
        emit(PassRun(self.role, getattr(getattr(forward_batch, "forward_mode", None), "name", ""), batch["tokens"]))

    def call_the_rest(self) -> None:
        """A MoE layer that no pass reached still has its key. Attention reads some linear layers without a call."""
        state.role = self.role
        state.stage = "forward"
        batch.update(tokens=_TOKENS)
        state.has_failed = False
        for module in self.kinds:
            if module not in self.called and kind_of(module) == "moe":
                module.forward()
        if self.role == "target":
            encode_an_image(self.model, self.config)
