"""What differs between two images, from their configs and dayzero's layer alone."""

from collections.abc import Mapping
from typing import Any

from builder.gate.need import NEED_LABEL
from builder.image.labels import BASE_DIGEST_LABEL
from builder.moe.table import parse_table
from builder.recipe.accept import shape_text
from builder.recipe.upstreams import UPSTREAMS
from builder.release.needs import need_of
from builder.release.recorded import Recorded, table_hash
from builder.support.secrets import is_secret, secret_flag_in


def _sections(recorded: Recorded) -> dict[str, Mapping[str, Any]]:
    image, pins = (
        recorded.image,
        (f"{name}.{part}" for name in UPSTREAMS for part in ("release", "commit", "git", "from")),
    )
    rows = parse_table(recorded.table, recorded.name).rows if recorded.table else ()
    return {
        "base": {"digest": image.labels.get(BASE_DIGEST_LABEL) if recorded.label("kind") else image.digest},
        "recipe": {name: recorded.label(name) for name in ("kind", "method", "model", "gpu")},
        "pins": {name: recorded.label(name) for name in pins},
        "patches": {f"{patch['upstream']}/{patch['name']}": patch["sha256"] for patch in recorded.listed("patches")},
        "tables": {table["name"]: table_hash(table) for table in recorded.listed("tables")},
        "rows": {
            ",".join(filter(None, row.identity)): " ".join(
                [*row.kernels, *(f"{c}={row.cells.get(c)}" for c in ("block_m", "ksplit", "us"))]
            )
            for row in rows
        },
        "environment": image.environment,
        "profiles": recorded.document("profiles.json").get("profiles", {}),
        "gate": _gate(recorded),
    }


def _gate(recorded: Recorded) -> dict[str, Any]:
    if NEED_LABEL not in recorded.image.labels:
        return {}
    need = need_of(recorded)
    accepted = {f"accept {shape_text(entry.what)}": entry.reason for entry in need.accept.entries}
    signatures = {f"signature {each.name}": each.pattern.pattern for each in need.signatures}
    return {**vars(need.limits), "skip": list(need.smoke_skip), **signatures, **accepted}


def _hidden(name: str, value: Any) -> Any:
    """A base, or an image of an earlier dayzero, may hold a secret."""
    if isinstance(value, dict):
        return {inner: _hidden(inner, item) for inner, item in value.items()}
    if isinstance(value, list):
        return "(hidden)" if secret_flag_in(list(map(str, value))) else value
    return "(hidden)" if isinstance(value, str) and is_secret(name, value) else value


def differences(old: Recorded, new: Recorded) -> dict[str, list[dict[str, Any]]]:
    """For each section that differs: each name with its value in A and in B, None where it is absent."""
    before, after = _sections(old), _sections(new)
    found: dict[str, list[dict[str, Any]]] = {}
    for section in (
        before if old.has_layer and new.has_layer else [name for name in before if name not in ("rows", "profiles")]
    ):
        for name in dict.fromkeys([*before[section], *after[section]]):
            a, b = before[section].get(name), after[section].get(name)
            if a != b:
                shown = (_hidden(name, value) if section in ("environment", "profiles") else value for value in (a, b))
                found.setdefault(section, []).append({"name": name, "a": next(shown), "b": next(shown)})
    return found
