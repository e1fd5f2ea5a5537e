"""From a recipe's tables of one kind to the files that go into the image."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct, field

from builder.patches.patched_tree import PatchedTree
from builder.recipe.manifest import Manifest, TablePin
from builder.support.errors import BadInput, CheckFailed
from builder.tables.checkers import GemmChecker, RowChecker
from builder.tables.checks import duplicate_of
from builder.tables.facts import MODEL_TABLES
from builder.tables.kinds import MOE, TRITON, TableKind
from builder.tables.loading import LoadedTable, kinds_among
from builder.tables.merged_set import SetFacts
from builder.tables.recipe_checkers import RecipeCheckers
from builder.tables.table import Key, Problem, Row, key_order, some_problems, write_table
from builder.tables.triton_configs import configs_folder, place_of, write_config


class RowOrigin(Struct, frozen=True, omit_defaults=True):
    """Where a baked row is from. The image records it."""

    table: int  # its place among the recipe's tables
    row: int  # counted from 1
    earlier: str | None = field(default=None, name="from")  # what the row itself says, after a merge


class BakedRow(NamedTuple):
    row: Row
    origin: RowOrigin


class BakedFile(NamedTuple):
    kind: TableKind
    rows: Sequence[Row]
    origins: Sequence[RowOrigin]
    data: bytes


class BakedKind(NamedTuple):
    files: Mapping[str, BakedFile]  # by their path from the package's parent
    left_out: Sequence[Problem]
    not_checked: Sequence[str]

    @property
    def rows(self) -> list[Row]:
        return [row for file in self.files.values() for row in file.rows]

    @property
    def left_out_counts(self) -> dict[str, int]:
        return dict(Counter(problem.kind for problem in self.left_out))


def baked_path(kind: TableKind) -> str:
    """Of one of aiter's kinds."""
    return f"aiter/{MODEL_TABLES}/{kind.baked_name}"


def _config_path(row: Row, folder: str) -> str:
    return f"sglang/{folder}/{place_of(row)}"


def paths_for(tables: Sequence[LoadedTable], sglang: PatchedTree) -> set[str]:
    """Every file that these may be baked into."""
    paths = {baked_path(kind) for kind in kinds_among(tables) if kind != TRITON}
    configs = [row for loaded in tables if loaded.table.kind == TRITON for row in loaded.table.rows]
    if configs:
        folder = configs_folder(sglang)
        paths |= {_config_path(row, folder) for row in configs}
    return paths


def file_bytes(kind: TableKind, rows: Sequence[Row], columns: Sequence[str], gpu: str) -> bytes:
    if kind == TRITON:
        return write_config(rows)
    return write_table(({**row.cells, "gfx": gpu} for row in rows), columns)


def _why_dropped(row: Row, pin: TablePin, problems: Sequence[Problem], checker: RowChecker) -> Problem | None:
    """The reason, if the recipe asks for this row to be left out."""
    if row.tag in pin.drop_tags:
        return row.problem("tagged", f"tagged {row.tag}")
    return next((problem for problem in (*problems, *checker.warnings(row)) if problem.kind in pin.drop_rows), None)


def _refusal(kind: TableKind, fatal: Sequence[Problem], manifest: Manifest) -> CheckFailed:
    if any(problem.kind == "not-built" for problem in fatal):
        hint = 'in [[tables]], set rebuild = true or drop_rows = ["not-built"]; or build with --method source'
    else:
        section = "moe.tables" if kind == MOE else "tables"
        hint = f"correct the rows, or leave a kind of them out with drop_rows in [[{section}]]"
    name = "MoE" if kind == MOE else kind.name
    return CheckFailed(
        f"the tuned {name} tables of {manifest.name} have rows that cannot be baked",
        details=some_problems(fatal),
        hint=hint,
    )


def _select_rows(
    tables: Sequence[LoadedTable], kind: TableKind, checker: RowChecker, manifest: Manifest
) -> tuple[list[BakedRow], list[Problem]]:
    """The rows that go into the image, in their order there, and those that are left out."""
    kept: dict[Key, BakedRow] = {}
    left_out: list[Problem] = []
    fatal: list[Problem] = []
    upstream = "sglang" if kind == TRITON else "aiter"
    for index, (pin, table) in enumerate(tables):
        if table.kind.name != kind.name:
            continue
        fatal += [*table.problems, *checker.header_problems(table)]
        for number, row in enumerate(table.rows, 1):
            identity = checker.identity(row)
            problems = list(checker.problems_of(row))
            if not problems and identity in kept:
                problems = [duplicate_of(kept[identity].row, row)]
            if reason := _why_dropped(row, pin, problems, checker):
                left_out.append(reason)
            elif problems:
                fatal += problems
            elif theirs := checker.upstream_table(row):
                message = f"{upstream}'s own {theirs} has this key, and its row stays"
                left_out.append(row.problem(f"in-{upstream}", message))
            else:
                kept[identity] = BakedRow(row, RowOrigin(index, number, row.cells.get("origin") or None))
    if fatal:
        raise _refusal(kind, fatal, manifest)
    return [kept[identity] for identity in sorted(kept, key=key_order)], left_out


def refuse_unusable_set(facts: SetFacts | None) -> None:
    """Raises for what would break the server in aiter's own tables, as they are patched."""
    if facts and facts.problems:
        raise CheckFailed(
            f"the tables of {facts.origin}, with the recipe's patches, have rows that aiter cannot use",
            details=some_problems(facts.problems),
            hint="correct them in a patch; a row that needs compiling belongs in [[tables]], with rebuild = true",
        )


def _refuse_variable(kind: TableKind, manifest: Manifest) -> None:
    if kind.variable in manifest.env or any(kind.variable in each.env for each in manifest.profiles.values()):
        raise BadInput(
            f"{manifest.path}: {kind.variable} would hide the baked tables and upstream's own",
            hint="remove it, and list the table under [[tables]]",
        )


def bake(tables: Sequence[LoadedTable], kind: TableKind, checkers: RecipeCheckers, manifest: Manifest) -> BakedKind:
    if kind.is_gemm:
        refuse_unusable_set(checkers.set_facts)
    if kind in kinds_among(tables):
        _refuse_variable(kind, manifest)
    checker = checkers.of(kind)
    kept, left_out = _select_rows(tables, kind, checker, manifest)

    by_path: dict[str, list[BakedRow]] = defaultdict(list)
    folder = configs_folder(checkers.sglang) if kind == TRITON else ""
    for each in kept:
        by_path[_config_path(each.row, folder) if kind == TRITON else baked_path(kind)].append(each)
    files = {}
    for path, in_file in by_path.items():
        rows = [each.row for each in in_file]
        data = file_bytes(kind, rows, checker.columns_for(rows), manifest.gpu)
        files[path] = BakedFile(kind, rows, [each.origin for each in in_file], data)

    not_checked = checkers.not_checked(kind)
    if isinstance(checker, GemmChecker):
        modules = {str(refusal.module) for each in kept if (refusal := checker.refusal(each.row))}
        not_checked += [f"whether the base holds a compiled {name}, which lacks our rows" for name in sorted(modules)]
    return BakedKind(files, left_out, not_checked)
