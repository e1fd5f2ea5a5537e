"""`dayzero audit` and `dayzero new`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from builder.audit.architectures import module_of
from builder.audit.draft import DraftOptions, default_name, draft_recipe, require_free
from builder.audit.dry import AuditOptions, dry_audit
from builder.audit.model import Audit, audit_json, audit_model, mark_accepted, patched_sglang
from builder.audit.other_gpu import on_gpu
from builder.audit.published_command import profiles_from_command
from builder.dryrun.hosts import DryRunHost, InImage
from builder.dryrun.model_files import model_files
from builder.dryrun.runner import choose_interpreter
from builder.image.on_workers import image_to_run
from builder.oci.reference import parse_reference
from builder.patches.patched_tree import PatchedTree
from builder.patches.series_inputs import at_ref
from builder.recipe.manifest import profiles_named
from builder.recipe.sources.checkpoint import Checkpoint, load_checkpoint
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.opened_recipe import Recipe
from builder.support.errors import BadInput, Unavailable
from builder.support.json_records import JsonRecord


def _place_or_cause(
    checkpoint: Checkpoint,
    inputs: Inputs,
    source: PatchedTree,
    static: bool,
    python: str | Path | None,
    image: str | bool,
) -> DryRunHost | str | None:
    """Where the dry run is to be, or why there can be none, or None where none is wanted."""
    if static and (python or image):
        raise BadInput("--static runs nothing with --python or --image", hint="leave one of them out")
    if static:
        return None
    if not image and module_of(source, checkpoint.architecture) is None:
        return "the dry run: this sglang has no code for the model"
    try:
        if python and image:
            raise BadInput("--python and --image name two places for one dry run", hint="give one of them")
        if image:
            ref = None if image is True else str(image)
            return InImage(image_to_run(inputs.manifest, ref, inputs.context), inputs.context)
        return choose_interpreter(source, inputs.context, python)
    except Unavailable as error:
        if python or image:
            raise
        cause = "; ".join((error.message, *error.details[-1:]))
        inputs.context.progress.say(f"warning: there can be no dry run, so only the static audit runs: {cause}")
        return f"the dry run: {cause}"


def audit(
    recipe: Recipe,
    model: str,
    *,
    sglang: str | None = None,
    aiter: str | None = None,
    stock: bool = False,
    static: bool = False,
    gpu: str | None = None,
    profiles: Sequence[str] = (),
    python: str | Path | None = None,
    image: str | bool = False,
    compile: bool = False,
    own_depth: bool = False,
    trust_remote_code: bool = False,
) -> Audit:
    """What will break or run slowly for a model: a hub id, a folder or a config.json. `stock` leaves our changes out."""
    if image and (stock or sglang or aiter):
        raise BadInput(
            "--image runs the sglang and aiter that the image holds", hint="leave out --stock, --sglang and --aiter"
        )
    if static and compile:
        raise BadInput("--static runs nothing, so it has no kernels for --compile", hint="leave one of them out")
    checkpoint = load_checkpoint(model, recipe.context)
    inputs = on_gpu(recipe.at(sglang=sglang, aiter=aiter), gpu)
    if profiles:
        chosen = {profile.name: profile for profile in profiles_named(inputs.manifest, profiles)}
        required = {name: tokens for name, tokens in inputs.manifest.required_tokens.items() if name in chosen}
        inputs = inputs.with_manifest(replace(inputs.manifest, profiles=chosen, required_tokens=required))
    left_out: list[str] = []
    source = PatchedTree(inputs.tree("sglang")) if stock else patched_sglang(recipe.inputs, inputs, left_out)
    place = _place_or_cause(checkpoint, inputs, source, static, python, image)
    if place is None or isinstance(place, str):
        result = audit_model(checkpoint, inputs, source, stock=stock)
        if place:
            left_out.append(place)
    else:
        files = model_files(checkpoint, recipe.context, trust_remote_code=trust_remote_code)
        options = AuditOptions(stock, at_each_depth=not own_depth, compiles=compile)
        result = dry_audit(files, inputs, source, place, list(inputs.manifest.profiles.values()), options)
    result.unchecked += left_out
    if not stock:
        mark_accepted(result, inputs.manifest)
    return result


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
    static: bool = False,
    python: str | Path | None = None,
    trust_remote_code: bool = False,
) -> NewRecipe:
    """Write a recipe for a model into the workspace, with this one's pins and as many of its patches as bear on it."""
    recipe.workspace.require_writable()
    checkpoint = load_checkpoint(model, recipe.context)
    root = recipe.workspace.root
    notes: list[str] = []
    published = profiles_from_command(Path(from_command), notes) if from_command else []
    inputs = on_gpu(at_ref(at_ref(recipe.inputs, "sglang", sglang), "aiter", aiter), gpu)
    name = name or default_name(checkpoint, inputs.manifest.gpu)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name):
        raise BadInput(
            f"{name!r} cannot name a manifest", hint="give --name up to 100 letters, digits, '.', '_' and '-'"
        )
    require_free(recipe.workspace, name)
    if base:
        parse_reference(base)
    place = _place_or_cause(checkpoint, inputs, PatchedTree(inputs.tree("sglang")), static, python, image=False)
    options = DraftOptions(published, base, has_own_aiter=bool(aiter))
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
