"""`dayzero new`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from builder.audit.entry import place_or_cause
from builder.audit.model import Audit, audit_json
from builder.audit.other_gpu import on_gpu
from builder.dryrun.model_files import model_files
from builder.new.draft import DraftOptions, default_name, draft_recipe, require_free
from builder.new.published_command import profiles_from_command
from builder.new.templates import with_templates
from builder.oci.reference import parse_reference
from builder.patches.patched_tree import PatchedTree
from builder.patches.series_inputs import at_ref
from builder.recipe.sources.checkpoint import load_checkpoint
from builder.recipe.sources.opened_recipe import Recipe
from builder.support.errors import BadInput
from builder.support.json_records import JsonRecord


@dataclass(frozen=True)
class NewRecipe(JsonRecord):
    name: str
    manifest: Path
    files: list[str]  # from the workspace's root
    patches: list[str]
    notes: list[str]
    next_commands: list[str]
    audit: Audit

    json_omits = ("audit",)
    json_names: ClassVar = {"next_commands": "next"}

    def to_json(self) -> dict[str, Any]:
        return {**audit_json(self.audit), **super().to_json(), "notes": [*self.notes, *self.audit.notes]}


def new(
    recipe: Recipe,
    model: str,
    *,
    name: str | None = None,
    model_path: str | None = None,
    sglang: str | None = None,
    aiter: str | None = None,
    base: str | None = None,
    gpu: str | None = None,
    from_command: str | Path | None = None,
    variables: Mapping[str, str] | None = None,
    static: bool = False,
    python: str | Path | None = None,
    trust_remote_code: bool = False,
) -> NewRecipe:
    """Write a recipe for a model into the workspace, with this one's pins and as many of its patches as bear on it.

    `variables` are those with which the script `from_command` starts.
    """
    recipe.workspace.require_writable()
    if variables and not from_command:
        raise BadInput("--set gives variables to a launch script, and there is none", hint="add --from-command FILE")
    checkpoint = load_checkpoint(model, recipe.context)
    root = recipe.workspace.root
    notes: list[str] = []
    published = profiles_from_command(Path(from_command), notes, variables) if from_command else []
    for profile in published:
        profile.require_one_server()
    inputs = on_gpu(at_ref(at_ref(recipe.inputs, "sglang", sglang), "aiter", aiter), gpu)
    name = name or default_name(checkpoint, inputs.manifest.gpu_model)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name):
        raise BadInput(
            f"{name!r} cannot name a manifest", hint="give --name up to 100 letters, digits, '.', '_' and '-'"
        )
    require_free(recipe.workspace, name)
    if base:
        parse_reference(base)
    place = place_or_cause(checkpoint, inputs, PatchedTree(inputs.tree("sglang")), static, python, image=False)
    published, templates = with_templates(published, Path(from_command or ""))
    options = DraftOptions(published, base, has_own_aiter=bool(aiter), files=templates)
    if place is not None and not isinstance(place, str):
        files = model_files(checkpoint, recipe.context, trust_remote_code=trust_remote_code, with_tokenizer=True)
        options = replace(options, dry=(files, place))
    drafted = draft_recipe(
        checkpoint, recipe.inputs, inputs, recipe.workspace, name, model_path or checkpoint.name, options
    )
    if isinstance(place, str):
        drafted.audit.unchecked.append(place)
    recipe.commit(drafted.files)
    commands = [f"dayzero prove {name}", f"dayzero build {name}"]
    if drafted.audit.keys_to_tune and drafted.audit.shape:
        commands.append(f"dayzero moe tune {name}")
    written = sorted(str(path.relative_to(root)) for path in drafted.files)
    manifest = root / "manifests" / f"{name}.toml"
    return NewRecipe(name, manifest, written, drafted.patches, [*notes, *drafted.notes], commands, drafted.audit)
