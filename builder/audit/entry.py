"""`dayzero audit`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from builder.audit.architectures import module_of
from builder.audit.dry import AuditOptions, dry_audit
from builder.audit.model import Audit, audit_model, mark_accepted, patched_sglang
from builder.audit.other_gpu import on_gpu
from builder.dryrun.hosts import DryRunHost, InImage
from builder.dryrun.model_files import model_files
from builder.dryrun.runner import choose_interpreter
from builder.image.on_workers import image_to_run
from builder.patches.patched_tree import PatchedTree
from builder.recipe.manifest import profiles_named
from builder.recipe.sources.checkpoint import Checkpoint, load_checkpoint
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.opened_recipe import Recipe
from builder.support.errors import BadInput, Unavailable


def place_or_cause(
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
    place = place_or_cause(checkpoint, inputs, source, static, python, image)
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
