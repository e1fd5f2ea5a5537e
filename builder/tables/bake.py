"""From the manifest's MoE tables to the one that goes into the image."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from builder.recipe.manifest import Manifest, TablePin
from builder.recipe.sources.fetch import fetch_table
from builder.recipe.sources.remotes import local_folder
from builder.support.context import Context
from builder.support.errors import CheckFailed
from builder.support.files import sha256
from builder.support.shorten import first_lines
from builder.tables.checks import duplicate_of
from builder.tables.facts import MODEL_TABLES, AiterFacts
from builder.tables.judges import MoeJudge, RowJudge
from builder.tables.kinds import MOE, TRITON, TableKind, kind_named
from builder.tables.lookup import Coverage, TunedKeys, coverage_of, unmet_requirements
from builder.tables.table import Key, Problem, Row, Table, key_order, read_table, write_table
from builder.tables.triton_configs import read_config

# aiter merges a file here only if its name has "tuned_fmoe" and lacks "untuned".
BAKED_NAME = MOE.baked_name
BAKED_PATH = f"{MODEL_TABLES}/{BAKED_NAME}"
ORIGINS_FORMAT = 1
_SHOWN_PROBLEMS = 20


class LoadedTable(NamedTuple):
    pin: TablePin
    table: Table

    def describe(self) -> dict[str, str]:
        """Where the table is from, in words that are the same on every machine."""
        pin = self.pin
        kind = {} if self.table.kind == MOE else {"kind": self.table.kind.name}
        if pin.file:  # the hash is of the rows, so that a spreadsheet's way of saving them changes nothing
            plain = write_table((row.cells for row in self.table.rows), sorted(self.table.columns))
            return {"name": pin.name, **kind, "rows_sha256": sha256(plain)}
        public = {} if local_folder(str(pin.git)) else {"git": str(pin.git)}
        return {
            "name": pin.name,
            **kind,
            **public,
            "commit": str(pin.commit),
            "path": str(pin.path),
            "sha256": str(pin.sha256),
        }


class Baked(NamedTuple):
    rows: tuple[Row, ...]
    csv: bytes
    origins: dict[str, Any]
    left_out: tuple[Problem, ...]
    coverage: list[Coverage]
    facts: AiterFacts
    tuned: TunedKeys

    @property
    def left_out_counts(self) -> dict[str, int]:
        return dict(Counter(problem.kind for problem in self.left_out))


def load_table(pin: TablePin, context: Context) -> LoadedTable:
    file = fetch_table(pin, context)
    kind = kind_named(pin.kind) if pin.kind else None
    name, place = (str(file), os.path.abspath(file)) if pin.file else (pin.name, str(pin.path))
    if kind == TRITON or (kind is None and place.lower().endswith(".json")):
        return LoadedTable(pin, read_config(file, place, name))
    return LoadedTable(pin, read_table(file, name, kind))


Kept = list[tuple[Row, dict[str, Any]]]  # each row with where it is from


def sort_out(
    tables: Sequence[LoadedTable], kind: TableKind, judge: RowJudge, manifest: Manifest
) -> tuple[Kept, list[Problem]]:
    """The rows of one kind that go into the image, in their order there, and those that are left out."""
    kept: dict[Key, tuple[Row, dict[str, Any]]] = {}
    left_out: list[Problem] = []
    fatal: list[Problem] = []
    for index, loaded in enumerate(tables):
        if loaded.table.kind.name != kind.name:
            continue
        fatal += [*loaded.table.problems, *judge.of_header(loaded.table)]
        for number, row in enumerate(loaded.table.rows, 1):
            problems = list(judge.of_row(row))
            holder = judge.holder(row)
            if not problems and (first := kept.get(judge.identity(row))):
                problems = [duplicate_of(first[0], row)]
            if row.tag in loaded.pin.drop_tags:
                left_out.append(Problem(row.table, row.line, "tagged", f"tagged {row.tag}"))
            elif allowed := [
                problem for problem in (*problems, *judge.doubts(row)) if problem.kind in loaded.pin.drop_rows
            ]:
                left_out.append(allowed[0])
            elif problems:
                fatal += problems
            elif holder:
                whose = "sglang" if kind == TRITON else "aiter"
                left_out.append(row.problem(f"in-{whose}", f"{whose}'s own {holder} has this key, and its row stays"))
            else:
                earlier = {"from": row.cells["origin"]} if row.cells.get("origin") else {}
                kept[judge.identity(row)] = (row, {"table": index, "row": number, **earlier})
    if fatal:
        hint = f"correct the rows, or leave a kind of them out with drop_rows in [[{'moe.' * (kind == MOE)}tables]]"
        if any(problem.kind == "not-built" for problem in fatal):
            hint = 'in [[tables]], set rebuild = true or drop_rows = ["not-built"]; or build with --method source'
        raise CheckFailed(
            f"the tuned {'MoE' if kind == MOE else kind.name} tables of {manifest.name} have rows that cannot be baked",
            details=some_problems(fatal),
            hint=hint,
        )
    return [kept[identity] for identity in sorted(kept, key=key_order)], left_out


def some_problems(problems: Sequence[Problem]) -> list[str]:
    return first_lines(list(map(str, problems)), _SHOWN_PROBLEMS)


def bake(tables: Sequence[LoadedTable], facts: AiterFacts, manifest: Manifest) -> Baked:
    kept, left_out = sort_out(tables, MOE, MoeJudge(facts, manifest.gpu, manifest.compute_units), manifest)
    rows = tuple(row for row, _ in kept)
    origins = {
        "format": ORIGINS_FORMAT,
        "tables": [loaded.describe() for loaded in tables],
        "rows": [{"line": line, **origin} for line, (_, origin) in enumerate(kept, 2)],
    }
    tuned = TunedKeys({**(facts.own_keys or {}), **{row.identity: BAKED_NAME for row in rows}}, facts.lookup_rules)
    shape = manifest.moe_shape
    coverage = coverage_of(shape, manifest.profiles.values(), manifest, tuned) if shape else []
    csv = write_table(({**row.cells, "gfx": manifest.gpu} for row in rows), _columns(rows, facts))
    return Baked(rows, csv, origins, tuple(left_out), coverage, facts, tuned)


def _columns(rows: Sequence[Row], facts: AiterFacts) -> list[str]:
    """aiter's own header, since some of its commits merge only tables whose columns match it."""
    given = [column for column in dict.fromkeys(column for row in rows for column in row.cells) if column != "origin"]
    if facts.columns is None:
        return given
    in_use = [c for c in facts.optional_columns if any(row.cells.get(c, "") not in ("", "0") for row in rows)]
    return [*facts.columns, *in_use]


def require_coverage(baked: Baked, manifest: Manifest) -> None:
    if unmet := unmet_requirements(manifest, baked.coverage):
        raise CheckFailed(
            f"{manifest.path} requires MoE shapes that no tuned row covers",
            details=[
                *unmet,
                *(f"left out: {count} rows ({kind})" for kind, count in baked.left_out_counts.items()),
            ],
            hint="tune them (dayzero moe tune), or take them out of [moe.require]",
        )
