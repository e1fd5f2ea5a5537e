"""What a recipe's servers look up, beside what its image will hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from builder.patches.series_inputs import patched_source
from builder.recipe.manifest import profiles_named
from builder.recipe.sources.inputs import Inputs
from builder.tables.kinds import MOE, kind_named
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
    also_log: Path | None = None,
) -> TableNeeds:
    """`log` takes the place of the dry run, and `also_log` adds to it."""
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
    if also_log:
        shapes.found += shapes_in(logged_lookups(also_log, manifest.compute_units), chosen).found
    shapes.found = [shape for shape in shapes.found if not names or shape.kind.name in names]
    return TableNeeds(inputs, shapes, tuned)
