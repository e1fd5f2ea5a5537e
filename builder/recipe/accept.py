"""A recipe's `[accept]`: the untuned shapes, findings and shallow drafts that the team lives with, each with its reason."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from builder.recipe.upstreams import MOE_KEY_COLUMNS
from builder.support.errors import BadInput
from builder.support.formats import CountOrZero, Line, Section, as_written, text

Shape = Mapping[str, int | str]  # the fields of one lookup that found no tuned row

_FIELDS_OF = {"a MoE shape": MOE_KEY_COLUMNS, "a GEMM": ("table", "B", "M", "N", "K"), "a Triton config": ("config",)}
_Reason = Annotated[str, text("a reason, on one line", r"[^\x00-\x1f]*[^\x00-\x20][^\x00-\x1f]*")]
_Numbers = CountOrZero | Annotated[list[CountOrZero], Meta(min_length=1)] | None
_Names = Line | Annotated[list[Line], Meta(min_length=1)] | None


class _Entry(Section):
    if_incomplete: ClassVar[str] = "say what the team accepts, and why: every report shows it"


class _Untuned(_Entry):
    reason: _Reason
    cu_num: _Numbers = None
    token: _Numbers = None
    model_dim: _Numbers = None
    inter_dim: _Numbers = None
    expert: _Numbers = None
    topk: _Numbers = None
    act_type: _Names = None
    dtype: _Names = None
    q_dtype_a: _Names = None
    q_dtype_w: _Names = None
    q_type: _Names = None
    use_g1u1: _Numbers = None
    doweight_stage1: _Numbers = None
    table: _Names = None
    B: _Numbers = None
    M: _Numbers = None
    N: _Numbers = None
    K: _Numbers = None
    config: _Names = None


class _Finding(_Entry):
    kind: Line
    reason: _Reason
    match: Line | None = None


class _Depth(_Entry):
    profile: Line
    reason: _Reason


SECRET = "secret"  # the kind of finding that lets a file into an image though it seems to hold one


class AcceptSection(Section):
    untuned: tuple[_Untuned, ...] = ()
    findings: tuple[_Finding, ...] = ()
    depth: tuple[_Depth, ...] = ()


def _plain(name: str, value: int | str) -> str:
    """So that `per_1x32` is `QuantType.per_1x32`, and a table may be named with its ending or without."""
    text = str(value).lower()
    if name in ("table", "config"):
        return text.removesuffix(".csv").removesuffix(".json")
    return text.rpartition(".")[2]


def _fits(value: str, pattern: str) -> bool:
    """Only `*` is special: the names of Triton's configs have brackets."""
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), value) is not None


def shape_text(shape: Mapping[str, Any]) -> str:
    """As it would stand in a manifest."""
    return ", ".join(f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in shape.items())


@dataclass(frozen=True)
class AcceptedShapes:
    fields: Mapping[str, tuple[int | str, ...]]  # a field that is left out may have any value
    reason: str

    def covers(self, shape: Shape) -> bool:
        return all(
            name in shape and any(_fits(_plain(name, shape[name]), _plain(name, value)) for value in values)
            for name, values in self.fields.items()
        )

    @property
    def what(self) -> dict[str, Any]:
        return {name: values[0] if len(values) == 1 else list(values) for name, values in self.fields.items()}


@dataclass(frozen=True)
class AcceptedFinding:
    kind: str
    match: str  # text that the log's line, or the finding's file or message, must hold
    reason: str

    @property
    def what(self) -> dict[str, Any]:
        return {"kind": self.kind, **({"match": self.match} if self.match else {})}


@dataclass(frozen=True)
class AcceptedDepth:
    """A profile whose kernels cannot do depth 4, and which is gated at its own depth alone."""

    profile: str
    reason: str

    @property
    def what(self) -> dict[str, Any]:
        return {"profile": self.profile}


@dataclass(frozen=True)
class Accept:
    untuned: tuple[AcceptedShapes, ...] = ()
    findings: tuple[AcceptedFinding, ...] = ()
    depth: tuple[AcceptedDepth, ...] = ()

    @property
    def entries(self) -> list[AcceptedShapes | AcceptedFinding | AcceptedDepth]:
        return [*self.untuned, *self.findings, *self.depth]

    def reason_for_shape(self, shape: Shape) -> str | None:
        return next((entry.reason for entry in self.untuned if entry.covers(shape)), None)

    def reason_for_finding(self, kind: str, text: str) -> str | None:
        return next((entry.reason for entry in self.findings if entry.kind == kind and entry.match in text), None)

    def reason_for_depth(self, profile: str) -> str | None:
        return next((entry.reason for entry in self.depth if entry.profile == profile), None)

    def to_json(self) -> dict[str, list[dict[str, Any]]]:
        entries = {
            "untuned": [{**entry.what, "reason": entry.reason} for entry in self.untuned],
            "findings": [{**entry.what, "reason": entry.reason} for entry in self.findings],
        }
        if self.depth:  # this goes into the keys of stored state, which must stay the same without it
            entries["depth"] = [{**entry.what, "reason": entry.reason} for entry in self.depth]
        return entries

    def lines(self) -> list[str]:
        return [
            *(f"accepted untuned: {shape_text(entry.what)}: {entry.reason}" for entry in self.untuned),
            *(f"accepted finding: {shape_text(entry.what)}: {entry.reason}" for entry in self.findings),
            *(f"accepted depth: {entry.profile} is not gated at depth 4: {entry.reason}" for entry in self.depth),
        ]


def accept_from(data: Mapping[str, Any], path: Path) -> Accept:
    section = as_written(data, AcceptSection, path, "accept")
    return Accept(
        tuple(_shapes(entry, f"{path}: accept.untuned[{index}]") for index, entry in enumerate(section.untuned)),
        tuple(AcceptedFinding(entry.kind, entry.match or "", entry.reason) for entry in section.findings),
        tuple(AcceptedDepth(entry.profile, entry.reason) for entry in section.depth),
    )


def _shapes(entry: _Untuned, where: str) -> AcceptedShapes:
    given = {
        name: value for name, value in msgspec.structs.asdict(entry).items() if name != "reason" and value is not None
    }
    kinds = [kind for kind, names in _FIELDS_OF.items() if not given.keys().isdisjoint(names)]
    if len(kinds) != 1:
        raise BadInput(
            f"{where} names {' and '.join(kinds) or 'no shape'}",
            details=[f"{kind} has {', '.join(names)}" for kind, names in _FIELDS_OF.items()],
            hint="give each entry fields of one kind",
        )
    fields = {name: tuple(value) if isinstance(value, list) else (value,) for name, value in given.items()}
    return AcceptedShapes(fields, entry.reason)
