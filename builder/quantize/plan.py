"""What each tensor will become, worked out from the headers alone."""

import copy
import fnmatch
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from builder.audit.quant import USUAL_FUSIONS
from builder.dryrun.model_files import Shapes
from builder.quantize.fp8_source import Fp8Scales, fp8_scales
from builder.quantize.quark import Quark, QuarkTemplate
from builder.quantize.source import Source
from builder.support.errors import BadInput
from builder.support.shorten import first_names
from builder.support.suggest import did_you_mean

_MX_BLOCK = 32
_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
# The head and the routers, which all of Quark's templates leave alone.
_WITHOUT_A_TEMPLATE = QuarkTemplate(["*lm_head", "*.gate", "*router*", "*shared_expert_gate"], {})


def bytes_of(shapes: Shapes) -> int:
    bits = {dtype: int(found[0]) if (found := re.search(r"\d+", dtype)) else 8 for dtype, _ in shapes.values()}
    return sum(math.prod(shape) * bits[dtype] // 8 for dtype, shape in shapes.values())


def group_of(module: str) -> str:
    """sglang holds a layer's routed experts in one format, and so each set of projections that it fuses."""
    if found := re.match(r"(.*\.experts)\.\d+\.", module):
        return found[1]
    parent, _, last = module.rpartition(".")
    return next((f"{parent}.{whole}" for whole, parts in USUAL_FUSIONS.items() if last in parts), module)


class _Tensor(NamedTuple):
    """As Quark sees it, after it has split fused experts."""

    file: str
    origin: str
    name: str
    dtype: str
    shape: list[int]

    @property
    def module(self) -> str | None:
        """None for what Quark never quantises."""
        module, _, last = self.name.rpartition(".")
        is_linear = last == "weight" and len(self.shape) >= 2 and not module.endswith("norm") and "embed" not in module
        return module if is_linear and module else None


@dataclass
class ShardPlan:
    file: str
    is_fp8: bool
    inputs: list[str]
    scales: dict[str, tuple[str, str]]
    outputs: dict[str, tuple[str, list[int]]] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # for each quantised tensor, the one that it is made from
    exclude: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    source: Source
    settings: Mapping[str, Any]  # for every shard
    quantization: Mapping[str, Any]
    shards: Sequence[ShardPlan]
    notes: Sequence[str]

    @property
    def tensors(self) -> Shapes:
        return {name: entry for shard in self.shards for name, entry in shard.outputs.items()}

    @property
    def exclude(self) -> list[str]:
        """A head that shares the embedding is not stored, and Quark's own loader would take it for quantised."""
        is_tied = not any(name.endswith("head.weight") for name in self.tensors)
        is_tied = is_tied and bool(self.source.checkpoint.language.get("tie_word_embeddings"))
        return sorted(
            [*(module for shard in self.shards for module in shard.exclude), *(["lm_head"] if is_tied else [])]
        )

    def config(self, aliases: Collection[str] = ()) -> dict[str, Any]:
        config = copy.deepcopy(dict(self.source.checkpoint.config))
        for part in [config, *(part for part in config.values() if isinstance(part, dict))]:
            part.pop("quantization_config", None)
        return config | {"quantization_config": {**self.quantization, "exclude": sorted({*self.exclude, *aliases})}}


def _some(names: Collection[str]) -> str:
    return first_names(sorted(names), 1)


class Planner:
    def __init__(
        self,
        source: Source,
        quark: Quark,
        scheme: str,
        template: str | None,
        exclude: Sequence[str],
        include: Sequence[str],
    ) -> None:
        language = source.checkpoint.language
        self.source = source
        self.fp8 = fp8_scales(source)
        self.notes = list[str]()
        self.quantization = quark.schemes[scheme]
        self.element = self.quantization["global_quant_config"]["weight"]["dtype"]
        self.dtype = next(
            (language[k] for k in ("dtype", "torch_dtype") if str(language.get(k)) in _DTYPES), "bfloat16"
        )
        template = self._template_name(quark, template)
        self.template = quark.templates[template] if template else _WITHOUT_A_TEMPLATE
        self.settings = {"scheme": scheme, "template": template, "dtype": self.dtype, "element": self.element}
        self.tensors = list(self._tensors(self.fp8))
        self.modules = {tensor.module: tensor.shape for tensor in self.tensors if tensor.module}
        self.excluded = self._matching(self.template.exclude) - self._asked(include) | self._asked(exclude)
        if unfit := {module for module, shape in self.modules.items() if not self._can_hold(shape)} - self.excluded:
            self.notes.append(f"{_some(unfit)} stay unquantised: {scheme} cannot hold their shapes")
            self.excluded |= unfit
        if fused := [t.name for t in self.tensors if len(t.shape) == 3 and "experts" in t.name and not t.module]:
            able = ", ".join(name for name, each in quark.templates.items() if each.splits)
            self.notes.append(f"{_some(fused)} stay unquantised: only these templates split fused experts: {able}")

    def _template_name(self, quark: Quark, asked: str | None) -> str | None:
        if asked and asked not in quark.templates:
            raise BadInput(
                f"Quark {quark.version} has no template {asked!r}", hint=did_you_mean(asked, quark.templates)
            )
        checkpoint = self.source.checkpoint
        types = [str(part.get("model_type")) for part in (checkpoint.config, checkpoint.language)]
        name = asked or next((each for each in types if each in quark.templates), None)
        if name is None:
            self.notes.append(
                f"Quark {quark.version} has no template for {types[0]}, so only the head and the routers are excluded "
                "at first; --template takes a related model's"
            )
        return name

    def _tensors(self, fp8: Fp8Scales) -> Iterator[_Tensor]:
        for file, tensors in self.source.shards.items():
            for name, (dtype, shape) in sorted(tensors.items()):
                dtype = _DTYPES[self.dtype] if name in fp8.of_weights else dtype
                ending = next((ending for ending in self.template.splits if name.endswith(ending)), None)
                if ending and len(shape) == 3:
                    parts = self.template.splits[ending]
                    stem = name.removesuffix(ending)
                    names = (f"{stem}{expert}.{part}" for expert in range(shape[0]) for part in parts)
                    yield from (_Tensor(file, name, each, dtype, [shape[1] // len(parts), shape[2]]) for each in names)
                elif name not in fp8.dropped:
                    yield _Tensor(file, name, name, dtype, shape)

    def _matching(self, patterns: Sequence[str]) -> set[str]:
        return {module for pattern in patterns for module in fnmatch.filter(self.modules, pattern)}

    def _asked(self, patterns: Sequence[str]) -> set[str]:
        """A tensor's name, as the report gives it, stands for its layer."""
        found: set[str] = set()
        for pattern in patterns:
            if not (modules := self._matching([pattern.removesuffix(".weight")])):
                raise BadInput(
                    f"no layer of {self.source.name} that Quark quantises matches {pattern!r}",
                    hint=f"match whole names, with * for any text; one is {min(self.modules, default='')}",
                )
            found |= modules
        return found

    def _can_hold(self, shape: list[int]) -> bool:
        return len(shape) == 2 and all(shape) and (self.element.startswith("fp8") or shape[1] % _MX_BLOCK == 0)

    def _stored(self, name: str, shape: list[int]) -> Shapes:
        rows, columns = shape
        if self.element.startswith("fp8"):
            return {name: ("F8_E4M3", shape), f"{name}_scale": ("F32", [rows])}
        bits = int(self.element[2])
        return {name: ("U8", [rows, columns * bits // 8]), f"{name}_scale": ("U8", [rows, columns // _MX_BLOCK])}

    def plan(self, built_plain: Collection[str] = ()) -> Plan:
        """`built_plain` are the layers that sglang cannot take quantised."""
        notes = list(self.notes)
        asked = self.excluded | set(built_plain)
        groups = set(map(group_of, asked))
        excluded = {module for module in self.modules if group_of(module) in groups}
        if built_plain:
            notes.append(f"{_some(built_plain)} stay unquantised: sglang builds them so")
        if excluded - asked:
            notes.append(
                f"{_some(excluded - asked)} stay unquantised: sglang holds them in one format with others that do"
            )
        if excluded == set(self.modules):
            raise BadInput(f"no layer of {self.source.name} is left to quantise", details=notes, hint="exclude less")
        shards = {file: self._empty_shard(file) for file in self.source.shards}
        for tensor in self.tensors:
            shard = shards[tensor.file]
            dtype = tensor.dtype
            if tensor.module and tensor.module not in excluded:
                shard.outputs.update(self._stored(tensor.name, tensor.shape))
                shard.origins[tensor.name] = tensor.origin
                continue
            if tensor.module:
                shard.exclude.append(tensor.module)
            shard.outputs[tensor.name] = (dtype, tensor.shape)
        settings = {**self.settings, "block": self.fp8.block}
        return Plan(self.source, settings, self.quantization, [s for s in shards.values() if s.outputs], notes)

    def _empty_shard(self, file: str) -> ShardPlan:
        stored = sorted(self.source.shards[file])
        inputs = [name for name in stored if name not in self.fp8.dropped]
        scales = {name: self.fp8.of_weights[name] for name in inputs if name in self.fp8.of_weights}
        return ShardPlan(file, bool(scales) or inputs != stored, inputs, scales)
