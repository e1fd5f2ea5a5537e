"""The judge for each kind among some tables, from a recipe's sources. Only what those kinds need is fetched."""

from collections.abc import Sequence
from functools import cached_property

from builder.patches.patched_tree import PatchedTree
from builder.recipe.sources.inputs import Inputs
from builder.tables.bake_others import gemm_judge, triton_judge
from builder.tables.facts import AiterFacts
from builder.tables.judges import MoeJudge, RowJudge
from builder.tables.kinds import MOE, TRITON, TableKind
from builder.tables.merged_set import Asked, SetFacts
from builder.tables.plan import facts_for, patched_aiter, patched_source, set_facts
from builder.tables.table import Table


class Judges:
    def __init__(
        self, inputs: Inputs, tables: Sequence[Table], *, needs_built: bool = True, rebuilding: Sequence[Table] = ()
    ) -> None:
        self._inputs = inputs
        self._tables = tables
        self._needs_built = needs_built
        self._rebuilding = rebuilding
        self.not_checked: list[str] = []
        self.origins: dict[str, None] = {}

    @cached_property
    def _sglang(self) -> PatchedTree:
        sglang = patched_source(self._inputs, "sglang")
        self.origins[f"sglang {sglang.tree.label}"] = None
        return sglang

    @cached_property
    def _moe(self) -> AiterFacts:
        facts, unchecked = facts_for(self._inputs, self._tables)
        self._note(facts.origin, unchecked)
        return facts

    @cached_property
    def _gemms(self) -> SetFacts | None:
        manifest = self._inputs.manifest
        gemms = [table for table in self._tables if table.kind.is_gemm]
        asked = Asked(manifest.gpu, manifest.compute_units, gemms, self._rebuilding)
        facts, unchecked = set_facts(self._inputs, asked, patched_aiter(self._inputs), whole=False)
        self._note(facts.origin if facts else "", [*unchecked, *(facts.not_checked if facts else ())])
        return facts

    def _note(self, origin: str, unchecked: Sequence[str]) -> None:
        self.origins |= {origin: None} if origin else {}
        self.not_checked += [line for line in unchecked if line not in self.not_checked]

    def of(self, kind: TableKind) -> RowJudge:
        manifest = self._inputs.manifest
        if kind == MOE:
            return MoeJudge(self._moe, manifest.gpu, manifest.compute_units)
        if kind == TRITON:
            return triton_judge(self._sglang, manifest.gpu)
        knows_builds = bool(self._gemms and self._gemms.knows_builds)
        return gemm_judge(kind, self._gemms, manifest, needs_built=self._needs_built and knows_builds)
