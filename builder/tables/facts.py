"""What one aiter expects of a table: its columns, its kernels, and the keys that it already has."""

import json
import posixpath
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from builder.support import process
from builder.support.context import Context
from builder.support.errors import CheckFailed
from builder.support.files import content_key, sha256
from builder.tables.columns import TOKEN
from builder.tables.kinds import MOE
from builder.tables.recorded import RECORDED
from builder.tables.rules import JUNE_2026_RULES, LookupRules, read_rules
from builder.tables.table import Key, Table, parse_table

# All from the aiter package's folder.
MAIN_TABLE = "configs/tuned_fmoe.csv"
MODEL_TABLES = "configs/model_configs"
KERNEL_REGISTRY = "ops/flydsl/moe_kernels.py"
KERNEL_NAME_PARSERS = "ops/flydsl/mxfp4_kname.py"  # from v0.1.18
LOOKUP_SOURCE = "fused_moe.py"
TABLE_LIST_VARIABLE = MOE.variable
_PROBE_SECONDS = 60


@dataclass(frozen=True)
class AiterFacts:
    """None means "not known", and whoever reports a result says so."""

    origin: str
    columns: tuple[str, ...] | None = None
    optional_columns: tuple[str, ...] = ()
    missing_kernels: frozenset[str] | None = None  # of the FlyDSL names that were asked about
    own_keys: Mapping[Key, str] | None = None  # each row's key and tag, with the table that holds it

    rules: LookupRules | None = None

    @property
    def lookup_rules(self) -> LookupRules:
        return self.rules or JUNE_2026_RULES

    @property
    def not_checked(self) -> list[str]:
        unknown = {
            "columns": self.columns,
            "kernel names": self.missing_kernels,
            "aiter's own tables": self.own_keys,
            "the lookup's rules": self.rules,
        }
        return [what for what, value in unknown.items() if value is None]

    def to_json(self) -> dict[str, Any]:
        keys: dict[str, dict[str, str]] = {}
        for key, table in sorted((self.own_keys or {}).items(), key=lambda item: int(item[0][TOKEN])):
            shapes = keys.setdefault(table, {})
            shape = ",".join((*key[:TOKEN], *key[TOKEN + 1 :]))
            shapes[shape] = f"{shapes.get(shape, '')} {key[TOKEN]}".strip()
        return {
            "columns": None if self.columns is None else list(self.columns),
            "rules": self.rules and _rules_json(self.rules),
            "optional_columns": list(self.optional_columns),
            "missing_kernels": None if self.missing_kernels is None else sorted(self.missing_kernels),
            "tokens_by_shape": None if self.own_keys is None else keys,
        }

    @classmethod
    def from_json(cls, origin: str, value: Mapping[str, Any]) -> "AiterFacts":
        keys = {
            (*shape.split(",")[:TOKEN], token, *shape.split(",")[TOKEN:]): table
            for table, shapes in (value["tokens_by_shape"] or {}).items()
            for shape, tokens in shapes.items()
            for token in tokens.split()
        }
        return cls(
            origin,
            None if value["columns"] is None else tuple(value["columns"]),
            tuple(value["optional_columns"]),
            None if value["missing_kernels"] is None else frozenset(value["missing_kernels"]),
            None if value["tokens_by_shape"] is None else keys,
            value["rules"] and LookupRules(**{**value["rules"], "buckets": tuple(value["rules"]["buckets"])}),
        )


def _rules_json(rules: LookupRules) -> dict[str, Any]:
    values = {**vars(rules), "buckets": list(rules.buckets)}
    if not rules.finds_tagged:
        del values["finds_tagged"]  # so that a released lock stays as it is
    return values


def is_merged_by_aiter(filename: str) -> bool:
    return MOE.is_merged(filename)


def flydsl_names(tables: Iterable[Table]) -> list[str]:
    rows = (row for table in tables if table.kind == MOE for row in table.rows)
    return sorted({name for row in rows for name in row.kernels if name.startswith("flydsl_")})


def missing_kernels(
    registry_source: bytes, names: list[str], context: Context, parsers_source: bytes = b""
) -> frozenset[str]:
    """Which of the names aiter's own code cannot resolve."""
    key = content_key(sha256(registry_source), sha256(parsers_source), names)
    if (known := context.cache.recall("kernels", key)) is None:
        with context.cache.scratch() as folder:
            (folder / "moe_kernels.py").write_bytes(registry_source)
            (folder / "mxfp4_kname.py").write_bytes(parsers_source)
            command: process.Command = [
                sys.executable,
                "-I",
                Path(__file__).with_name("kernel_probe.py"),
                folder / "moe_kernels.py",
                folder / "mxfp4_kname.py",
            ]
            finished = process.run(command, stdin=json.dumps(names).encode(), cwd=folder, timeout=_PROBE_SECONDS)
        if finished.returncode != 0:
            raise CheckFailed(
                f"this aiter's {KERNEL_REGISTRY} is not understood, so kernel names cannot be checked",
                details=finished.last_lines(3),
                hint="pin another aiter commit, or upgrade dayzero",
            )
        known = json.loads(finished.stdout.rpartition("\n")[2])
        context.cache.remember("kernels", key, known)
    return frozenset(known)


def read_facts(
    origin: str,
    read: Callable[[str], bytes | None],
    tables: Sequence[str],
    names: list[str],
    compute_units: int,
    context: Context,
    gpu: str | None = None,
) -> AiterFacts:
    """The facts from an aiter package's files. `tables` are those that it merges, the main one first."""
    parsed = {
        path: parse_table(data, posixpath.basename(path), keys_only=True) for path in tables if (data := read(path))
    }
    columns = parsed[tables[0]].columns if tables[0] in parsed else None
    optional = sorted({column for table in parsed.values() for column in table.columns} - set(columns or ()))
    keys = {
        row.identity: row.table
        for table in parsed.values()
        for row in table.rows
        if row.key[0] == str(compute_units) and (gpu is None or row.cells.get("gfx", "") in ("", "0", gpu))
    }
    missing = None
    lookup = read(LOOKUP_SOURCE) or b""
    if registry := read(KERNEL_REGISTRY):
        missing = missing_kernels(registry, names, context, read(KERNEL_NAME_PARSERS) or b"")
    elif b"def get_2stage_cfgs" in lookup and b"flydsl" not in lookup:
        missing = frozenset(names)  # an aiter from before FlyDSL
    return AiterFacts(origin, columns, tuple(optional), missing, keys, read_rules(lookup, context))


def merged_tables(model_table_names: Iterable[str]) -> list[str]:
    return [
        MAIN_TABLE,
        *(f"{MODEL_TABLES}/{name}" for name in sorted(set(model_table_names)) if is_merged_by_aiter(name)),
    ]


def completed_from_record(facts: AiterFacts, commit: str | None, names: list[str]) -> AiterFacts:
    """Fill what could not be read with our record of this commit, if we have one."""
    record = RECORDED.get(commit or "")
    if record is None or None not in (facts.columns, facts.missing_kernels, facts.rules):
        return facts
    missing = frozenset(name for name in names if not record.flydsl_names.fullmatch(name))
    return replace(
        facts,
        origin=" and ".join(filter(None, [facts.origin, f"dayzero's record of aiter {str(commit)[:7]}"])),
        rules=facts.rules or record.rules,
        columns=facts.columns or record.columns,
        missing_kernels=missing if facts.missing_kernels is None else facts.missing_kernels,
    )
