"""Putting a winner into the manifest."""

from dataclasses import asdict, replace
from typing import Any

import tomlkit

from builder.recipe.manifest_writer import edited_manifest
from builder.recipe.sources.opened_recipe import Recipe
from builder.runners.server.profile import Profile
from builder.tables.recipe_tables import recipe_tables


def _inline(values: dict[str, Any]) -> Any:
    table = tomlkit.inline_table()
    table.update(values)
    return table


def _changed_keys(present: Profile, winner: Profile) -> dict[str, Any]:
    """A value that the manifest inherits is set in its own file, so nothing is ever only removed."""
    keys: dict[str, Any] = {}
    for name in ("tp", "dp", "ep", "args"):
        if getattr(winner, name) != getattr(present, name):
            keys[name] = list(winner.args) if name == "args" else getattr(winner, name)
    if winner.speculation != present.speculation:
        keys["speculation"] = _inline(asdict(winner.speculation) if winner.speculation else {"steps": 0})
    if winner.env != present.env:
        keys["env"] = _inline(dict(winner.env))
    return keys


def _still_covered(recipe: Recipe, winner: Profile, required: tuple[int, ...]) -> list[int]:
    manifest = replace(recipe.manifest, profiles={winner.name: winner}, required_tokens={})
    (coverage,) = recipe_tables(recipe.inputs.with_manifest(manifest)).moe_coverage
    tuned = {bucket.tokens for bucket in coverage.buckets if bucket.table}
    return [tokens for tokens in required if tokens in tuned]


def write_winner(recipe: Recipe, winner: Profile) -> list[str]:
    """In the place of the profile of its name. Returns what else it changed."""
    manifest = recipe.manifest
    present = manifest.profiles[winner.name]
    changes: dict[str, Any] = {"profiles": {winner.name: _changed_keys(present, winner)}}
    notes = []
    required = manifest.required_tokens.get(winner.name, ())
    if required and (winner.tp, winner.ep) != (present.tp, present.ep):
        covered = _still_covered(recipe, winner, required)
        if lost := [str(tokens) for tokens in required if tokens not in covered]:
            changes["moe"] = {"require": {winner.name: covered}}
            notes.append(
                f"moe.require.{winner.name} no longer has {', '.join(lost)}: this layout has no rows for them yet"
            )
    recipe.commit({manifest.path: edited_manifest(manifest.path, changes)})
    return notes
