"""`dayzero audit` and `dayzero new`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from builder.audit.checkpoint import load_checkpoint
from builder.audit.draft import default_name, draft_recipe
from builder.audit.model import Audit, audit_json, audit_model, mark_accepted, patched_sglang
from builder.errors import BadInput
from builder.patching.patched_tree import PatchedTree
from builder.rebase.series_inputs import at_ref
from builder.sources.opened_recipe import Recipe


def audit(
    recipe: Recipe, model: str, *, sglang: str | None = None, aiter: str | None = None, stock: bool = False
) -> Audit:
    """What will break or run slowly for a model: a hub id, a folder or a config.json. `stock` leaves our changes out."""
    checkpoint, inputs = load_checkpoint(model, recipe.context), recipe.at(sglang=sglang, aiter=aiter)
    left_out: list[str] = []
    source = PatchedTree(inputs.tree("sglang")) if stock else patched_sglang(recipe.inputs, inputs, left_out)
    result = audit_model(checkpoint, inputs, source, stock=stock)
    result.unchecked += left_out
    if not stock:
        mark_accepted(result, inputs.manifest)
    return result


@dataclass(frozen=True)
class NewRecipe:
    name: str
    manifest: Path
    files: list[str]  # from the workspace's root
    patches: list[str]
    notes: list[str]
    next_commands: list[str]
    audit: Audit

    def to_json(self) -> dict[str, Any]:
        own = {"name": self.name, "manifest": str(self.manifest), "files": self.files, "patches": self.patches}
        return audit_json(self.audit) | own | {"notes": self.notes, "next": self.next_commands}


def new(
    recipe: Recipe, model: str, *, name: str | None = None, model_path: str | None = None, sglang: str | None = None
) -> NewRecipe:
    """Write a recipe for a model into the workspace, starting from this one."""
    recipe.workspace.require_writable()
    checkpoint, root = load_checkpoint(model, recipe.context), recipe.workspace.root
    name = name or default_name(checkpoint, recipe.manifest.gpu)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name):
        raise BadInput(
            f"{name!r} cannot name a manifest", hint="give --name up to 100 letters, digits, '.', '_' and '-'"
        )
    inputs = at_ref(recipe.inputs, "sglang", sglang)
    drafted = draft_recipe(checkpoint, recipe.inputs, inputs, recipe.workspace, name, model_path or checkpoint.name)
    recipe.commit(drafted.files)
    commands = [f"dayzero prove {name}", f"dayzero build {name}"]
    if any(finding.kind == "moe-untuned" for finding in drafted.audit.findings):
        commands.append(f"dayzero moe tune {name}")
    files = sorted(str(path.relative_to(root)) for path in drafted.files)
    manifest = root / "manifests" / f"{name}.toml"
    return NewRecipe(name, manifest, files, drafted.patches, drafted.notes, commands, drafted.audit)
