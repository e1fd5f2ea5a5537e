"""What a recipe's servers look up, beside what its image will hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from builder.patches.series_inputs import patched_source
from builder.recipe.manifest import TablePin, profiles_named
from builder.recipe.manifest_format import DROPPABLE_PROBLEMS
from builder.recipe.sources.inputs import Inputs
from builder.tables.kinds import MOE, kind_named
from builder.tables.loading import load_table
from builder.tables.tuned_set import TunedSet
from builder.tune.gaps import Gap, gaps_in
from builder.tune.shapes import Shapes, logged_lookups, shapes_in, shapes_of


@dataclass(frozen=True)
class TableNeeds:
    inputs: Inputs
    shapes: Shapes
    tuned: TunedSet

    @cached_property
    def gaps(self) -> list[Gap]:
        return gaps_in(self.shapes.found, self.tuned, self.inputs.manifest)

    @property
    def not_checked(self) -> list[str]:
        lines = [*self.shapes.not_checked, *self.tuned.ours.not_checked([MOE, *self.tuned.ours.kinds])]
        if any(shape.kind.is_gemm for shape in self.shapes.found) and self.tuned.reached.obstacle:
            lines.append(f"aiter's GEMM tables: {self.tuned.reached.obstacle}")
        return list(dict.fromkeys(lines))


def needs_of(
    inputs: Inputs,
    *,
    profiles: Sequence[str] = (),
    kinds: Sequence[str] = (),
    log: str | Path | None = None,
    model_path: str | None = None,
    python: str | Path | None = None,
) -> TableNeeds:
    manifest = inputs.manifest
    names = [kind_named(name).name for name in kinds]
    chosen = [each for each in profiles_named(manifest, profiles or list(manifest.profiles)) if not each.on_cpu]
    logged = logged_lookups(Path(log), manifest.compute_units) if log else None
    sglang = patched_source(inputs, "sglang")
    tuned = TunedSet(inputs, sglang)
    if logged:
        shapes = shapes_in(logged, chosen)
    else:
        interpreter = str(python) if python else None
        shapes = shapes_of(inputs, sglang, tuned, chosen, model_path, interpreter)
    shapes.found = [shape for shape in shapes.found if not names or shape.kind.name in names]
    return TableNeeds(inputs, shapes, tuned)


def require_tables(inputs: Inputs) -> None:
    """Without one of them, hours would go into shapes that it already has."""
    for pin in inputs.manifest.tables:
        load_table(pin, inputs.context)


def with_valid_rows_of(inputs: Inputs, files: Sequence[str | Path], kind: str | None = None) -> Inputs:
    """The recipe with these tables too, less their rows that could not be baked."""
    invalid = tuple(problem for problem in DROPPABLE_PROBLEMS if problem != "unconfirmed")
    extra = [TablePin(str(name), Path(name), drop_rows=invalid, kind=kind) for name in files]
    return inputs.with_manifest(replace(inputs.manifest, tables=(*inputs.manifest.tables, *extra)))
