"""A recipe's tables as they are baked. Builds, rebases, audits and the tuners all come through here."""

from collections.abc import Sequence
from functools import cached_property

from builder.patches.patched_tree import PatchedTree
from builder.recipe.sources.inputs import Inputs
from builder.support.errors import CheckFailed
from builder.tables.bake import BakedFile, BakedKind, bake
from builder.tables.kinds import MOE, TRITON, TableKind
from builder.tables.loading import LoadedTable, kinds_among, tables_in_reach
from builder.tables.lookup import Coverage, TunedKeys, coverage_of, unmet_requirements, untuned_keys
from builder.tables.recipe_checkers import KnownSources, RecipeCheckers
from builder.tables.table import Key


class RecipeTables:
    """Each kind is baked when it is first asked for, so only what it needs is fetched."""

    def __init__(
        self, inputs: Inputs, tables: Sequence[LoadedTable], known: KnownSources, out_of_reach: Sequence[str] = ()
    ) -> None:
        self.tables = tables
        self.out_of_reach = out_of_reach  # each table that is left out, with the cause
        self.kinds = kinds_among(tables)
        rebuilding = [loaded.table for loaded in tables if loaded.pin.rebuild and loaded.table.kind.is_gemm]
        self.checkers = RecipeCheckers(inputs, [loaded.table for loaded in tables], known, rebuilding=rebuilding)
        self._manifest = inputs.manifest
        self._baked: dict[str, BakedKind] = {}

    def baked(self, kind: TableKind) -> BakedKind:
        if kind.name not in self._baked:
            self._baked[kind.name] = bake(self.tables, kind, self.checkers, self._manifest)
        return self._baked[kind.name]

    @property
    def aiters_kinds(self) -> list[TableKind]:
        return [kind for kind in self.kinds if kind != TRITON]

    def files(self, kinds: Sequence[TableKind]) -> dict[str, BakedFile]:
        return {path: file for kind in kinds for path, file in self.baked(kind).files.items()}

    def not_checked(self, kinds: Sequence[TableKind]) -> list[str]:
        lines = [line for kind in kinds for line in self.baked(kind).not_checked]
        return list(dict.fromkeys([*self.out_of_reach, *lines]))

    @property
    def has_every_moe_row(self) -> bool:
        """Whether a key that is not found is surely untuned."""
        return not self.out_of_reach and self.checkers.moe_facts.own_keys is not None

    @cached_property
    def moe_keys(self) -> TunedKeys:
        """Ours and aiter's own."""
        facts = self.checkers.moe_facts
        ours = {row.identity: MOE.baked_name for row in self.baked(MOE).rows}
        return TunedKeys({**(facts.own_keys or {}), **ours}, facts.lookup_rules)

    @cached_property
    def moe_coverage(self) -> list[Coverage]:
        """Of the manifest's [moe.shape]."""
        manifest = self._manifest
        if manifest.moe_shape is None:
            return []
        return coverage_of(manifest.moe_shape, manifest.profiles.values(), manifest, self.moe_keys)

    def moe_keys_to_tune(self, profiles: Sequence[str] = ()) -> list[Key]:
        layouts = [layout for layout in self.moe_coverage if not profiles or layout.profile.name in profiles]
        return untuned_keys(layouts, self.moe_keys.rules)

    def require_moe_coverage(self) -> None:
        if unmet := unmet_requirements(self._manifest, self.moe_coverage):
            left_out = [f"left out: {count} rows ({kind})" for kind, count in self.baked(MOE).left_out_counts.items()]
            raise CheckFailed(
                f"{self._manifest.path} requires MoE shapes that no tuned row covers",
                details=[*unmet, *left_out],
                hint="tune them (dayzero moe tune), or take them out of [moe.require]",
            )


def recipe_tables(inputs: Inputs, *, stock: bool = False, sglang: PatchedTree | None = None) -> RecipeTables:
    """Without a build. With `stock`, without the recipe's tables and its patches to aiter."""
    if stock:
        return RecipeTables(inputs, [], KnownSources({"sglang": sglang, "aiter": None}))
    tables, out_of_reach = tables_in_reach(inputs)
    causes = [f"the table {pin.name}: {error.message}" for pin, error in out_of_reach]
    return RecipeTables(inputs, tables, KnownSources({"sglang": sglang}), causes)
