"""`dayzero tables coverage`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from builder.recipe.sources.opened_recipe import Recipe
from builder.support.files import write_atomic
from builder.support.json_records import JsonRecord
from builder.support.verdicts import Verdict
from builder.tables.kinds import MOE, TRITON, TableKind
from builder.tables.loading import with_valid_rows_of
from builder.tables.lookup import coverage_of, unmet_requirements
from builder.tables.merge import tuner_input
from builder.tables.table import Key, key_order
from builder.tune.check import Files
from builder.tune.gaps import Gap, acceptance_of
from builder.tune.needs import TableNeeds, needs_of
from builder.tune.shapes import Shape, logged_lookups


class ShapeCoverage(NamedTuple):
    shape: Shape
    tuned: list[int]
    untuned: list[int]
    accepted: list[int]  # of the untuned, those that the recipe accepts

    @property
    def fixed(self) -> dict[str, int | str]:
        """The key without the GPU and the batch size."""
        kind = self.shape.kind
        key = self.shape.keys[max(self.shape.keys)]
        return {name: value for name, value in kind.key_json(key).items() if name not in ("cu_num", kind.batch_column)}

    def to_json(self) -> dict[str, Any]:
        shape = self.shape
        about = {"profile": shape.profile.name, "layout": shape.profile.layout, "kind": shape.kind.name}
        sizes = {"tuned": self.tuned, "untuned": self.untuned, "accepted": self.accepted}
        return {**about, "role": shape.role, "layer": shape.layer, "shape": self.fixed, **sizes}


@dataclass(frozen=True)
class TablesCoverage(JsonRecord):
    layouts: list[ShapeCoverage]
    gaps: list[Gap]  # in the order in which `tune` takes them
    unmet: list[str]
    disagreements: list[str]
    not_checked: list[str]
    shapes_from: str
    verdict: Verdict

    json_omits = ("verdict",)
    json_names: ClassVar = {"gaps": "missing"}


@dataclass(frozen=True)
class TablesFallbacks:
    fallbacks: list[tuple[TableKind, Key, int]]  # with the count of their lines
    tuned: int

    @property
    def verdict(self) -> Verdict:
        return "fail" if self.fallbacks else "pass"

    def to_json(self) -> dict[str, Any]:
        entries = [{"kind": kind.name, "key": kind.key_json(key), "lines": n} for kind, key, n in self.fallbacks]
        return {"fallbacks": entries, "tuned": self.tuned}


def _write_for_the_tuners(folder: Path, keys: Iterable[tuple[TableKind, Key]]) -> None:
    by_kind: dict[str, tuple[TableKind, list[Key]]] = {}
    for kind, key in keys:
        by_kind.setdefault(kind.name, (kind, []))[1].append(key)
    for kind, own in by_kind.values():
        if kind != TRITON:  # its tuner takes a model, not a list
            write_atomic(folder / f"{kind.name.replace('tuned', 'untuned')}.csv", tuner_input(kind, own))


def _covered(shape: Shape, needs: TableNeeds, unmet: list[str]) -> ShapeCoverage:
    covered = ShapeCoverage(shape, [], [], [])
    manifest = needs.inputs.manifest
    for size, key in sorted(shape.keys.items()):
        found = needs.tuned.find(shape.kind, key)
        (covered.tuned if found and not found.problem else covered.untuned).append(size)
        if found and found.problem:
            unmet.append(f"{shape.profile.name} looks up a row that cannot run: {found.problem}")
        elif not found and acceptance_of(shape.kind, key, manifest):
            covered.accepted.append(size)
    return covered


def tables_coverage(
    recipe: Recipe,
    *,
    tables: Files = (),
    profiles: Sequence[str] = (),
    kinds: Sequence[str] = (),
    aiter: str | None = None,
    model_path: str | None = None,
    python: str | Path | None = None,
    untuned: str | Path | None = None,
) -> TablesCoverage:
    """Which batch sizes of each shape have a row, with the valid rows of `tables` too. `untuned` is a folder."""
    inputs = with_valid_rows_of(recipe.at(aiter=aiter), tables)
    manifest = inputs.manifest
    needs = needs_of(inputs, profiles=profiles, kinds=kinds, model_path=model_path, python=python)
    unmet: list[str] = []
    in_order = sorted(
        needs.shapes.found, key=lambda shape: (list(manifest.profiles).index(shape.profile.name), shape.kind != MOE)
    )
    layouts = [_covered(shape, needs, unmet) for shape in in_order]
    is_whole = not needs.tuned.ours.out_of_reach
    if manifest.moe_shape and is_whole:
        declared = coverage_of(manifest.moe_shape, manifest.profiles.values(), manifest, needs.tuned.moe)
        unmet += unmet_requirements(manifest, declared)
    if untuned:
        _write_for_the_tuners(Path(untuned), ((gap.kind, gap.key) for gap in needs.gaps))
    verdict: Verdict = "fail" if unmet else "pass" if is_whole and not needs.shapes.not_checked else "not-run"
    shapes = needs.shapes
    unmet = list(dict.fromkeys(unmet))
    return TablesCoverage(layouts, needs.gaps, unmet, shapes.disagreements, needs.not_checked, shapes.origin, verdict)


def tables_fallbacks(recipe: Recipe, log: str | Path, *, untuned: str | Path | None = None) -> TablesFallbacks:
    """The lookups of every kind that found no row in a server's log. The recipe says which GPU it was."""
    logged = logged_lookups(Path(log), recipe.manifest.compute_units)
    fallbacks = [
        (logged.kinds[name], key, keys[key])
        for name, keys in logged.misses.items()
        for key in sorted(keys, key=key_order)
    ]
    if untuned:
        _write_for_the_tuners(Path(untuned), ((kind, key) for kind, key, _ in fallbacks))
    return TablesFallbacks(fallbacks, logged.hits)
