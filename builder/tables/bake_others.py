"""From the manifest's GEMM tables and Triton MoE configs to the files that go into the image."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from builder.patches.patched_tree import PatchedTree
from builder.recipe.manifest import Manifest
from builder.support.errors import BadInput, CheckFailed
from builder.tables.bake import Kept, LoadedTable, some_problems, sort_out
from builder.tables.facts import MODEL_TABLES
from builder.tables.judges import GemmJudge, TritonJudge
from builder.tables.kinds import KINDS, TRITON, TableKind
from builder.tables.merged_set import Asked, SetFacts
from builder.tables.sglang_tables import files_under, rows_for_aiter
from builder.tables.table import Problem, Row, write_table
from builder.tables.triton_configs import configs_folder, place_of, write_config


class BakedFile(NamedTuple):
    kind: str
    rows: Sequence[Row]
    data: bytes
    origins: Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class OtherTables:
    facts: SetFacts | None = None
    files: Mapping[str, BakedFile] = field(default_factory=dict)  # by their path from the package's parent
    left_out: Sequence[Problem] = ()
    not_checked: Sequence[str] = ()


def asked_of(manifest: Manifest, tables: Iterable[LoadedTable], sglang: PatchedTree | None) -> Asked:
    gemms = [loaded for loaded in tables if loaded.table.kind.is_gemm]
    return Asked(
        manifest.gpu,
        manifest.compute_units,
        [loaded.table for loaded in gemms],
        [loaded.table for loaded in gemms if loaded.pin.rebuild],
        list(rows_for_aiter(sglang)) if sglang else (),
    )


def kinds_among(tables: Iterable[LoadedTable]) -> list[TableKind]:
    return [KINDS[name] for name in sorted({loaded.table.kind.name for loaded in tables})]


def baked_path(kind: TableKind) -> str:
    return f"aiter/{MODEL_TABLES}/{kind.baked_name}"


def _config_path(row: Row, folder: str) -> str:
    return f"sglang/{folder}/{place_of(row)}"


def paths_for(tables: Sequence[LoadedTable], sglang: PatchedTree) -> set[str]:
    """Every file that these may be baked into, but for the MoE table."""
    configs = [row for loaded in tables if loaded.table.kind == TRITON for row in loaded.table.rows]
    folder = configs_folder(sglang) if configs else ""
    return {*(baked_path(k) for k in kinds_among(tables) if k.is_gemm), *(_config_path(r, folder) for r in configs)}


def triton_judge(sglang: PatchedTree, gpu: str) -> TritonJudge:
    return TritonJudge(files_under(sglang, configs_folder(sglang)), gpu)


def gemm_judge(kind: TableKind, facts: SetFacts | None, manifest: Manifest, *, needs_built: bool) -> GemmJudge:
    if facts and kind.name not in facts.kinds:
        raise CheckFailed(f"{facts.origin} reads no table {kind.name}", hint="pin an aiter that has it")
    return GemmJudge(facts.kinds[kind.name] if facts else None, manifest.gpu, manifest.compute_units, needs_built)


def gemm_csv(rows: Iterable[Row], columns: Sequence[str], gpu: str) -> bytes:
    return write_table(({**row.cells, "gfx": gpu} for row in rows), columns)


def _refuse_variables(kinds: Iterable[TableKind], manifest: Manifest) -> None:
    names = {name for env in (manifest.env, *(each.env for each in manifest.profiles.values())) for name in env}
    for kind in kinds:
        if kind.variable in names:
            raise BadInput(
                f"{manifest.path}: {kind.variable} would hide the baked tables and upstream's own",
                hint="remove it, and list the table under [[tables]]",
            )


def _by_config(kept: Kept, sglang: PatchedTree) -> dict[str, BakedFile]:
    by_path: dict[str, Kept] = defaultdict(list)
    folder = configs_folder(sglang)
    for row, origin in kept:
        by_path[_config_path(row, folder)].append((row, origin))
    return {
        path: BakedFile(TRITON.name, rows := [row for row, _ in own], write_config(rows), [origin for _, origin in own])
        for path, own in by_path.items()
    }


def bake_others(
    tables: Sequence[LoadedTable], facts: SetFacts | None, manifest: Manifest, sglang: PatchedTree | None
) -> OtherTables:
    """Raises for what would break the server, in our tables or in aiter's as patched."""
    if facts and facts.problems:
        raise CheckFailed(
            f"the tables of {facts.origin}, with the recipe's patches, have rows that aiter cannot use",
            details=some_problems(facts.problems),
            hint="correct them in a patch; a row that needs compiling belongs in [[tables]], with rebuild = true",
        )
    files: dict[str, BakedFile] = {}
    left_out: list[Problem] = []
    not_checked = list(facts.not_checked) if facts else []
    _refuse_variables(kinds := kinds_among(tables), manifest)
    for kind in kinds:
        if kind == TRITON and sglang:
            kept, dropped = sort_out(tables, kind, triton_judge(sglang, manifest.gpu), manifest)
            files |= _by_config(kept, sglang)
            left_out += dropped
        elif kind.is_gemm:
            judge = gemm_judge(kind, facts, manifest, needs_built=bool(facts and facts.knows_builds))
            kept, dropped = sort_out(tables, kind, judge, manifest)
            rows = [row for row, _ in kept]
            left_out = left_out + dropped
            given = [name for name in dict.fromkeys(name for row in rows for name in row.cells) if name != "origin"]
            data = gemm_csv(rows, judge.facts.columns if judge.facts else given, manifest.gpu)
            files |= (
                {baked_path(kind): BakedFile(kind.name, rows, data, [origin for _, origin in kept])} if rows else {}
            )
            modules = {refusal.module for row in rows if (refusal := judge.refusal(row))}
            not_checked += [f"whether the base holds a compiled {module}, which lacks our rows" for module in modules]
    return OtherTables(facts, files, left_out, sorted(not_checked))
