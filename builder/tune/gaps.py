"""The keys that have no row, in the order in which they are worth tuning."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from builder.recipe.accept import AcceptedShapes, shape_text
from builder.recipe.manifest import Manifest
from builder.runners.server.profile import Profile
from builder.tables.kinds import MOE, TRITON, TableKind
from builder.tables.lookup import required_keys
from builder.tables.table import Key
from builder.tables.tuned_set import TunedSet
from builder.tune.shapes import Shape

# About where these GPUs turn from waiting for memory to computing. Only the order of shapes depends on it.
_OPERATIONS_A_BYTE = 300
_BYTES = {"float4": 0.5, "int4": 0.5, "float8": 1, "int8": 1}


class Gap(NamedTuple):
    kind: TableKind
    key: Key
    profiles: tuple[Profile, ...]
    share: float  # of the table-driven work in a step at this batch size, at most
    accepted: str | None

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind.name, **self.kind.key_json(self.key), "share": round(self.share, 4)}

    def __str__(self) -> str:
        return f"{self.kind.name}: {', '.join(filter(None, self.key))}"


def work_of(kind: TableKind, key: Key) -> float:
    """Of one call: its operations, or the reading of its weights if that takes longer."""
    if kind == TRITON:
        return 0
    cells = kind.cells_of(key)
    tokens = int(cells[kind.batch_column])
    if kind == MOE:
        one = int(cells["model_dim"]) * int(cells["inter_dim"]) * (2 + int(cells["use_g1u1"]))
        width = next((size for name, size in _BYTES.items() if name in cells["q_dtype_w"]), 2)
        uses = tokens * int(cells["topk"])
        return max(2 * uses * one, _OPERATIONS_A_BYTE * width * one * min(uses, int(cells["expert"])))
    weights = int(cells.get("B", 1)) * int(cells["N"]) * int(cells["K"])
    return weights * max(2 * tokens, _OPERATIONS_A_BYTE * kind.weight_bytes)


def _as_accepted(kind: TableKind, key: Key) -> dict[str, int | str]:
    values = kind.key_json(key)
    if kind.is_gemm:
        return {"table": kind.name, **{name: values[name] for name in "BMNK" if name in values}}
    return values


def acceptance_of(kind: TableKind, key: Key, manifest: Manifest) -> str | None:
    """The recipe's reason for living without this row."""
    return manifest.accept.reason_for_shape(_as_accepted(kind, key))


def accepting(gaps: Sequence[Gap]) -> list[AcceptedShapes]:
    """For gaps that no tuner can fill. A GEMM is looked up with each exact M, so its entry has none."""
    tokens: dict[tuple[tuple[str, Any], ...], list[int]] = {}
    for gap in gaps:
        values = _as_accepted(gap.kind, gap.key)
        fields = tuple((name, value) for name, value in values.items() if name not in ("cu_num", "token", "M"))
        tokens.setdefault(fields, []).extend([int(values["token"])] if "token" in values else [])
    entries = []
    for shape, sizes in tokens.items():
        named = {name: (value,) for name, value in shape}
        entries.append(
            AcceptedShapes(named | ({"token": tuple(sorted(sizes))} if sizes else {}), "its tuner makes no row")
        )
    return entries


def accept_entries(gaps: Sequence[Gap]) -> list[str]:
    """The same, as the lines of a manifest."""
    lines = []
    for entry in accepting(gaps):
        values = {**entry.what, "reason": entry.reason}
        lines += ["[[accept.untuned]]", *(shape_text({name: value}) for name, value in values.items())]
    return lines


def _shares(shapes: Sequence[Shape]) -> dict[tuple[str, Key], float]:
    steps: dict[tuple[str, int], float] = defaultdict(float)
    own: dict[tuple[str, int, str, Key], float] = defaultdict(float)
    shares: dict[tuple[str, Key], float] = defaultdict(float)
    for shape in shapes:
        for size, key in shape.keys.items():
            if shape.kind == TRITON:  # it holds the experts at every size
                shares[shape.kind.name, key] = 1
            elif size < 2 * (shape.largest_batch or size):  # the server forms no larger batch
                steps[shape.profile.name, size] += (work := shape.calls * work_of(shape.kind, key))
                own[shape.profile.name, size, shape.kind.name, key] += work
    for (profile, size, kind, key), work in own.items():
        shares[kind, key] = max(shares[kind, key], work / (steps[profile, size] or 1))
    return shares


def gaps_in(shapes: Sequence[Shape], tuned: TunedSet, manifest: Manifest) -> list[Gap]:
    """First what would fail the gate, then by share. A key that borrows the row of another gap is left out."""
    shares = _shares(shapes)
    rules = tuned.moe.rules
    required = required_keys(manifest, rules)
    gaps: dict[tuple[str, Key], Gap] = {}
    for shape in shapes:
        kind = shape.kind
        for size, key in sorted(shape.keys.items()):
            if tuned.find(kind, key) or (kind == MOE and not rules.needs_own_row(size)):
                continue
            smaller = (tried for tried in tuned.keys_tried(kind, key) if tried != key and kind.is_gemm)
            if any(int(kind.cells_of(tried)["M"]) < size and (kind.name, tried) in gaps for tried in smaller):
                continue
            earlier = gaps.get((kind.name, key))
            profiles = (*(earlier.profiles if earlier else ()), shape.profile)
            accepted = None if key in required else acceptance_of(kind, key, manifest)
            gaps[kind.name, key] = Gap(kind, key, profiles, shares[kind.name, key], accepted)
    return sorted(gaps.values(), key=lambda gap: (gap.accepted is not None, -round(gap.share, 3)))
