"""The checker for each kind of table, from a recipe's sources. Only what a kind needs is fetched."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

from builder.patches.patched_tree import PatchedTree
from builder.patches.series_inputs import patched_aiter, patched_source
from builder.recipe.sources.inputs import Inputs
from builder.support.errors import CheckFailed
from builder.tables.checkers import GemmChecker, MoeChecker, RowChecker, TritonChecker
from builder.tables.facts import AiterFacts
from builder.tables.kinds import MOE, TRITON, TableKind
from builder.tables.merged_set import SetFacts, SetQuery
from builder.tables.recipe_aiter import SurveyedAiter, learn_moe_facts, set_facts
from builder.tables.sglang_tables import files_under
from builder.tables.table import Table
from builder.tables.triton_configs import configs_folder


class KnownSources(NamedTuple):
    """What the caller has found out already."""

    patched: Mapping[str, PatchedTree | None] = MappingProxyType({})  # None for an aiter with no patches
    surveyed: SurveyedAiter | None = None
    merged_set: tuple[SetFacts | None, list[str]] | None = None  # with what could not be checked


NOTHING_KNOWN = KnownSources()


class RecipeCheckers:
    def __init__(
        self,
        inputs: Inputs,
        tables: Sequence[Table],
        known: KnownSources = NOTHING_KNOWN,
        *,
        needs_built: bool = True,
        rebuilding: Sequence[Table] = (),
    ) -> None:
        self._inputs = inputs
        self._tables = tables
        self._known = known
        self._needs_built = needs_built
        self._rebuilding = rebuilding

    @cached_property
    def sglang(self) -> PatchedTree:
        return self._known.patched.get("sglang") or patched_source(self._inputs, "sglang")

    @cached_property
    def _aiter(self) -> PatchedTree | None:
        if "aiter" in self._known.patched:
            return self._known.patched["aiter"]
        return patched_aiter(self._inputs)

    @cached_property
    def _moe(self) -> tuple[AiterFacts, list[str]]:
        return learn_moe_facts(self._inputs, self._tables, self._aiter, self._known.surveyed)

    @cached_property
    def _merged_set(self) -> tuple[SetFacts | None, list[str]]:
        if self._known.merged_set:
            return self._known.merged_set
        manifest = self._inputs.manifest
        gemms = [table for table in self._tables if table.kind.is_gemm]
        query = SetQuery(manifest.gpu, manifest.compute_units, gemms, self._rebuilding)
        return set_facts(self._inputs, query, self._aiter, whole=False)

    @property
    def moe_facts(self) -> AiterFacts:
        return self._moe[0]

    @property
    def set_facts(self) -> SetFacts | None:
        """None where aiter is out of reach."""
        return self._merged_set[0]

    def of(self, kind: TableKind) -> RowChecker:
        manifest = self._inputs.manifest
        if kind == MOE:
            return MoeChecker(self.moe_facts, manifest.gpu, manifest.compute_units)
        if kind == TRITON:
            return TritonChecker(files_under(self.sglang, configs_folder(self.sglang)), manifest.gpu)
        facts = self.set_facts
        if facts is None:
            return GemmChecker(None, manifest.gpu, manifest.compute_units, needs_built=False)
        if kind.name not in facts.kinds:
            raise CheckFailed(f"{facts.origin} reads no table {kind.name}", hint="pin an aiter that has it")
        needs_built = self._needs_built and facts.knows_builds
        return GemmChecker(facts.kinds[kind.name], manifest.gpu, manifest.compute_units, needs_built)

    def origin(self, kind: TableKind) -> str:
        """The source that rows of this kind are checked against, in words."""
        if kind == MOE:
            return self.moe_facts.origin
        if kind == TRITON:
            return f"sglang {self.sglang.tree.label}"
        return self.set_facts.origin if self.set_facts else ""

    def not_checked(self, kind: TableKind) -> list[str]:
        if kind == MOE:
            return list(self._moe[1])
        if kind == TRITON:
            return []
        facts, unchecked = self._merged_set
        return [*unchecked, *(facts.not_checked if facts else ())]
